"""Reading a line from the terminal without a thread, so that the wait can be cancelled."""

import asyncio
import codecs
import contextlib
import os
import re
import termios
import tty
from collections.abc import Callable

_STDIN = 0
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:[\[O][0-9;]*.)?")
_END_OF_INPUT = "\x04"


def in_background(descriptor: int) -> bool:
    """Whether this job is in the background, where touching its terminal would stop it."""
    try:
        return os.tcgetpgrp(descriptor) not in (os.getpgrp(), 0)
    except OSError:
        return False


def has_person() -> bool:
    return os.isatty(_STDIN) and os.isatty(2) and not in_background(_STDIN)


async def read_line(show: Callable[[str], None]) -> str | None:
    """Reads a line, or gives None at the end of input. `show` is told what has been typed so far."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[str | None] = loop.create_future()
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    typed = ""

    def on_keys() -> None:
        nonlocal typed
        try:
            data = os.read(_STDIN, 4096)
        except OSError:
            data = b""
        for key in _ESCAPE_SEQUENCE.sub("", decoder.decode(data)) if data else _END_OF_INPUT:
            if done.done():
                return
            if key in ("\r", "\n", _END_OF_INPUT):
                done.set_result(None if key == _END_OF_INPUT else typed)
            elif key in ("\x7f", "\b"):
                typed = typed[:-1]
            elif key == "\x15":
                typed = ""
            elif key.isprintable():
                typed += key
        show(typed)

    modes = termios.tcgetattr(_STDIN)
    tty.setcbreak(_STDIN, termios.TCSANOW)  # any other way waits for output that may be paused
    termios.tcflush(_STDIN, termios.TCIFLUSH)  # what was typed earlier cannot be an answer to this question
    try:
        show(typed)
        loop.add_reader(_STDIN, on_keys)
        return await done
    finally:
        loop.remove_reader(_STDIN)
        with contextlib.suppress(termios.error):  # the terminal may have hung up
            termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
