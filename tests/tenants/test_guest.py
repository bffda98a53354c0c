"""In a process that has other uses for pykka, the event loop, threads and `fork()`."""

import asyncio
import fcntl
import itertools
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import closing

import pykka
import pytest
import uvloop

from retinue import AgentLoop, Hooks, Host, System, Tools
from retinue.actors.shell import Shell
from retinue.stores import FileStore
from retinue.system.world import current_world
from retinue.testing import Scripted

from support.coded import led_by
from support.harness import Model, forever, of_type, on_threads, start
from support.projects import Cast, Pause, tool
from support.replicas import Replicas, visit
from support.shortage import no_thread_for, no_thread_if
from support.stores import eventually
from support.tenants import is_end, later, open_prompt, service, until_event, worker

pytestmark = pytest.mark.guarantee("tenant.guest")


@pytest.mark.parametrize("message", ["reload", {"command": "reload"}, ["reload"], None])
@on_threads
async def test_the_applications_broadcast_is_ignored(system, message):
    pause = Pause("Report.")
    cast = Cast(worker("job"), job=[pause])
    async with service(cast, system) as host:
        run = host.run("go")
        await pause.reached.wait()
        pykka.ActorRegistry.broadcast(message)
        pause.releasing()(None)
        assert (await run.result).outcome == "completed"
    assert cast.results()[0].content.startswith("Report.")


@on_threads
async def test_no_task_of_a_tree_is_left_to_a_factory_that_might_begin_it_at_once(system):
    def factory(loop, work, **options):
        made.append(work.__qualname__)
        return asyncio.Task(work, loop=loop, **options)

    async def pay() -> str:
        """Pay."""
        return "paid"

    async def lead(run, prompt):
        await run.call("pay")
        return " ".join(each.text for each in await run.map("worker", ["a", "b"]))

    made = []
    options = led_by(lead) | {"tools": Tools(pay), "on_permission": lambda request: True, "worker": True}
    asyncio.get_running_loop().set_task_factory(factory)
    async with Replicas(system, Model(), hooks=Hooks(child_ended=lambda *_: None), **options) as replicas:
        run = await visit(await replicas.host(), lambda chat: chat.send("Go.", key="k"))
        assert (await run.result).text == "done done"
    assert made == []


def test_every_stalled_request_times_out_under_uvloop():
    async def main():
        loops = [AgentLoop([Scripted(forever)], request_timeout=0.3, max_retries=0) for _ in range(300)]
        runs = []
        for loop in loops:  # so that the timers are set at every phase of uvloop's coarse clock
            runs.append(loop.run("go"))
            await asyncio.sleep(0)
        async with asyncio.timeout(30):
            return [await run.result for run in runs]

    assert {("silent for 0.3 s" in result.detail, result.reason) for result in uvloop.run(main())} == {
        (True, "model-error")
    }


def test_a_host_delegates_asks_suspends_and_resumes_under_uvloop(tmp_path):
    def pay() -> str:
        """Pay."""
        return "paid"

    async def main():
        options = {"store": FileStore(tmp_path), "tools": Tools(pay), "on_permission": later}
        async with service(Cast(worker("job"), job=[tool("pay")]), **options) as host:
            chat = host.conversation(id="ada")
            chat.send("go")
            prompt = await open_prompt(chat)
        async with service(cast, **options) as host:
            await host.resume_all()
            chat = host.conversation(id="ada")
            await chat.answer(prompt.id, "once")
            return await until_event(chat.events(), is_end)

    cast = Cast("Over.")
    assert uvloop.run(main())[-1].text == "Over."
    assert cast.results("job")[0].content == "paid"


@on_threads
async def test_at_the_limit_of_threads_a_run_is_unharmed_and_its_subscriber_catches_up(system):
    async def look() -> str:
        """Look."""
        return "seen"

    heard = []
    current_world().reset()  # so that no idle thread is left to do the work
    with no_thread_for(""):
        run = start(Tools(look), tool("look"), "Over.", system=system)
        subscription = run.subscribe(heard.append)
        assert ((await run.result).text, heard) == ("Over.", [])
        await run.drained
    await subscription.done
    assert [event.content for event in of_type(heard, "tool-ended")] == ["seen"]
    assert heard[-1].terminal


@pytest.mark.parametrize("worker", [False, True])
async def test_a_host_that_gets_no_thread_to_hear_others_works_on(tmp_path, worker):
    with closing(FileStore(tmp_path)) as store, no_thread_for("retinue-signals"):
        host = Host(Model("Done."), workspace=False, store=store, worker=worker)
        async with host, host.conversation(id="c") as chat:
            assert (await chat.send("go", key="k").result).text == "Done."
        # Only a closed host has stopped trying, and each try makes a pipe for a moment.
        assert [each.suffix for each in tmp_path.glob("*-processes/*")] == [".lock"]


