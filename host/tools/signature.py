"""A function's signature, as a declaration for a model and a decoder of its arguments."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints
from weakref import WeakKeyDictionary

import msgspec

from retinue.protocol import ToolSpec

_ARGUMENTS = "RetinueToolArguments"
_PLAIN_DEFAULTS = frozenset({str, int, float, bool, type(None)})


class Signature(NamedTuple):
    """A signature with no reference to its function, so a cache of it keeps no closure or instance alive."""

    spec: ToolSpec
    decoder: "msgspec.json.Decoder[Any]"
    positional: tuple[str, ...]
    is_async: bool

    def decode(self, arguments: str) -> tuple[list[Any], dict[str, Any]]:
        named = msgspec.structs.asdict(self.decoder.decode(arguments.strip() or "{}"))
        return [named.pop(name) for name in self.positional], named


# Each is a pair: for plain functions, and for methods.
_by_function: tuple[WeakKeyDictionary[Any, Signature], ...] = (WeakKeyDictionary(), WeakKeyDictionary())
_by_code: tuple[WeakKeyDictionary[Any, tuple[object, Signature]], ...] = (
    WeakKeyDictionary(),
    WeakKeyDictionary(),
)


def signature_of(tool: Callable[..., Any]) -> Signature:
    bound = inspect.ismethod(tool)
    function = tool.__func__ if inspect.ismethod(tool) else tool
    if not inspect.isfunction(function):
        return _read(tool)
    if (signature := _by_function[bound].get(function)) is not None:
        return signature

    # A `spawn` that defines its tools makes new functions for each child, from the same code.
    traits = _traits(function)
    known = _by_code[bound].get(function.__code__)
    if known is not None and known[0] == traits:
        return known[1]
    signature = _by_function[bound][function] = _read(tool)
    if traits is not None:
        _by_code[bound][function.__code__] = (traits, signature)
    return signature


def _traits(function: Any) -> object:
    """Gives all that can differ between functions with the same code, or None if that is unsafe to keep."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if function.__dict__ or any(type(default) not in _PLAIN_DEFAULTS for default in defaults):
        return None
    annotations = dict(function.__annotations__)
    return function.__name__, function.__doc__, id(function.__globals__), annotations, repr(defaults)


def _read(tool: Callable[..., Any]) -> Signature:
    name = getattr(tool, "__name__", "")
    if not callable(tool) or not name or name == "<lambda>":
        raise TypeError(f"A tool must be a named function or method, not {tool!r}. Write it with `def`.")
    parameters = inspect.signature(tool).parameters.values()
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"The tool {name} takes {parameter}, which has no schema. Name each parameter.")
    try:
        hints = get_type_hints(tool, include_extras=True)
        fields = [(p.name, hints.get(p.name, Any), _default(p.default)) for p in parameters]
        struct = msgspec.defstruct(_ARGUMENTS, fields, kw_only=True, forbid_unknown_fields=True)
        # Not strict, because small models write "5" for 5.
        decoder = msgspec.json.Decoder(struct, strict=False)
        definitions = msgspec.json.schema(struct)["$defs"]
    except (NameError, TypeError) as error:
        raise TypeError(f"The types of the tool {name} cannot be made into a schema: {error}") from error
    schema = definitions.pop(_ARGUMENTS)
    del schema["title"]
    if definitions:
        schema["$defs"] = definitions
    return Signature(
        ToolSpec(name, inspect.getdoc(tool) or "", schema),
        decoder,
        tuple(p.name for p in parameters if p.kind is p.POSITIONAL_ONLY),
        inspect.iscoroutinefunction(tool),
    )


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty:
        return msgspec.NODEFAULT
    if type(value).__hash__ is None:  # msgspec refuses a mutable default
        return msgspec.field(default_factory=lambda: value)
    return value
