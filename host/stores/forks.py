"""A forked child has copies of its parent's locks and connections, and must neither use nor keep them."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_actions: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def in_forked_child(owner: T, action: Callable[[T], None]) -> None:
    """Runs `action(owner)` in each child forked while `owner` exists."""
    _actions[owner] = action


def _after_fork() -> None:
    for owner, action in list(_actions.items()):
        action(owner)


os.register_at_fork(after_in_child=_after_fork)
