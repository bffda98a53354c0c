"""Child processes that leave nothing running. All of this blocks, so it belongs on a thread."""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import IO

from retinue.workspace.blocking import POLL_SECONDS, check
from retinue.workspace.environment import environment
from retinue.workspace.ties import ends_with_us

Sink = Callable[[bytes], object]

_GRACE_SECONDS = 1.0
_CHUNK_BYTES = 2**16


def run_process(
    command: Sequence[str],
    *,
    cwd: str,
    timeout: float,
    stop: Event,
    output: Sink,
    errors: Sink | None = None,
    stdin: IO[bytes] | None = None,
    variables: Mapping[str, str] | None = None,
    passed: Collection[str] = (),
) -> int | None:
    """The exit code, or None at the timeout. Without `errors`, stderr goes to `output`.

    Of our variables that look like secrets, the process gets only those that are `passed`.
    However this ends, the process and its whole session have ended. On Linux, they also end if we are killed.
    """
    check(stop)
    deadline = time.monotonic() + timeout
    with (
        ends_with_us() as tie,
        subprocess.Popen(
            command,
            cwd=cwd,
            env=environment(passed) | tie.environment | {"PWD": cwd, **(variables or {})},
            stdin=stdin or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if errors else subprocess.STDOUT,
            start_new_session=True,
        ) as process,
        selectors.PollSelector() as pipes,
    ):
        try:
            tie.include_session(process.pid)
            for pipe, sink in ((process.stdout, output), (process.stderr, errors)):
                if pipe is not None:
                    pipes.register(pipe, selectors.EVENT_READ, sink)
            # Not until the pipes close: something left in the background may hold them open.
            while process.poll() is None and time.monotonic() < deadline:
                check(stop)
                if pipes.get_map():
                    _pump(pipes, POLL_SECONDS)
                else:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(POLL_SECONDS)
            code = process.returncode
        finally:
            _end_session(process)
        # A process that left the session could go on writing for ever.
        deadline = time.monotonic() + _GRACE_SECONDS
        while _pump(pipes, 0) and time.monotonic() < deadline:
            pass
        return code


def _pump(pipes: selectors.BaseSelector, wait: float) -> bool:
    ready = pipes.select(wait)
    for key, _ in ready:
        if chunk := os.read(key.fd, _CHUNK_BYTES):
            key.data(chunk)
        else:
            pipes.unregister(key.fileobj)
    return bool(ready)


def _end_session(leader: "subprocess.Popen[bytes]") -> None:
    """SIGTERM comes first so that programs such as git can remove their lock files."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        signalled: set[int] = set()
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            if not (groups := _live_groups(leader)):
                return
            for group in groups - signalled:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)
            signalled |= groups
            time.sleep(POLL_SECONDS / 4)


def _live_groups(leader: "subprocess.Popen[bytes]") -> set[int]:
    groups = {leader.pid} if leader.poll() is None else set()
    if sys.platform != "linux":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader.pid, 0)
            groups.add(leader.pid)
        return groups
    # Linux can show more: `timeout` moves to a group of its own, and in a container zombies linger.
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.getsid(int(pid)) == leader.pid:
                state, _, group, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                if state != b"Z" and int(group) > 0:
                    groups.add(int(group))
        except (OSError, ValueError):  # it ended meanwhile
            continue
    return groups