@pytest.mark.parametrize("started", range(4))
async def test_a_system_that_cannot_get_all_its_threads_keeps_none(started):
    before, numbers = set(threading.enumerate()), itertools.count()
    with no_thread_if(lambda _: next(numbers) == started), pytest.raises(RuntimeError, match="new thread"):
        await System().__aenter__()
    eventually(lambda: set(threading.enumerate()) <= before)
    assert pykka.ActorRegistry.get_by_class(Shell) == []


def test_runs_on_one_session_follow_each_other_from_a_plain_thread(tmp_path):
    with Host(Model(), workspace=False) as host:
        results = [host.run(f"turn {n}", session=tmp_path / "s.jsonl").result.get(30) for n in range(300)]
    assert {result.outcome for result in results} == {"completed"}


FORKING = """
import os, sys, warnings
from retinue import Host
from retinue.stores import FileStore
from retinue.testing import Scripted

warnings.simplefilter("ignore", DeprecationWarning)

async def reply(request):
    return str(len(request.messages))

store = FileStore(sys.argv[1]) if sys.argv[1:] else None
with Host(Scripted(reply), workspace=False, store=store) as host, host.conversation() as chat:
    chat.run("go").result.get(10)
    before = chat.session.records()
    if (child := os.fork()) == 0:
        uses = [host.conversation, host.agents, host.unfinished, host.resume_all, chat.prompts, chat.agents]
        uses += [chat.resume, chat.suspend, chat.events, chat.compact, chat.rewind]
        uses += [lambda use=use: use("go") for use in (host.run, chat.run, chat.send, chat.stop)]
        for use in [*uses, lambda: chat.answer("prompt", "once")]:
            try:
                use()
                print("no error from", use)
            except RuntimeError as error:
                assert "fork()" in str(error)
        sys.exit()  # by way of both blocks, and the exit handlers
    assert os.waitpid(child, 0)[1] == 0
    assert chat.session.records() == before
    assert not store or [each.held for each in FileStore(sys.argv[1]).conversations()] == [True]
    print(chat.run("again").result.get(10).text)
"""


@pytest.mark.parametrize("stored", [False, True])
def test_after_a_fork_the_host_raises_at_once_and_leaves_the_parents_files_alone(stored, tmp_path):
    command = [sys.executable, "-c", FORKING, *[tmp_path] * stored]
    done = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stdout, done.stderr) == (0, "4\n", "")


def test_a_hosts_temporary_folder_is_locked_against_the_systems_cleaner(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Host(Model(), workspace=False) as host:
        host.run("go").result.get()
        (folder,) = tmp_path.iterdir()
        file = os.open(folder, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(file)


PRELOADED = """
import asyncio, os, sys
from retinue import Host
from retinue.stores import FileStore

class Talker:
    name = "talker"
    async def complete(self, request, on_text):
        while True:
            on_text("word")
            await asyncio.sleep(0.02)

async def talk():
    async with host, host.conversation(id="c") as chat:
        await chat.send("Go.").result

async def listen():
    async with host, host.conversation(id="c") as chat, asyncio.timeout(8):
        async for event in chat.events():
            if event.type == "token":
                print(event.text, await chat.cancel())
                return

host = Host(Talker(), store=FileStore(sys.argv[1]), workspace=False)
if child := os.fork():
    try:
        asyncio.run(listen())
    finally:
        os.kill(child, 9)
else:
    asyncio.run(talk())
"""


def test_workers_that_are_forked_from_one_unstarted_host_hear_each_others_tokens(tmp_path):
    command = [sys.executable, "-c", PRELOADED, tmp_path]
    assert subprocess.run(command, capture_output=True, text=True, timeout=50).stdout == "word True\n"


LOADING = """
import asyncio, os, threading, warnings
from retinue.backends.loading import load_aside

warnings.simplefilter("ignore", DeprecationWarning)
loading, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def load():
    loading.set()
    forking.wait()

threading.Thread(target=lambda: asyncio.run(load_aside(load))).start()
loading.wait()
if os.fork():
    os.wait()
else:
    print(asyncio.run(asyncio.wait_for(load_aside(lambda: "loaded"), 5)))
"""


def test_a_child_that_is_forked_while_an_sdk_is_being_loaded_can_load_its_own():
    done = subprocess.run([sys.executable, "-c", LOADING], capture_output=True, text=True, timeout=50)
    assert done.stdout == "loaded\n", done.stderr


def test_tools_keep_their_descriptions_where_python_drops_docstrings(tmp_path):
    code = "import asyncio, retinue; print(asyncio.run(retinue.Workspace('.').tools_for_llm()))"
    command, variables = [sys.executable, "-c", code], os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    usual, stripped = (
        subprocess.check_output(command, cwd=tmp_path, env=variables | {"PYTHONOPTIMIZE": level}, text=True)
        for level in "02"
    )
    assert "Read a text file" in usual and stripped == usual
