"""A frame at the foot of a terminal, drawn again and again below the text that stays."""

import contextlib
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
# Erases from the second line down. Erasing from the screen's corner would fill some terminals' scrollback.
_ERASE = "\r\x1b[2K\n\x1b[J\x1b[A"


class Screen:
    """The cursor rests on the blank line above the frame.

    So erasing needs no count of the frame's lines, which a terminal changes when it is made narrower.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._frame = ""

    def draw(self, rows: Sequence[Text]) -> None:
        """No row may be wider than the terminal."""
        rows = rows[-max(self._console.height - 1, 1) :]
        frame = "".join(f"\n{styled(self._console, row)}" for row in rows) + f"\r\x1b[{len(rows)}A"
        self._write(("" if self._frame else _HIDE_CURSOR) + _ERASE + frame)
        self._frame = frame

    def say(self, words: Text) -> None:
        self._write(f"{_ERASE if self._frame else ''}{styled(self._console, words)}\n{self._frame}")

    def clear(self) -> None:
        if self._frame:
            self._write(_ERASE + _SHOW_CURSOR)
        self._frame = ""

    def _write(self, data: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may have hung up
            self._console.file.write(data)
            self._console.file.flush()


def styled(console: Console, words: Text) -> str:
    with console.capture() as capture:
        console.print(words, end="", soft_wrap=True)
    return capture.get()
