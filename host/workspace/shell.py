"""The work of the `bash` tool."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Event
from typing import NamedTuple

from loguru import logger

from retinue.processes.environment import environment, without_secrets
from retinue.processes.launcher import launcher
from retinue.processes.running import Job, run_process
from retinue.protocol.chat import arguments_of
from retinue.runs.calls import CALL_ID
from retinue.system.shortage import patiently
from retinue.tools import ToolError
from retinue.tools.rules import APPROVED, IN_FORCE
from retinue.tools.safeguards import is_excluded
from retinue.tools.sandbox import Sandbox, Shell
from retinue.workspace import limits, wording
from retinue.workspace.paths import Bounds
from retinue.workspace.sandbox import bubblewrap, seatbelt
from retinue.workspace.sandbox.fence import Fence
from retinue.workspace.sandbox.git_view import git_view, refreshing

# These refuse to work if their cache in the home folder is read-only.
_CACHES = ("GOCACHE", "UV_CACHE_DIR", "CCACHE_DIR")
_NO_NETWORK = re.compile(
    r"Network is unreachable|Could not resolve|failure in name resolution|Name or service not known"
    r"|Connection refused|Failed to connect|\b(EAI_AGAIN|ENETUNREACH|ENOTFOUND|ECONNREFUSED)\b"
)
_REFUSED = re.compile(
    r"Read-only file system|Device or resource busy|Permission denied|Operation not permitted"
    r"|\b(EROFS|EBUSY|EACCES)\b|\Abwrap: "
)

_warn_once = cache(logger.warning)


class Command(NamedTuple):
    """One call of `bash`. With `whole`, code gets all the output, and no notes unless the command fails."""

    line: str
    timeout: float
    outside_sandbox: bool
    whole: bool


class _Ends:
    """Keeps the first `head` bytes and the last `tail` bytes of a stream of any length."""

    def __init__(self, head: int, tail: int) -> None:
        self._head, self._tail = bytearray(), bytearray()
        self._head_size, self._tail_size = head, tail
        self.left_out = 0

    def add(self, chunk: bytes) -> None:
        room = self._head_size - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        excess = max(0, len(self._tail) - self._tail_size)
        del self._tail[:excess]
        self.left_out += excess

    def text(self) -> str:
        gap = wording.OUTPUT_LEFT_OUT.format(self.left_out).encode() if self.left_out else b""
        return (self._head + gap + self._tail).decode(errors="replace")


def run_command(bounds: Bounds, shell: Shell, command: Command, stop: Event) -> str:
    sandbox = _sandbox_for(shell, command.line, command.outside_sandbox)
    sizes = (limits.COMMAND_HEAD_BYTES, limits.COMMAND_TAIL_BYTES)
    output, notes = _Ends(limits.WHOLE_BYTES, 0) if command.whole else _Ends(*sizes), list[str]()
    variables = environment(shell.passed) | dict(shell.variables)
    withheld = {name: os.environ[name] for name in os.environ.keys() - variables.keys()}
    job = Job(["bash", "-c", "--", command.line], str(bounds.root), command.timeout, variables)
    if sandbox is None:
        code = run_process(job, stop, output.add)
    else:
        fence = Fence(bounds, shell, sandbox, stop)
        scratch = tempfile.TemporaryDirectory(prefix="retinue-")
        try:
            code = run_process(_confined(job, fence, Path(scratch.name), stop), stop, output.add)
        finally:
            with suppress(OSError):
                patiently(scratch.cleanup)
        if code != 0 or not command.whole:
            causes = list(_causes(fence, command.line, output.text(), code))
            notes = [wording.stopped_by_sandbox(causes, may_leave=shell.may_leave)] if causes else []
    if code != 0:
        notes.insert(0, wording.command_failed(code, command.timeout))
    if command.whole and output.left_out:
        raise ToolError("\n".join([wording.TOO_MUCH_OUTPUT.format(limits.WHOLE_BYTES >> 20), *notes]))
    text = "\n".join(filter(None, [without_secrets(output.text(), withheld).rstrip("\n"), *notes]))
    if code != 0:
        raise ToolError(text)
    return text if text or command.whole else wording.NO_OUTPUT


def _sandbox_for(shell: Shell, command: str, outside: bool) -> Sandbox | None:
    """Chooses the sandbox. It checks the approval too, since a `Workspace` may have no policy."""
    if shell.waived or is_excluded(shell, command):
        return None
    approved = (arguments_of(call) for call in APPROVED.get() if call.id == CALL_ID.get())
    approval = next((each for each in approved if each.get("command") == command), {})
    if not shell.is_sandboxed:
        if not approval and (shell.required or IN_FORCE.get()):
            raise ToolError(wording.NEEDS_SANDBOX)
        if shell.sandbox:
            _warn_once(wording.UNCONFINED)
        return None
    if outside and not (shell.may_leave and approval.get("outside_sandbox")):
        raise ToolError(wording.NOT_LET_OUT)
    return None if outside else shell.sandbox


def _confined(job: Job, fence: Fence, scratch: Path, stop: Event) -> Job:
    *bash, command = job.words
    variables, is_mac = dict(job.variables or {}), sys.platform == "darwin"
    if is_mac:
        arguments = seatbelt.arguments(fence, scratch, variables)
    else:
        view = git_view(fence, scratch, variables, command, stop)
        arguments = bubblewrap.arguments(fence, scratch, variables, view)
    return job._replace(
        words=[*launcher(), *arguments, *bash, refreshing(command, fence)],
        variables={name: os.path.join(variables["TMPDIR"], name) for name in _CACHES} | variables,
        terms=None if is_mac else fence.terms(),
    )


def _causes(fence: Fence, command: str, output: str, code: int | None) -> Iterator[str]:
    """Guesses from the output what the sandbox refused, since the kernel does not say."""
    home = os.path.expanduser("~/")
    names = (path.removeprefix(f"{fence.root}/").removeprefix(home) for path in fence.hidden)
    named = sorted(
        name
        for name in names
        if name in command and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", command)
    )
    if named or wording.STAND_IN in output:
        yield wording.hidden_from_commands(named)
    if code == 0:  # it may only have shown a file that has these words
        output = "\n".join(re.findall(r"(?m): [A-Z][a-z -]+$", output))
    if _REFUSED.search(output):
        yield wording.SANDBOX_FILES
    if not fence.network and _NO_NETWORK.search(output):
        yield wording.SANDBOX_NETWORK
