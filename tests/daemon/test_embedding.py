"""Retinue inside somebody else's process."""

import asyncio
import subprocess
import sys
import threading
from pathlib import Path

from retinue import System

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
