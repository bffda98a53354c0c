"""The work of the `bash` tool."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from threading import Event

from loguru import logger

from retinue.protocol.chat import arguments_of
from retinue.runs.calls import CALL_ID
from retinue.tools import ToolError
from retinue.tools.rules import APPROVED, IN_FORCE
from retinue.tools.safeguards import is_excluded
from retinue.tools.sandbox import Sandbox, Shell, launcher
from retinue.workspace import limits, wording
from retinue.workspace.environment import environment, without_secrets
from retinue.workspace.paths import Bounds
from retinue.workspace.processes import run_process
from retinue.workspace.sandbox import bubblewrap, seatbelt
from retinue.workspace.sandbox.fence import Fence
from retinue.workspace.writing import written_since

# These refuse to work if their cache in the home folder is read-only.
_CACHES = ("GOCACHE", "UV_CACHE_DIR", "CCACHE_DIR")
# Until its index is refreshed, git would try to restore the hidden files too, and fail.
_RESTORES = re.compile(r"\bgit .*(reset|checkout|restore)")
_REFRESH = "git update-index -q --refresh &>/dev/null; "
_NO_NETWORK = re.compile(
    r"Network is unreachable|Could not resolve|failure in name resolution|Name or service not known"
    r"|Connection refused|Failed to connect|\b(EAI_AGAIN|ENETUNREACH|ENOTFOUND|ECONNREFUSED)\b"
)
_REFUSED = re.compile(
    r"Read-only file system|Device or resource busy|Permission denied|Operation not permitted"
    r"|\b(EROFS|EBUSY|EACCES)\b|\Abwrap: "
)


class _Ends:
    """The start and the end of a stream of any length."""

    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        room = limits.COMMAND_HEAD_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-limits.COMMAND_TAIL_BYTES :]

    def text(self) -> str:
        missing = self._size - len(self._head) - len(self._tail)
        gap = wording.output_left_out(missing).encode() if missing else b""
        return (self._head + gap + self._tail).decode(errors="replace")


def run_command(
    bounds: Bounds, shell: Shell, command: str, timeout: float, outside: bool, stop: Event
) -> str:
    sandbox = _sandbox_for(shell, command, outside)
    output, notes = _Ends(), list[str]()

    def run(before: Sequence[str], variables: dict[str, str], first: str = "") -> int | None:
        words = [*before, "bash", "-c", "--", first + command]
        return run_process(
            words, cwd=str(bounds.root), timeout=timeout, stop=stop, output=output.add, variables=variables
        )

    variables = environment(shell.passed) | {"PWD": str(bounds.root), **shell.variables}
    withheld = {name: os.environ[name] for name in os.environ.keys() - variables.keys()}
    if sandbox is None:
        code = run((), variables)
    else:
        began, fence = time.monotonic(), Fence(bounds, shell, sandbox, stop)
        with tempfile.TemporaryDirectory(prefix="retinue-", ignore_cleanup_errors=True) as scratch:
            system = seatbelt if sys.platform == "darwin" else bubblewrap
            arguments = system.arguments(fence, Path(scratch), variables)
            variables = {name: os.path.join(variables["TMPDIR"], name) for name in _CACHES} | variables
            try:
                is_restoring = _RESTORES.search(command) and any(map(fence.is_writable, fence.hidden))
                code = run([*launcher(), *arguments], variables, _REFRESH if is_restoring else "")
            finally:
                notes += _put_right(fence, bounds, began)
        if causes := [*notes, *_causes(fence, command, output.text(), code)]:
            notes = [wording.stopped_by_sandbox(causes, may_leave=shell.may_leave)]
    if code != 0:
        notes.insert(0, wording.command_timed_out(timeout) if code is None else wording.command_failed(code))
    text = "\n".join(filter(None, [without_secrets(output.text(), withheld).rstrip("\n"), *notes]))
    if code != 0:
        raise ToolError(text)
    return text or wording.NO_OUTPUT


def _sandbox_for(shell: Shell, command: str, outside: bool) -> Sandbox | None:
    """The approval is checked here too, since a `Workspace` may have no policy around it."""
    if shell.waived or is_excluded(shell, command):
        return None
    approved = (arguments_of(call) for call in APPROVED.get() if call.id == CALL_ID.get())
    approval = next((each for each in approved if each.get("command") == command), {})
    if not shell.is_sandboxed:
        if not approval and (shell.required or IN_FORCE.get()):
            raise ToolError(wording.NEEDS_SANDBOX)
        return None
    if outside and not (shell.may_leave and approval.get("outside_sandbox")):
        raise ToolError(wording.NOT_LET_OUT)
    return None if outside else shell.sandbox


def _put_right(fence: Fence, bounds: Bounds, began: float) -> list[str]:
    memories = map(str, bounds.root.glob(".*/agent-memory*"))  # the tool `remember` writes these
    moved, place = fence.put_right([*written_since(began), *memories])
    if not moved:
        return []
    logger.warning("A command may not make {}, so that was moved to {}.", ", ".join(moved), place)
    return [wording.set_aside([bounds.shown(path) for path in moved], place)]


def _causes(fence: Fence, command: str, output: str, code: int | None) -> Iterator[str]:
    """The kernel does not say what the sandbox refused, so this goes by what the command printed."""
    names = (path.removeprefix(f"{fence.root}/").removeprefix(f"{Path.home()}/") for path in fence.hidden)
    named = sorted(name for name in names if re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", command))
    if named or wording.STAND_IN in output:
        yield wording.hidden_from_commands(named)
    if code == 0:  # it may only have shown a file that has these words
        output = "\n".join(re.findall(r"(?m): [A-Z][a-z -]+$", output))
    if _REFUSED.search(output):
        yield wording.SANDBOX_FILES
    if not fence.network and _NO_NETWORK.search(output):
        yield wording.SANDBOX_NETWORK
