"""Retinue inside somebody else's process."""

import asyncio
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from retinue import Session, System

from support.fault_stories import SLOTS, Cast, task

PROJECT = Path(__file__).parents[2]
IMPORTS = """
import asyncio, logging, signal, threading
from loguru import logger

def state():
    root, signals = logging.getLogger(), [signal.getsignal(n) for n in signal.valid_signals()]
    return threading.enumerate(), root.level, root.handlers[:], repr(logger), signals

before = state()
import retinue, retinue.backends, retinue.protocol, retinue.testing
assert state() == before, (before, state())

async def fails():
    raise ValueError("logged only if the application enables it")

async def main():
    assert (await retinue.Run.start(fails).result).outcome == "failed"

asyncio.run(main())
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=50)


def test_importing_starts_no_thread_and_configures_no_logging():
    done = python("-c", IMPORTS)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.guarantee("cancel.shutdown")
def test_the_daemon_example_stops_cleanly_on_sigterm_and_goes_on_after_it(tmp_path):
    command = [PROJECT / "examples" / "daemon.py", "--state", tmp_path, "--tickets", "100"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *command, "--think", "0.1"], **pipes) as daemon:
        first = daemon.stdout.readline()
        daemon.send_signal(signal.SIGTERM)
        rest, errors = daemon.stdout.read(), daemon.stderr.read()
    assert (daemon.returncode, errors) == (0, "")
    assert "completed" in first
    assert "stopping\n" in rest
    assert rest.endswith("still working: nothing\n")
    sessions = list(tmp_path.glob("*.jsonl"))
    ends = [[r.payload["outcome"] for r in Session.read(path) if r.type == "run-ended"] for path in sessions]
    assert {tuple(each) for each in ends} == {("completed",), ("cancelled",)}

    again = python(*command, "--think", "0")
    assert (again.returncode, again.stdout.count("completed: Nothing is wrong."), again.stderr) == (
        0,
        100,
        "",
    )
    for path in sessions:
        stored = [str(record.payload) for record in Session.read(path) if record.type == "message"]
        assert sum("The logs are clean." in text for text in stored) == 1
        assert sum("Nothing is wrong." in text for text in stored) == 1


def test_the_pykka_example_hears_of_each_child_and_each_end():
    done = python(PROJECT / "examples" / "pykka_app.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("general-purpose-1 is at work") == 3
    assert done.stdout.count("completed: It looks fine.") == 3


async def test_two_systems_on_one_loop_do_not_meet():
    async def fill(cast):
        async def parent():
            return str([r.content for r in await cast.call(*(task(f"hold {n}") for n in range(SLOTS)))])

        run = cast.start(parent)
        while await cast.subagents.live_count() < SLOTS:
            pass
        return run

    async with System() as staying:
        ours = Cast(staying, background=False, grace=30)
        run = await fill(ours)
        async with System() as leaving:
            theirs = Cast(leaving, background=False, grace=30)
            other = await fill(theirs)
            assert theirs.ids == ours.ids
            assert await theirs.subagents.cancel_children() == SLOTS
            assert "did hold" not in (await other.result).text
        assert await ours.subagents.live_count() == SLOTS
        await ours.settle()
        assert (await run.result).text == str([f"did hold {n}" for n in range(SLOTS)])


def test_systems_on_threads_of_their_own_come_and_go_beside_each_other():
    def use_one(name):
        async def parent():
            return (await cast.call(task(name)))[0].content

        for _ in range(10):
            with System() as system:
                cast = Cast(system, background=False, grace=30)
                assert cast.start(parent).result.get(30).text == f"did {name}"

    async def main():
        await asyncio.gather(*(asyncio.to_thread(use_one, f"job {n}") for n in range(4)))

    before = set(threading.enumerate())
    asyncio.run(main())
    assert set(threading.enumerate()) <= before
