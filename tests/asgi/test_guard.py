"""What the web application refuses. No refusal changes anything."""

import asyncio

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from retinue.integrations import asgi

from support.desk import Desk
from support.front_end import FrontEnd, http, web
from support.harness import _run_in
from support.memory import MemoryStore
from support.restarts import standstill

ACT = "/conversation?id=ada:t"


def once(test):
    """In virtual time, with one seed, since no refusal depends on an order of messages."""
    return _run_in(test, [0])


def contents(store):
    ids = [each.id for each in store.conversations()]
    return {id: [store.mail(id), *(list(store.read(id, log)) for log in store.logs(id))] for id in ids}


async def waiting(app):
    await (front := FrontEnd().write("refund a")).run(app)
    await standstill()
    return front


@pytest.mark.guarantee("web.guarded")
@once
async def test_every_route_wants_a_login_and_the_console_an_operator(system):
    async with Desk().host(store := MemoryStore(), system) as host:
        front, before = await waiting(app := web(host)), contents(store)
        body = front.body({"approved": True}) | {"action": "cancel"}
        routes = [(method, f"{each.path}?id=ada:t") for each in app.routes for method in each.methods]
        for found in (None, "", False, True, 7):
            async with http(asgi.app(host, authenticate=lambda request, found=found: found), None) as client:
                for method, path in [*routes, ("GET", "/absent")]:
                    assert (await client.request(method, path, json=body)).status_code == 401
        async with http(app, "ada") as client:
            for method, path in (each for each in routes if not each[1].startswith("/agent")):
                assert (await client.request(method, path, json=body)).status_code == 403
        assert len(routes) > 6 and contents(store) == before


@pytest.mark.guarantee("web.guarded")
@once
async def test_another_site_can_change_nothing_unless_it_is_named(system):
    async with Desk().host(store := MemoryStore(), system) as host:
        await waiting(app := web(host, origins=["https://shop.example"]))
        before, body = contents(store), {"action": "cancel", "threadId": "ada:t"}
        async with http(app, "operator") as client:
            for headers, code in [
                ({"origin": "https://other.example"}, 403),
                ({"origin": "null"}, 403),
                ({"sec-fetch-site": "same-site", "origin": "http://desk"}, 403),
                ({"sec-fetch-site": "cross-site"}, 403),
                ({"content-type": "text/plain; application/json"}, 415),
            ]:
                for path in (ACT, "/agent", "/agent/stop"):
                    assert (await client.post(path, json=body, headers=headers)).status_code == code
            assert "frame-ancestors 'none'" in (await client.get(ACT)).headers["content-security-policy"]
            assert contents(store) == before
            named = {"origin": "https://shop.example", "sec-fetch-site": "cross-site"}
            assert (await client.post(ACT, json=body, headers=named)).status_code == 204


@once
async def test_owners_may_choose_the_same_thread_and_never_reach_another_s_or_nobody_s(system):
    async with Desk().host(store := MemoryStore(), system) as host:
        for id, owner in [("ticket", "ada"), ("internal", None), ("bob:planted", None)]:
            async with host.conversation(id=id, owner=owner) as chat:
                await chat.run("secret").result
        ada, before = await waiting(app := web(host)), contents(store)

        for thread in ("t", "ada:t", "ticket", "internal"):
            await (bob := FrontEnd("bob", thread).write("hello")).run(app)
            assert bob.said("user") == ["hello"]
        await (lookalike := FrontEnd("bob:ada", "t")).run(app)
        async with http(app, "bob") as client:
            assert (await client.post("/agent", json=ada.body({"approved": True}))).status_code == 404
            assert (await client.post("/agent", json=FrontEnd("bob", "planted").body())).status_code == 404
            assert (await client.post("/agent/stop", json={"threadId": "absent"})).status_code == 404
        assert lookalike.messages == {} and before.items() <= contents(store).items()
        assert store.find("internal").owner is None

        for front in (FrontEnd("ada", "ticket"), FrontEnd("operator", "internal")):
            await front.run(app)
            assert front.said("user") == ["secret"]


@pytest.mark.guarantee("web.guarded")
@once
async def test_where_owners_do_not_approve_they_answer_questions_and_calls_wait_for_an_operator(system):
    async with (desk := Desk()).host(store := MemoryStore(), system) as host:
        app, ada, operator = web(host, owners_approve=False), FrontEnd(), FrontEnd("operator", "ada:t")
        await ada.write("ask Which order?").run(app)
        assert "Order 7" in (await ada.run(app, {"answer": "Order 7"}))["result"]

        following = asyncio.create_task(ada.write("refund a").run(app))
        await asyncio.sleep(60)
        await operator.run(app)
        before, (prompt,) = contents(store), operator.interrupts
        async with http(app, "ada") as client:
            for status in ("resolved", "cancelled"):
                resume = [{"interruptId": prompt["id"], "status": status, "payload": {"approved": True}}]
                assert (await client.post("/agent", json=ada.body() | {"resume": resume})).status_code == 403
        assert contents(store) == before and not desk.paid and not following.done()

        await operator.run(app, {"approved": True})
        assert (await following)["result"] == "Paid 7." and desk.paid == [7]


