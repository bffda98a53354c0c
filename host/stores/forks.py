"""A forked child has copies of its parent's locks and connections, and must neither use nor keep them."""

import os
import weakref
from typing import Protocol


class Inherited(Protocol):
    def forget_parent(self) -> None: ...


_inherited: weakref.WeakSet[Inherited] = weakref.WeakSet()


def forget_at_fork(thing: Inherited) -> None:
    _inherited.add(thing)


def _after_fork() -> None:
    for thing in list(_inherited):
        thing.forget_parent()


os.register_at_fork(after_in_child=_after_fork)
