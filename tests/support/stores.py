"""Lines for a store, and writers in other processes."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from retinue.protocol import Spent
from retinue.stores import Batch, Item, Line, Standing


def line(number, log="", text=""):
    return Line(log, number, b'{"v":1,"id":%d,"ts":0,"type":"note","payload":"%b"}' % (number, text.encode()))


def claim(store, conversation="a"):
    return store.claim(conversation, lambda: None)


def put(store, held, *lines, **rest):
    """Gives the failure."""
    return store.append([Batch(held, lines, **rest)])[0]


def numbers(store, conversation="a", log=""):
    return [int(data.split(b'"id":')[1].split(b",")[0]) for data in store.read(conversation, log)]


def work_together(stores, conversations=8, items=15):
    """Every store posts the same items while it takes up what is due, and each item must be taken once."""

    def work(store):
        for held in store.claim_due(3, print):
            mail, last = store.mail(held.conversation), len(numbers(store, held.conversation))
            lines = [line(last + place, text=item.key) for place, item in enumerate(mail, 1)]
            rest = {"taken": [item.key for item in mail], "spent": Spent(input_tokens=len(mail))}
            assert mail and put(store, held, *lines, standing=Standing(), **rest) is None
            held.release()

    def post_and_work(store):
        posted = 0
        for item in range(items):
            for number in range(conversations):
                posted += store.post(f"c{number}", Item(str(item), b""), f"owner{number % 2}")
            work(store)
        while store.next_due() is not None:
            work(store)
        return posted

    with ThreadPoolExecutor(len(stores)) as threads:
        assert sum(threads.map(post_and_work, stores)) == conversations * items
    for number in range(conversations):
        assert list(stores[0].read(f"c{number}", "")) == [line(n + 1, text=str(n)).data for n in range(items)]
    assert stores[0].usage() == Spent(input_tokens=conversations * items)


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
    start += "from retinue.stores.session_files import SessionFiles\n"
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


def output(code, *arguments):
    with program(code, *arguments) as process:
        return process.stdout.read()
