"""Finding a method by the type of what it handles."""

import typing
from collections.abc import Callable


def handlers_by_type(owner: type, parameter: str) -> dict[type, Callable[..., None]]:
    """Each `on_...` method handles the types that its `parameter` is annotated with."""
    methods = [
        each
        for base in reversed(owner.__mro__)
        for name, each in vars(base).items()
        if name.startswith("on_")
    ]
    return {
        kind: method
        for method in methods
        for kind in typing.get_args(method.__annotations__[parameter]) or [method.__annotations__[parameter]]
    }
