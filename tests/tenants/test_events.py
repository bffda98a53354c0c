"""A reader that comes back with its cursor."""

import asyncio
import threading

import pytest

from retinue import Tools
from retinue.hosting.conversations import events as event_log
from retinue.stores import FileStore
from retinue.stores.base import EVENTS

from support.harness import Model, everywhere, of_type, on_threads, unwrapped
from support.memory import MemoryStore
from support.projects import Cast, Pause, tool
from support.tenants import after_a_crash, is_end, service, until_event, worker

pytestmark = pytest.mark.guarantee("tenant.events")


def kept(events):
    return [event for event in events if unwrapped(event).type != "token"]


@everywhere
async def test_every_cursor_gives_exactly_the_rest_across_runs_and_hosts(system):
    store, live = MemoryStore(), []
    async with service(Cast(worker("job"), "First."), system, store=store) as host:
        chat = host.conversation(id="ada")
        reading = asyncio.ensure_future(until_event(chat.events(), is_end))
        chat.send("go")
        live += await reading
    async with service(Model("Second."), system, store=store) as host:
        chat = host.conversation(id="ada")
        chat.send("more")
        live += await until_event(chat.events(live[-1].cursor), is_end)
        assert [event.cursor for event in kept(live)] == [str(n + 1) for n in range(len(kept(live)))]
        assert [event.text for event in of_type(live, "replied")] == ["First.", "Second."]
        for place, event in enumerate(live[:-1]):
            rest = await until_event(chat.events(event.cursor), lambda each: each.cursor == live[-1].cursor)
            assert rest == kept(live[place + 1 :])


@everywhere
async def test_a_reader_that_reconnects_after_each_event_misses_none(system):
    async with service(Cast([worker("a"), worker("b")], "Both."), system) as host:
        chat, read = host.conversation(id="ada"), []
        chat.send("go")
        while not (read and is_end(read[-1])):
            read += await until_event(chat.events(read[-1].cursor if read else None), bool)
        assert kept(read) == await until_event(chat.events(), is_end)


@everywhere
async def test_a_reader_far_behind_goes_back_to_the_store(system, monkeypatch):
    monkeypatch.setattr(event_log, "_BEHIND", 3)
    monkeypatch.setattr(event_log, "_PAGE", 2)
    pause = Pause([worker("a"), worker("b")])
    async with service(Cast(pause, "Both."), system) as host:
        chat = host.conversation(id="ada")
        run, events = chat.send("go"), chat.events()
        read = await until_event(events, lambda event: event.type == "request-started")
        pause.releasing()(None)
        await run.result
        read += await until_event(events, is_end)
        assert kept(read) == await until_event(chat.events(), is_end)


@everywhere
async def test_asking_for_an_ended_runs_result_again_adds_no_event(system):
    async with service(Model("First.", "Second."), system) as host:
        chat = host.conversation(id="ada")
        await chat.send("go").result
        assert (await chat.resume().result).text == "First."
        await chat.send("more").result
        events = await until_event(chat.events(), lambda event: event.terminal and event.text == "Second.")
    assert [event.text for event in of_type(events, "run-ended")] == ["First.", "Second."]
    assert len(of_type(events, "run-started")) == 2


@everywhere
async def test_a_suspended_run_ends_once_for_good(system):
    store, pause = MemoryStore(), Pause()
    async with service(Cast(worker("job"), job=[pause]), system, store=store) as host:
        host.conversation(id="ada").send("go")
        await pause.reached.wait()
    async with service(Cast("Over.", job=["Report."]), system, store=store) as host:
        await host.resume_all()
        events = await until_event(host.conversation(id="ada").events(), is_end)
    assert [(each.reason, each.text) for each in of_type(events, "run-ended")] == [
        ("suspended", ""),
        (None, "Over."),
    ]
    assert [each.outcome for each in of_type(events, "agent") if each.outcome] == ["completed"]
    assert len(of_type(events, "tool-ended")) == 1


class Eager(MemoryStore):
    """Keeps what a crash after each batch would leave."""

    def __init__(self):
        super().__init__()
        self.crashes = []

    def append(self, batches):
        failures = super().append(batches)
        self.crashes.append(after_a_crash(self))
        return failures


@on_threads
async def test_no_crash_parts_an_event_from_the_record_that_it_tells_of(system, monkeypatch):
    """The store's thread takes its batch whenever it gets to run, as here in the middle of every step."""
    from retinue.transcript.writer import Writer

    add = Writer.add

    def add_and_be_written(writer, *line):
        size = add(writer, *line)
        if threading.current_thread() is threading.main_thread() and not writer.writing.locked():
            writer.committer.write([writer])
        return size

    async def look() -> str:
        """Look."""
        return "seen"

    async def reply(request):
        return "Over." if request.messages[-1].role == "tool" else [tool("look")]

    store, options = Eager(), {"tools": Tools(look, safe_to_repeat=["look"]), "allow": ["look"]}
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "add", add_and_be_written)
        async with service(Model(reply, reply), system, store=store, **options) as host:
            await host.conversation(id="ada").send("go").result
    crashes = [left for left in store.crashes if any(left.read("ada", EVENTS))]
    assert len(crashes) > 2
    for left in crashes:
        async with service(Model(reply, reply), system, store=left, **options) as host:
            for run in await host.resume_all():
                await run.result
            async with host.conversation(id="ada") as chat:
                events = chat.events()
        kinds = [event.type async for event in events]
        assert [kinds.count(kind) for kind in ("tool-ended", "replied", "run-ended")] == [1, 1, 1]


@on_threads
async def test_readers_and_subscribers_cost_no_thread_each(system, tmp_path):
    pause, heard, before = Pause(), [], threading.active_count()
    async with service(Model(*[pause] * 300), system, store=FileStore(tmp_path)) as host:
        chats = [host.conversation(id=str(number)) for number in range(300)]
        runs = [chat.send("go") for chat in chats]
        subscriptions = [run.subscribe(heard.append) for run in runs]
        readers = [chat.events() for chat in chats]
        for reader in readers:
            await until_event(reader, lambda event: event.type == "request-started")
        assert threading.active_count() - before < 30
        pause.releasing()(None)
        for reader, subscription in zip(readers, subscriptions, strict=True):
            await until_event(reader, is_end)
            await subscription.done
    assert len(of_type(heard, "run-ended")) == 300


@everywhere
async def test_what_is_no_cursor_is_refused(system):
    async with service(Model(), system) as host:
        for cursor in ("abc", "-1", "9" * 30, "²"):
            with pytest.raises(ValueError, match="not the cursor"):
                host.conversation(id="ada").events(cursor)
