"""Runs a story in real processes, which die of SIGKILL after a given number of function calls.

Each is forked from one process that has done the imports, which is what makes hundreds affordable.
A story is a module with `async def life(*arguments)`, whose arguments and result are JSON.
"""

import asyncio
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

NEVER = 10**9


@contextlib.contextmanager
def crasher(story, *warm_up):
    """Gives `live(*arguments, kill_at=None)`, which returns the process's report, or None if it was killed.

    The life with the arguments `warm_up` comes before any fork, so that every lazy import is done once.
    """
    command = [sys.executable, "-m", "support.crashing", story.__name__, json.dumps(warm_up, default=str)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as server:

        def live(*arguments, kill_at=None):
            print(json.dumps([arguments, kill_at], default=str), file=server.stdin, flush=True)
            report = json.loads(server.stdout.readline())
            assert not isinstance(report, int), f"the process ended with status {report}"
            return report

        yield live


def _live(story, arguments, kill_at):
    """Calls count on every thread, so the kill also falls inside the store's writes."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1
        if calls == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.settrace(count if kill_at else None)
    sys.settrace(count if kill_at else None)
    report = asyncio.run(story.life(*arguments))
    sys.settrace(None)
    return report | {"calls": calls}


def _serve(story, warm_up):
    _live(story, warm_up, None)
    for line in sys.stdin:
        if not (pid := os.fork()):
            try:
                signal.alarm(30)
                print(json.dumps(_live(story, *json.loads(line))), flush=True)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            print(json.dumps(None if status == -signal.SIGKILL else status), flush=True)


if __name__ == "__main__":
    _serve(importlib.import_module(sys.argv[1]), json.loads(sys.argv[2]))
