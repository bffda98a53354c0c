"""Lines for a store, and writers in other processes."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from retinue.stores import Batch, Line


def line(number, log="", text=""):
    return Line(log, number, b'{"v":1,"id":%d,"ts":0,"type":"note","payload":"%b"}' % (number, text.encode()))


def claim(store, conversation="a"):
    return store.claim(conversation, lambda: None)


def put(store, held, *lines, **rest):
    """Gives the failure."""
    return store.append([Batch(held, lines, **rest)])[0]


def numbers(store, conversation="a", log=""):
    return [int(data.split(b'"id":')[1].split(b",")[0]) for data in store.read(conversation, log)]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def program(code, *arguments):
    """Python with this file's names and those of `retinue.stores`. It is killed at the end."""
    start = "import os, sys; from retinue.stores import *; from support.stores import *\n"
    with subprocess.Popen(
        [sys.executable, "-u", "-c", start + textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
