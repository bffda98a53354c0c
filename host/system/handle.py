"""Public classes are thin handles, so that the cores behind them can have ordinary, unfrozen interfaces."""

import weakref
from typing import Any, Generic, Protocol, TypeVar, overload

Core = TypeVar("Core")


class Handle(Generic[Core]):
    __slots__ = ("__weakref__", "_core")

    _core: Core


class _KnowsItsHandle(Protocol):
    handle: "weakref.ref[Any] | None"


_H = TypeVar("_H", bound=Handle[Any])


@overload
def core_of(handle: Handle[Core]) -> Core: ...
@overload
def core_of(handle: Handle[Core] | None) -> Core | None: ...
def core_of(handle: Handle[Core] | None) -> Core | None:
    return None if handle is None else handle._core  # noqa: SLF001 (the one way behind a handle)


def handle_on(core: _KnowsItsHandle, kind: type[_H]) -> _H:
    """Gives a core's handle, which is the same object for as long as anyone holds it."""
    handle: _H | None = core.handle() if core.handle else None
    if handle is None:
        handle = kind.__new__(kind)
        handle._core = core  # noqa: SLF001
        core.handle = weakref.ref(handle)
    return handle
