"""A forked child has copies of its parent's locks and connections, and must neither use nor keep them."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_Guard = contextlib.AbstractContextManager[object]

_actions: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_guards: weakref.WeakKeyDictionary[Any, Callable[[Any], _Guard]] = weakref.WeakKeyDictionary()
_forking = threading.RLock()
_entered = contextlib.ExitStack()


def in_forked_child(owner: T, action: Callable[[T], None]) -> None:
    """Runs `action(owner)` in each child forked while `owner` exists."""
    _actions[owner] = action


def around_fork(owner: T, guard: Callable[[T], _Guard]) -> None:
    """Has each fork happen inside `with guard(owner)`, which both processes then leave."""
    with _forking:
        _guards[owner] = guard


def _before_fork() -> None:
    _entered.enter_context(_forking)
    for owner, guard in list(_guards.items()):
        _entered.enter_context(guard(owner))


def _after_fork() -> None:
    _entered.pop_all().close()


def _in_child() -> None:
    _after_fork()
    for owner, action in list(_actions.items()):
        action(owner)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
