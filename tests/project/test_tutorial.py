"""The tutorial's files, run one after another as a reader would."""

import json
import re
import shlex
from pathlib import Path

import httpx
import pytest

from retinue.protocol import ToolCall

from support.model_server import ModelServer
from support.programs import Programs
from support.stores import eventually

pytestmark = pytest.mark.sweep
TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
FILES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", TUTORIAL, re.DOTALL))
FOUND = "The clerk says: Order 7: one teapot, 30 euros, reported broken on arrival."


def shop_model(seen):
    if "find_order" in seen.tools:
        steps = ["find_order", "refund"] if "refund" in seen.prompt else ["find_order"]
        todo = steps[len(seen.results) :]
        return [ToolCall("", todo[0], '{"number": 7}')] if todo else seen.results[-1]
    if "collected" in seen.prompt:
        return seen.results[0] if seen.results else [ToolCall("", "book_courier", '{"number": 7}')]
    if not seen.results:
        job = {"description": "Order 7", "prompt": seen.last.content, "subagent_type": "clerk"}
        return [ToolCall("", "agent", json.dumps(job))]
    if "JSON Schema" in str(seen.messages):
        return '{"order": 7, "broken": true}'
    return f"The clerk says: {seen.results[0].splitlines()[0]}"


@pytest.fixture
def server():
    with ModelServer(shop_model) as server:
        yield server
    assert not server.rejected


@pytest.fixture
def programs(server, tmp_path):
    assert len(FILES) == TUTORIAL.count("```python")
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)
    with Programs(tmp_path, {**server.env, "RETINUE_MODEL": "anthropic:sonnet"}) as programs:
        yield programs


def typed(start):
    """The arguments of the tutorial's one command that starts with these words."""
    [line] = re.findall(rf"`python ({start}[^`]*)`", TUTORIAL)
    return shlex.split(line)


def test_one_process_delegates_and_the_next_goes_on(programs, server):
    run = programs.run
    assert run("first.py") == [f"completed {FOUND}"]
    assert run("second.py") == ["clerk-1 working", "clerk-1 done", "Status(order=7, broken=True)"]
    assert run("before.py") == ["clerk-1 wants to call refund", "suspended"]
    asked = server.count
    refunded, answer = run("after.py")
    assert refunded.startswith("refunding order 7 with the key run-")
    assert answer == "The clerk says: Refunded."
    assert server.count == asked + 2


def test_two_replicas_serve_a_late_result_and_an_approval_from_the_console(programs):
    replicas = [programs.start("replica.py") for _ in range(2)]
    for replica in replicas:
        eventually(lambda replica=replica: replica.find("ready"))
    assert programs.run(*typed("ask.py ticket-13")) == [FOUND]

    asking = programs.start(*typed("ask.py ticket-14"))
    [booker] = eventually(lambda: [each for each in replicas if each.find("courier booked")])
    [other] = [each for each in replicas if each is not booker]
    eventually(lambda: "waiting" in str(programs.run("-m", "retinue", "sessions", "--store", "state")))
    booker.process.kill()
    webhook = [*typed("collected.py")[:-1], booker.find(r"reference (\S+)")[1]]
    assert programs.run(*webhook) == ["True"]
    assert asking.finish() == ["Collected at noon."]
    assert programs.run(*webhook) == ["False"]

    asking = programs.start(*typed("ask.py ticket-15"))
    console = programs.start("-m", *re.search(r"^retinue console.*", TUTORIAL, re.MULTILINE)[0].split())
    with httpx.Client(
        base_url=eventually(lambda: console.find(r"http://\S+"))[0], trust_env=False
    ) as browser:
        assert "ticket-14" in browser.get("").text
        prompt = eventually(lambda: re.search(r'"answer" data-target="([^"]+)"', browser.get("inbox").text))[
            1
        ]
        approval = {"action": "answer", "target": prompt, "payload": {"approved": True}}
        browser.post("conversation?id=ticket-15", json=approval).raise_for_status()
    assert asking.finish() == ["The clerk says: Refunded."]
    assert other.find("refunding order 7") and not other.find("courier booked")
