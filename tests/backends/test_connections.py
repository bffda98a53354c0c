import asyncio
import gc
import warnings

import pytest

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
