"""Child processes that leave nothing running. All of this blocks, so it belongs on a thread."""

import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from threading import Event
from typing import IO, Any, NamedTuple

from retinue.processes import watchdog
from retinue.processes.blocking import check
from retinue.processes.environment import environment
from retinue.processes.gate import start_behind_gate
from retinue.processes.terms import Terms
from retinue.processes.ties import Tie, ends_with_us

Sink = Callable[[bytes], object]

_POLL_SECONDS = 0.02
_CHUNK_BYTES = 2**16


class Job(NamedTuple):
    """A program to run. With no `variables` it gets ours, less the secrets. `terms` are for bubblewrap."""

    words: Sequence[str]
    folder: str
    timeout: float
    variables: Mapping[str, str] | None = None
    terms: Terms | None = None


class Finished(NamedTuple):
    """How a process ended, and what it printed. `code` is `None` if the time ran out."""

    code: int | None
    output: bytes
    errors: str


def capture(job: Job, stop: Event, given: bytes = b"", most: int = sys.maxsize) -> Finished:
    """Runs a job with `given` as its input, and keeps the first `most` bytes of each of its two outputs."""
    output, errors = bytearray(), bytearray()

    def keep(kept: bytearray, chunk: bytes) -> None:
        kept += chunk[: most - len(kept)]

    with tempfile.TemporaryFile() if given else open(os.devnull, "r+b") as stdin:
        stdin.write(given)
        stdin.seek(0)
        code = run_process(job, stop, partial(keep, output), partial(keep, errors), stdin)
    return Finished(code, bytes(output), errors.decode(errors="replace"))


def run_process(
    job: Job, stop: Event, output: Sink, errors: Sink | None = None, stdin: IO[bytes] | None = None
) -> int | None:
    """Gives the exit code, or `None` at the timeout. Without `errors`, stderr goes to `output`.

    However this ends, the process and its whole session have ended. On Linux, they also end if we are killed.
    """
    check(stop)
    if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:  # every program would seem to have succeeded
        raise ChildProcessError("this process ignores SIGCHLD, so it gets no exit codes: set it to SIG_DFL")
    deadline = time.monotonic() + job.timeout
    with (
        ends_with_us() as tie,
        _start(job, tie, stdin, subprocess.PIPE if errors else subprocess.STDOUT) as process,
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
                    _pump(pipes, _POLL_SECONDS)
                else:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
            code = process.returncode
        finally:
            watchdog.end(partial(_live_groups, process))
        # A process that left the session could go on writing for ever.
        deadline = time.monotonic() + watchdog.GRACE_SECONDS
        while _pump(pipes, 0) and time.monotonic() < deadline:
            pass
        return code


def _start(job: Job, tie: Tie, stdin: IO[bytes] | None, stderr: int) -> subprocess.Popen[bytes]:
    start: Callable[..., subprocess.Popen[Any]] = partial(
        subprocess.Popen,
        cwd=job.folder,
        env={**(job.variables or environment()), **tie.environment, "PWD": job.folder},
        stdin=stdin or subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
        start_new_session=True,
    )
    return start_behind_gate(job.terms, job.words, start) if job.terms else start(job.words)


def _pump(pipes: selectors.BaseSelector, wait: float) -> bool:
    ready = pipes.select(wait)
    for key, _ in ready:
        if chunk := os.read(key.fd, _CHUNK_BYTES):
            key.data(chunk)
        else:
            pipes.unregister(key.fileobj)
    return bool(ready)


def _live_groups(leader: subprocess.Popen[bytes]) -> set[int]:
    groups = {-leader.pid} if leader.poll() is None else set()
    if sys.platform == "linux":  # it can also show a group such as the one that `timeout` makes for itself
        with suppress(OSError):  # with no descriptor to spare, its own group must still be ended
            return groups | watchdog.groups_in({leader.pid})
    with suppress(OSError):
        os.killpg(leader.pid, 0)
        groups.add(-leader.pid)
    return groups
