"""Ends what a worker's tools started, once the worker is gone. It runs as a script, on Linux.

Ray kills a worker with no warning, and with it only its direct subprocesses and its process group.
Whatever a shell command started is in neither, but it does inherit a mark in the environment.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

MARK = "RETINUE_RAY_WORKER"


def watch_this_process() -> None:
    if sys.platform != "linux":
        return
    value = os.urandom(16).hex()
    ended, _ = os.pipe()  # the other end stays open for as long as this process lives
    try:
        command = [sys.executable, "-I", "-S", __file__, value]
        subprocess.run(command, stdin=ended, start_new_session=True, check=True)
    finally:
        os.close(ended)
    os.environ[MARK] = value


def _kill_marked(mark: bytes) -> bool:
    killed = False
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
            if mark in environment.read().split(b"\0"):
                os.kill(int(pid), signal.SIGKILL)
                killed = True
    return killed


if __name__ == "__main__" and os.fork() == 0:  # forked, so that it is no subprocess of the worker's
    sys.stdin.read()
    while _kill_marked(f"{MARK}={sys.argv[1]}".encode()):  # one may have forked meanwhile
        time.sleep(0.05)
