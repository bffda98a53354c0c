"""examples/service, under uvicorn and in the simulator."""

import asyncio
import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from retinue.testing import any_moment, simulate

from support.memory import MemoryStore
from support.model_server import ModelServer
from support.postgres import dsn, postgres  # noqa: F401
from support.tenants import after_a_crash

pytestmark = pytest.mark.sweep
FOLDER = Path(__file__).parents[2] / "examples" / "service"
TEXT = "<b>7</b> & 8 are late"
ENDING = "Order 7 is refunded to ada. clerk-2 was cancelled."


def inner(event):
    return inner(event["inner"]) if "inner" in event else event


def is_end(event):
    return event["type"] == "run-ended" and event["reason"] != "suspended"


def check_story(events):
    """Ada's first order was refunded once, her second clerk was stopped, and no event is missing."""
    stored = [event for event in events if inner(event)["type"] != "token"]
    assert [event["cursor"] for event in stored] == [str(number + 1) for number in range(len(stored))]
    ended = [(each["name"], each["is-error"]) for each in map(inner, stored) if each["type"] == "tool-ended"]
    assert ended.count(("refund", False)) == 1
    assert ended.count(("find_order", False)) == 2
    assert [event["text"] for event in stored if is_end(event)] == [ENDING]


# Under uvicorn


@contextlib.contextmanager
def serving(store, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, FOLDER / "app.py", "--store", store, "--port", str(port)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, env=os.environ | environment, **pipes) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client,
    ):
        try:
            assert any("Uvicorn running" in line for line in process.stderr)
            yield process, client
        finally:
            process.kill()


