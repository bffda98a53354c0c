"""What the console does with a wide tree and a blocked one. tests/browser has the rest."""

import html
import re

from retinue.integrations.asgi import console
from retinue.testing import simulate

from support.desk import Desk
from support.front_end import FrontEnd, http, web
from support.memory import MemoryStore
from support.restarts import standstill

PAGE = "/conversation?id=ada:t"


def test_every_agent_of_a_tree_that_fills_many_pages_can_be_reached_by_links(monkeypatch):
    monkeypatch.setattr(console, "_AGENTS_READ", 3)

    async def scenario(system):
        async with Desk().host(MemoryStore(), system, allow=["pay"]) as host:
            await FrontEnd().write("refund a, b, c, d, e").run(app := web(host))
            pending, lanes = ["?id=ada%3At"], []
            async with http(app, "operator") as client:
                for query in pending:
                    page = (await client.get(f"/conversation{query}")).text
                    lanes.append(re.findall(r'id="lane:([^"]*)"', page))
                    links = map(html.unescape, re.findall(r'href="(\?[^"#]*)', page))
                    pending += sorted(set(links) - set(pending))
            return lanes

    lanes = simulate(scenario)
    assert max(map(len, lanes)) == 4 and len({lane for page in lanes for lane in page}) == 11


def test_a_blocked_conversation_says_why_and_goes_on_when_it_is_retried():
    async def scenario(system):
        store, front, desk = MemoryStore(), FrontEnd(), Desk()
        async with (
            desk.host(store, system) as host,
            host.conversation(id="ada:t", owner="ada", deps=1) as chat,
        ):
            await chat.run("hello").result
        options = {}
        async with desk.host(store, system, prepare=lambda id: options) as host:
            end = await front.write("again").run(app := web(host))
            assert end["code"] == "blocked"
            async with http(app, "operator") as client:
                page = (await client.get(PAGE)).text
                assert "deps" in page and 'data-action="retry"' in page
                options["deps"] = 1
                assert (await client.post(PAGE, json={"action": "retry"})).status_code == 204
            await standstill()
            return await front.run(app)

    assert simulate(scenario)["result"] == "You said again"
