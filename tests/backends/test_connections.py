import asyncio
import base64
import gc
import os
import resource
import threading
import warnings

import pytest

from retinue.backends.transport.slots import default_connections

from support.asking import all_wires, ask
from support.model_server import ModelServer, Stall


async def never(seen):
    await asyncio.Event().wait()


@all_wires
async def test_siblings_share_one_kept_connection_until_it_is_closed(wire):
    with ModelServer() as server:
        backend = server.backend(wire, "large")
        sibling = backend.with_model("small")
        for each in (backend, sibling, backend):
            await ask(each)
        assert server.connections == 1
        await backend.aclose()
        await ask(sibling)
        assert server.connections == 2
    assert [seen.model for seen in server.requests] == ["large", "small", "large", "small"]
    prefix = "openai-responses" if wire == "responses" else wire
    assert (backend.name, sibling.name) == (f"{prefix}:large", f"{prefix}:small")


@all_wires
def test_a_backend_outlives_its_event_loop_and_leaks_no_socket(wire):
    gc.collect()
    with ModelServer("Hi") as server, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        backend = server.backend(wire)
        assert [asyncio.run(ask(backend)).text for _ in range(2)] == ["Hi", "Hi"]
        del backend
        gc.collect()
    assert [str(each.message) for each in caught if each.category is ResourceWarning] == []


@all_wires
@pytest.mark.parametrize("stalled", [never, Stall("So far")], ids=["before the headers", "mid-answer"])
async def test_cancelling_hangs_up(wire, stalled):
    heard = asyncio.Event()
    with ModelServer(stalled) as server:
        asking = asyncio.create_task(ask(server.backend(wire), on_text=lambda text: heard.set()))
        await server.until(lambda: server.active == 1)
        if stalled is not never:
            await heard.wait()
        asking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asking
        await server.until(lambda: server.active == 0)


@all_wires
async def test_hundreds_of_requests_are_in_flight_at_once(wire):
    width = 300
    everyone = asyncio.Barrier(width)

    async def handler(seen):
        await everyone.wait()
        return "Here"

    with ModelServer(handler) as server:
        backend = server.backend(wire, max_connections=width)
        replies = await asyncio.gather(*(ask(backend) for _ in range(width)))
    assert server.peak == width
    assert {reply.text for reply in replies} == {"Here"}


async def test_requests_past_the_cap_wait_and_are_not_taken_for_silent():
    release, reassured = threading.Event(), asyncio.Event()

    async def handler(seen):
        await asyncio.to_thread(release.wait, 30)
        return "Here"

    with ModelServer(handler) as server:
        backend = server.backend(max_connections=2)
        asking = [asyncio.create_task(ask(backend)) for _ in range(2)]
        await server.until(lambda: server.active == 2)
        asking += [asyncio.create_task(ask(backend)) for _ in range(2)]
        last = asyncio.create_task(ask(backend.with_model("other"), on_text=lambda text: reassured.set()))
        await reassured.wait()
        assert server.count == 2
        asking.pop().cancel()
        release.set()
        replies = await asyncio.gather(*asking, last)
    assert ([reply.text for reply in replies], server.peak, server.connections) == (["Here"] * 4, 2, 2)


@pytest.mark.parametrize(
    ("files", "cap"), [(256, 64), (1024, 256), (10**6, 300), (resource.RLIM_INFINITY, 300)]
)
def test_the_default_cap_leaves_most_file_descriptors_free(files, cap, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (files, files))
    assert default_connections() == cap


@all_wires
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_loopback_address_bypasses_the_proxy(wire, host, monkeypatch):
    with ModelServer("proxy") as proxy, ModelServer("direct") as server:
        use_proxy(monkeypatch, proxy)
        backend = server.backend(wire, base_url=server.base_url(wire).replace("127.0.0.1", host))
        assert (await ask(backend)).text == "direct" and backend.local


@all_wires
async def test_any_other_address_goes_through_the_proxy(wire, monkeypatch):
    with ModelServer("proxy") as proxy:
        use_proxy(monkeypatch, proxy)
        backend = proxy.backend(wire, base_url=proxy.base_url(wire).replace("127.0.0.1", "models.invalid"))
        assert (await ask(backend)).text == "proxy" and not backend.local


@all_wires
async def test_a_request_does_not_describe_this_machine(wire):
    with ModelServer() as server:
        await ask(server.backend(wire))
    names = {name.lower() for name in server.requests[0].headers}
    assert "user-agent" in names and not names & {"x-stainless-os", "x-stainless-arch", "x-stainless-runtime"}


def use_proxy(monkeypatch, proxy):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)


@pytest.mark.parametrize(("wire", "route"), [("openai", "chat/completions"), ("responses", "responses")])
@pytest.mark.parametrize("whole", [True, False])
async def test_an_azure_address_keeps_its_version(wire, route, whole):
    with ModelServer() as server:
        url = f"{server.url}/openai/v1/{route if whole else ''}?api-version=2025-04-01-preview"
        await ask(server.backend(wire, base_url=url))
    [seen] = server.requests
    assert seen.path == f"/openai/v1/{route}?api-version=2025-04-01-preview"
    assert seen.headers["api-key"] == "test-key"


@all_wires
async def test_a_login_in_the_address_is_sent(wire):
    with ModelServer() as server:
        await ask(server.backend(wire, base_url=server.base_url(wire).replace("//", "//me:p%40ss@")))
    assert server.requests[0].headers["authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


async def test_a_backend_that_is_dropped_closes_its_connections_quietly():
    complaints = []
    asyncio.get_running_loop().set_exception_handler(
        lambda loop, context: complaints.append(context["message"])
    )
    with ModelServer() as server:
        backend = server.backend()
        backend.cycle = backend
        await ask(backend)
        del backend
        gc.collect()
        await server.until(lambda: not server.open_connections)
    assert complaints == []
