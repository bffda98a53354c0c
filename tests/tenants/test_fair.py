"""What one conversation can use up, and another must still have."""

import asyncio
import contextlib
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from retinue import Host, Tools
from retinue.stores import FileStore
from retinue.testing import Scripted

from support.harness import Model, now, on_threads, until, virtual_time
from support.memory import MemoryStore
from support.model_server import ModelServer
from support.projects import Cast, tool
from support.tenants import is_end, later, open_prompt, service, until_event, worker

pytestmark = pytest.mark.guarantee("tenant.fair")


@contextlib.contextmanager
def blocker():
    """`block()` holds its thread until the test ends, and `blocked` counts those that it holds."""
    over, blocked = threading.Event(), []
    try:
        yield (lambda: blocked.append(1) or over.wait()), blocked
    finally:
        over.set()


@pytest.mark.parametrize("wire", ["openai", "anthropic"])
@on_threads
async def test_tools_that_fill_asyncios_executor_hold_up_no_request_and_no_file_tool(system, wire, tmp_path):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(6))
    (tmp_path / "notes.txt").write_text("needle\n")

    async def hang() -> None:
        """Never returns."""
        await asyncio.to_thread(block)

    def searching(seen):
        return seen.last.content if seen.last.role == "tool" else [tool("grep", pattern="needle")]

    with ModelServer(searching) as server, blocker() as (block, blocked):
        by_name = server.backend(wire, base_url=server.base_url(wire).replace("127.0.0.1", "localhost"))
        async with Host(by_name, system=system, root=tmp_path, tools=Tools(hang), allow=["hang"]) as host:
            for _ in range(6):
                host.conversation(model=Model(tool("hang"))).run("go")
            await until(lambda: len(blocked) == 6)
            async with asyncio.timeout(30):
                assert "notes.txt:1:needle" in (await host.run("go").result).text
        await by_name.aclose()


@on_threads
async def test_stuck_sync_tools_leave_threads_for_anothers(system):
    def work(stuck: bool) -> str:
        """Work, on a thread."""
        return "worked" if not stuck or block() else ""

    async with service(Model(), system, tools=Tools(work), allow=["work"]) as host:
        with blocker() as (block, blocked):
            for _ in range(50):
                host.conversation(model=Model(tool("work", stuck=True))).run("go")
            await until(lambda: len(blocked) == 50)
            model = Model(tool("work", stuck=False))
            await host.conversation(model=model).run("go").result
            assert model.seen("tool")[0].content == "worked"


@virtual_time
async def test_requests_take_turns_conversation_by_conversation(system):
    async def reply(request):
        await asyncio.sleep(1)
        return [worker(f"job {n}") for n in range(20)] if request.messages[-1].content == "go" else "done"

    async with service(Scripted(reply), system, max_requests=2) as host:
        wide = host.conversation(id="ada").run("go")
        await asyncio.sleep(1.5)
        asked = now()
        await host.conversation(id="bob").run("Hello.").result
        assert now() - asked <= 2
        assert (await wide.result).seconds > 10


@pytest.mark.sweep
@on_threads
async def test_sixty_fan_outs_fit_in_a_thousand_descriptors(system, tmp_path):
    async def reply(seen):
        if seen.last.content == "go":
            return [worker(f"job {n}") for n in range(20)]
        if seen.last.role == "tool":
            return str(sum(result.startswith("Report.") for result in seen.results))
        await asyncio.sleep(0.05)
        return "Report."

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:  # the server's ends of the sockets count here too
        with ModelServer(reply, record=False) as server:
            backend = server.backend()
            async with service(backend, system, store=FileStore(tmp_path)) as host:
                runs = [host.conversation(id=str(number)).run("go") for number in range(60)]
                await server.until(lambda: server.count > 100)
                assert (await host.conversation(id="bystander").run("Hello.").result).text == "Report."
                assert [(await run.result).text for run in runs] == ["20"] * 60
            await backend.aclose()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class Watched:
    """A store that calls `before(method, conversations)` ahead of all that may block."""

    def __init__(self, store, before):
        self._store, self._before = store, before
        self.locate, self.close = store.locate, store.close

    def __getattr__(self, name):
        method = getattr(self._store, name)

        def watched(*args, **options):
            about = [batch.claim.conversation for batch in args[0]] if name == "append" else args[:1]
            self._before(name, about)
            return method(*args, **options)

        return watched


@pytest.mark.parametrize("stuck_in", ["claim", "glance", "append"])
@on_threads
async def test_a_store_that_is_stuck_on_some_conversations_serves_the_others(system, stuck_in):
    def before(method, conversations):
        if method == stuck_in and any(each.startswith("stuck") for each in conversations):
            block()

    async with service(Model("Hello."), system, store=Watched(MemoryStore(), before)) as host:
        with blocker() as (block, blocked):
            for number in range(1, 4 if stuck_in == "append" else 10):
                host.conversation(id=f"stuck-{number}", model=Model()).send("go")
                await until(lambda number=number: len(blocked) == number)
            async with asyncio.timeout(30), host.conversation(id="bob") as chat:
                chat.send("go")
                assert (await until_event(chat.events(), is_end))[-1].text == "Hello."


@on_threads
async def test_the_event_loop_neither_reads_nor_writes_the_store(system, tmp_path):
    threads, used = set(), set()

    def before(method, _):
        used.add(method)
        threads.add(threading.current_thread())

    def dump() -> str:
        """Gives a long text."""
        return "x" * 200_000

    options = {"store": Watched(FileStore(tmp_path), before), "tools": Tools(dump), "on_permission": later}
    async with service(Cast(worker("job"), job=[tool("dump")]), system, **options) as host:
        chat = host.conversation(id="ada")
        chat.send("go")
        prompt = await open_prompt(chat)
    cast = Cast(tool("send_message", to="worker-1", message="More."))
    async with service(cast, system, **options) as host:
        assert await host.unfinished() == ["ada"]
        [run] = await host.resume_all()
        async with host.conversation(id="ada") as chat:
            await chat.answer(prompt.id, "once")
            await until_event(chat.events(), is_end)
            await run.drained
            await chat.compact()
            await chat.rewind()
        await host.run("go").drained
    assert used >= {"claim", "append", "read", "glance", "conversations"}
    assert threading.current_thread() not in threads