@pytest.mark.guarantee("web.guarded")
@once
async def test_by_default_only_an_operator_approves_a_call_that_reaches_the_server(system):
    async with Desk().host(store := MemoryStore(), system) as host:
        app, ada, operator = web(host), FrontEnd(), FrontEnd("operator", "ada:t")
        following = asyncio.create_task(ada.write("edit").run(app))
        await asyncio.sleep(60)
        await operator.run(app)
        before, (prompt,) = contents(store), operator.interrupts
        resume = [{"interruptId": prompt["id"], "status": "resolved", "payload": {"approved": True}}]
        async with http(app, "ada") as client:
            assert (await client.post("/agent", json=ada.body() | {"resume": resume})).status_code == 403
        assert contents(store) == before and not following.done()

        with pytest.raises(TypeError, match="owners_approve must be True or False"):
            web(host, owners_approve="false")
        async with http(web(host, owners_approve=True), "ada") as client:
            assert (await client.post("/agent", json=ada.body() | {"resume": resume})).status_code == 200
        assert (await following)["result"] == "Edited."


@once
async def test_a_bad_request_names_its_fault_and_changes_nothing(system):
    async with Desk().host(store := MemoryStore(), system) as host:
        front, before = await waiting(app := web(host)), contents(store)
        good, prompt = front.body({"approved": True}), front.interrupts[0]["id"]

        def saying(content, id="new"):
            return good | {"messages": [{"id": id, "role": "user", "content": content}]}

        def attaching(**source):
            return saying([{"type": "image", "source": {"type": "data", "mimeType": "image/png", **source}}])

        unknown = [*good["resume"], {"interruptId": "absent", "status": "cancelled"}]
        many = [{"id": str(n), "role": "user", "content": "hi"} for n in range(101)]
        async with http(app, "operator") as operator, http(app, "ada") as ada:
            for request, code, words in [
                (ada.post("/agent", content="{", headers={"content-type": "application/json"}), 422, "JSON"),
                (ada.post("/agent", json={"runId": "r", "messages": []}), 422, "threadId"),
                (ada.post("/agent", json=good | {"threadId": "t" * 199}), 422, "200 bytes"),
                (ada.post("/agent", json=good | {"resume": unknown}), 404, "absent"),
                (ada.post("/agent", json=good | {"messages": many}), 422, "limit is 100"),
                (ada.post("/agent", json=front.body({"approved": "yes"})), 422, "approved"),
                (ada.post("/agent", json=front.body({"answer": "always"})), 422, "approved"),
                (ada.post("/agent", json=saying(" ")), 422, "empty"),
                (ada.post("/agent", json=saying("hi", id="")), 422, "message's id"),
                (ada.post("/agent", json=attaching(value="no base64!")), 422, "base64"),
                (ada.post("/agent", json=attaching(value="aGVsbG8=")), 422, "no type that is taken"),
                (ada.post("/agent", json=attaching(type="url", value="http://desk/a.png")), 422, "as data"),
                (ada.post("/agent", json=good, headers={"content-length": str(1 << 30)}), 413, "Too Large"),
                (operator.get("/?state=sleepy"), 422, "a state is one of"),
                (operator.get("/?after=soon"), 422, "soon"),
                (operator.get(f"/usage?owner={'o' * 300}"), 422, "an owner"),
                (operator.get("/conversation?id=absent"), 404, "no such conversation"),
                (operator.get(f"{ACT}&agent=absent"), 404, "no such agent"),
                (operator.get(f"{ACT}&first=-1"), 422, "first"),
                (
                    operator.post("/conversation?id=absent", json={"action": "send", "text": "hi"}),
                    404,
                    "no such",
                ),
                (operator.post(ACT, json={"action": "erase"}), 422, "action"),
                (
                    operator.post(ACT, json={"action": "answer", "target": prompt, "payload": {}}),
                    422,
                    "approved",
                ),
                (operator.post(ACT, json={"action": "stop", "target": "absent"}), 409, "not running"),
                (operator.post(ACT, json={"action": "retry"}), 409, "not blocked"),
            ]:
                response = await request
                assert (response.status_code, words in response.text) == (code, True), response.text
        await standstill()
        assert contents(store) == before


@once
async def test_it_mounts_under_any_prefix_and_takes_an_async_login(system):
    async def authenticate(request):
        return asgi.OPERATOR

    async with Desk().host(MemoryStore(), system) as host:
        await waiting(web(host))
        outer = Starlette(routes=[Mount("/a b/agents", asgi.app(host, authenticate=authenticate))])
        async with http(outer, None) as client:
            page = (await client.get("/a b/agents/inbox")).text
    assert 'action="/a%20b/agents/conversation?id=ada%3At"' in page
