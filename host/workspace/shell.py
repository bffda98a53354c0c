"""The work of the `bash` tool."""

from threading import Event

from retinue.tools import ToolError
from retinue.workspace import limits, wording
from retinue.workspace.processes import run_process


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


def run_command(root: str, command: str, timeout: float, stop: Event) -> str:
    output = _Ends()
    code = run_process(["bash", "-c", "--", command], cwd=root, timeout=timeout, stop=stop, output=output.add)
    text = output.text().rstrip("\n")
    if code == 0:
        return text or wording.NO_OUTPUT
    note = wording.command_timed_out(timeout) if code is None else wording.command_failed(code)
    raise ToolError(f"{text}\n{note}" if text else note)
