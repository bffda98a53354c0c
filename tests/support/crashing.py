"""Runs the mixed run in real processes, which die of SIGKILL after a given number of function calls.

Each is forked from one process that has done the imports, which is what makes hundreds affordable.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

from retinue import Catalog

from support.mixed_run import go_on, mixed_host


@contextlib.contextmanager
def crasher(agents):
    """Gives `live(session, mode, kill_at=None)`, which returns the process's report, or None if killed."""
    command = [sys.executable, "-m", "support.crashing", str(agents)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as server:

        def live(session, mode, kill_at=None):
            print(json.dumps([str(session), mode, kill_at]), file=server.stdin, flush=True)
            report = json.loads(server.stdout.readline())
            assert not isinstance(report, int), f"the process ended with status {report}"
            return report

        yield live


def _live(catalog, session, mode, kill_at, counting):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1
        if calls == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    host = mixed_host(session.parent, catalog, mode)
    signal.alarm(30)
    sys.setprofile(count if counting else None)
    result = asyncio.run(go_on(host, session))
    sys.setprofile(None)
    tokens = result.spent.total_tokens if result.spent else 0
    return {"text": result.text, "tokens": tokens, "detail": result.detail, "calls": calls}


def _serve(agents):
    import tempfile

    catalog = Catalog([agents], builtins=False)
    with tempfile.TemporaryDirectory() as folder:  # so that every lazy import is done before the forks
        _live(catalog, Path(folder, "session.jsonl"), "agent", None, False)
    signal.alarm(0)
    for line in sys.stdin:
        session, mode, kill_at = json.loads(line)
        if not (pid := os.fork()):
            try:
                report = _live(catalog, Path(session), mode, kill_at, kill_at is not None)
                print(json.dumps(report), flush=True)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            print(json.dumps(None if status == -signal.SIGKILL else status), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