def read_until(client, user, events, condition):
    """Adds to `events`, going on from the last."""
    headers = {"Last-Event-ID": events[-1]["cursor"]} if events else {}
    with client.stream("GET", f"/users/{user}/events", headers=headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        for line in response.iter_lines():
            if line.startswith("data: "):
                events.append(json.loads(line[6:]))
            elif line.startswith("id: "):
                assert line[4:] == events[-1]["cursor"]
                if condition(events):
                    return events
    raise AssertionError("the stream ended")


def both_wait(events):
    return len({tuple(inner(event).get("awaiting", ())) for event in events} - {()}) == 2


def live_through(store, number):
    events = []
    with serving(store) as (process, client):
        assert client.post("/users/ada/messages", json={"text": TEXT}).status_code == 202
        read_until(client, "ada", events, both_wait)
        prompts = client.get("/users/ada/prompts").json()
        page = client.get("/").text
        assert page.count("<td>ada<td>clerk-") == page.count("&lt;b&gt;7&lt;/b&gt; &amp; 8") == 2
        assert "<b>" not in page
        with client.stream("GET", "/users/ada/events"):  # an open stream does not keep it from stopping
            assert client.post("/users/bob/messages", json={"text": "Hello."}).status_code == 202
            process.send_signal(number)
            assert process.wait(20) == -number
        assert ("Application shutdown complete" in process.stderr.read()) == (number == signal.SIGTERM)
    with serving(store) as (_, client):
        while client.get("/").text.count("<td>ada") < 2:  # a killed process's lease has to run out
            time.sleep(0.05)
        assert client.get("/users/ada/prompts").json() == prompts
        assert client.get("/users/bob/prompts").json() == []
        assert (
            client.post(f"/users/bob/prompts/{prompts[0]['id']}", json={"reply": "once"}).status_code == 404
        )
        assert client.delete("/users/bob/agents/clerk-2").status_code == 404
        assert (
            client.post(f"/users/ada/prompts/{prompts[0]['id']}", json={"reply": "once"}).status_code == 204
        )
        assert client.delete("/users/ada/agents/clerk-2").status_code == 204
        check_story(read_until(client, "ada", events, lambda events: is_end(events[-1])))
        assert read_until(client, "bob", [], lambda events: is_end(events[-1]))[-1]["text"] == "Which order?"
        assert "clerk" not in client.get("/").text


@pytest.mark.guarantee("cancel.shutdown")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_the_service_goes_on_after_a_signal(number, tmp_path):
    live_through(tmp_path, number)


@pytest.mark.postgres
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_the_service_goes_on_after_a_signal_on_postgresql(number, dsn):  # noqa: F811
    live_through(dsn, number)


def test_the_service_takes_its_model_from_the_environment(tmp_path):
    with (
        ModelServer("How can I help?") as server,
        serving(tmp_path, RETINUE_MODEL="openai:any", **server.env) as (_, client),
    ):
        client.post("/users/ada/messages", json={"text": "Hello."})
        events = read_until(client, "ada", [], lambda events: is_end(events[-1]))
    assert events[-1]["text"] == "How can I help?"


# In the simulator


@pytest.fixture
def running(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    for name in ("app", "stand_in"):  # another example has a module of the same name
        monkeypatch.delitem(sys.modules, name, raising=False)
    example = importlib.import_module("app")
    del sys.modules["app"], sys.modules["stand_in"]

    @contextlib.asynccontextmanager
    async def running(store, system):
        app = example.create_app(example.stand_in(), store, system)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://service")
        async with app.router.lifespan_context(app), client:
            client.app = app
            yield client

    return running


async def stream(client, user, events, condition):
    """As `read_until`. httpx would wait for the end of the stream."""
    enough = asyncio.Event()

    async def receive():
        await enough.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        for line in message.get("body", b"").splitlines():
            if line.startswith(b"data: ") and not enough.is_set():
                events.append(json.loads(line[6:]))
                if condition(events):
                    enough.set()

    headers = [(b"last-event-id", events[-1]["cursor"].encode())] if events else []
    request = {"type": "http", "method": "GET", "path": f"/users/{user}/events", "query_string": b""}
    await client.app({**request, "headers": headers}, receive, send)
    return events


@pytest.mark.guarantee("tenant.events")
@pytest.mark.parametrize("restart", ["suspend", "crash"])
@pytest.mark.parametrize("seed", range(10))
def test_a_restart_at_any_event_changes_nothing(running, seed, restart):
    async def scenario(system):
        store, events = MemoryStore(), []
        async with running(store, system) as client:
            await client.post("/users/ada/messages", json={"text": TEXT})
            await stream(client, "ada", events, lambda events: len(events) > 4 * seed or both_wait(events))
            await any_moment()
            store = after_a_crash(store) if restart == "crash" else store
        async with running(store, system) as client:
            await asyncio.sleep(1)
            first, _ = (await client.get("/users/ada/prompts")).json()
            await client.post(f"/users/ada/prompts/{first['id']}", json={"reply": "once"})
            await client.delete("/users/ada/agents/clerk-2")
            return await stream(client, "ada", events, lambda events: is_end(events[-1]))

    check_story(simulate(scenario, seed=seed))


def test_a_guest_has_a_smaller_budget(running):
    async def scenario(system):
        async with running(MemoryStore(), system) as client:
            for user in ("guest", "ada"):
                await client.post(f"/users/{user}/messages", json={"text": "1, 2 and 3"})
            events = await stream(client, "guest", [], lambda events: is_end(events[-1]))
            await asyncio.sleep(1)
            return events[-1], (await client.get("/users/ada/prompts")).json()

    end, prompts = simulate(scenario)
    assert (end["reason"], len(prompts)) == ("budget-exhausted", 3)


def test_bad_requests_are_refused_and_harm_nothing(running):
    async def scenario(system):
        store = MemoryStore()
        store.claim("elsewhere", int)
        async with running(store, system) as client:
            await client.post("/users/ada/messages", json={"text": "7"})
            await asyncio.sleep(1)
            [prompt] = (await client.get("/users/ada/prompts")).json()
            responses = [
                await client.post(f"/users/ada/prompts/{prompt['id']}", json={"reply": "perhaps"}),
                await client.get("/users/ada/events", headers={"Last-Event-ID": "soon"}),
                await client.post("/users/ada/messages", json={"text": ""}),
                await client.get(f"/users/{'a' * 300}/prompts"),
                await client.post("/users/elsewhere/messages", json={"text": "7"}),
            ]
            assert (await client.get("/users/ada/prompts")).json() == [prompt]
            return [response.status_code for response in responses]

    assert simulate(scenario) == [422, 422, 422, 422, 503]
