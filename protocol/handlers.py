"""Finding a method by the type of what it handles."""

import typing
from collections.abc import Callable


def handlers_by_type(owner: type, parameter: str) -> dict[type, Callable[..., None]]:
    """Maps each type to the `on_...` method whose `parameter` is annotated with it."""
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
