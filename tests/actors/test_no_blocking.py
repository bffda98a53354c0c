"""The actors get their atomicity from mailboxes, so their source may not lock, wait or read a clock."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = {
    "time",
    "random",
    "asyncio",
    "concurrent",
    "multiprocessing",
    "socket",
    "subprocess",
    "select",
    "os",
}
NAMES = {
    *("Lock", "RLock", "Semaphore", "BoundedSemaphore", "Condition", "Barrier", "Timer"),
    *("wait", "wait_for", "acquire", "sleep", "ask", "proxy", "result"),
}


def blocks(node):
    match node:
        case ast.Import(names):
            return any(each.name.split(".")[0] in MODULES for each in names)
        case ast.ImportFrom(module):
            return module.split(".")[0] in {*MODULES, "threading", "queue"}
        case ast.Attribute(ast.Name("threading"), name):
            return name not in ("Thread", "current_thread", "local")
        case ast.Call(ast.Attribute(ast.Name("self"))):  # a method of the actor's own
            return False
        case ast.Call(ast.Attribute(owner, "join")):
            return not isinstance(owner, ast.Constant)
        case ast.Call(ast.Attribute(_, "get"), arguments):  # a dict's takes a key, and a future's none
            return not arguments
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)):
            return name in NAMES
    return False


def blocking_lines(source):
    return [ast.unparse(node) for node in ast.walk(ast.parse(source)) if blocks(node)]


def test_the_actors_have_no_lock_clock_or_blocking_call():
    files = [*(ROOT / "actors").glob("*.py"), *(ROOT / "protocol").glob("*.py")]
    assert len(files) > 10
    assert [line for file in files for line in blocking_lines(file.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "seat.taken.wait()",
        "self.taken.wait()",
        "taken = threading.Event()",
        "from threading import Lock",
        "seat.thread.join(timeout)",
        "ref.ask(message)",
        "future.get(timeout=1)",
        "import time",
        "from random import choice",
    ],
)
def test_the_check_finds(source):
    assert blocking_lines(source)
