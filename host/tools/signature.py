"""A function's signature, as a declaration for a model and a decoder of its arguments."""

import ast
import contextlib
import inspect
import math
import sys
import textwrap
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NamedTuple, get_type_hints
from weakref import WeakKeyDictionary

import msgspec

from retinue.protocol import ToolSpec

_ARGUMENTS = "RetinueToolArguments"
_PLAIN_DEFAULTS = frozenset({str, int, float, bool, type(None)})
_TIMES = (datetime, timedelta)


class Signature(NamedTuple):
    """A signature with no reference to its function, so a cache of it keeps no closure or instance alive."""

    spec: ToolSpec
    decoder: "msgspec.json.Decoder[Any]"
    positional: tuple[str, ...]
    is_async: bool

    def decode(self, arguments: str) -> tuple[list[Any], dict[str, Any]]:
        try:
            named = msgspec.structs.asdict(self.decoder.decode(arguments.strip() or "{}"))
        except msgspec.ValidationError:
            named = self._decode_loosely(arguments.strip() or "{}")
        return [named.pop(name) for name in self.positional], named

    def _decode_loosely(self, arguments: str) -> dict[str, Any]:
        """Takes `"5"` for 5, as small models write it."""
        named = msgspec.structs.asdict(msgspec.json.decode(arguments, type=self.decoder.type, strict=False))
        for name, written in msgspec.json.decode(arguments).items():
            try:
                _refuse_guesses(
                    written, msgspec.to_builtins(named[name], builtin_types=_TIMES, str_keys=True)
                )
            except msgspec.ValidationError as error:
                raise msgspec.ValidationError(f"{error} - in `$.{name}`") from None
        return named


def _refuse_guesses(written: Any, read: object) -> None:
    """A loose reading takes `2024` for a moment in 1970, `30` for seconds and `"NaN"` for a number."""
    if isinstance(read, dict):
        for key, each in written.items():
            _refuse_guesses(each, read.get(key))
    elif isinstance(read, list | tuple):
        for pair in zip(written, read, strict=False):
            _refuse_guesses(*pair)
    elif isinstance(read, _TIMES) or (isinstance(read, float) and not math.isfinite(read)):
        msgspec.convert(written, type(read))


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
    if inspect.isgeneratorfunction(tool) or inspect.isasyncgenfunction(tool):
        raise TypeError(f"The tool {name} yields, so a call would not run it. Have it return a list.")
    parameters = inspect.signature(tool).parameters.values()
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"The tool {name} takes {parameter}, which has no schema. Name each parameter.")
    try:
        hints = get_type_hints(tool, include_extras=True)
        fields = [(p.name, hints.get(p.name, Any), _default(p.default)) for p in parameters]
        struct = msgspec.defstruct(_ARGUMENTS, fields, kw_only=True, forbid_unknown_fields=True)
        decoder = msgspec.json.Decoder(struct)
        definitions = msgspec.json.schema(struct)["$defs"]
    except (NameError, TypeError) as error:
        raise TypeError(f"The types of the tool {name} cannot be made into a schema: {error}") from error
    schema = definitions.pop(_ARGUMENTS)
    del schema["title"]
    if definitions:
        schema["$defs"] = definitions
    return Signature(
        ToolSpec(name, _docstring(tool) or "", schema),
        decoder,
        tuple(p.name for p in parameters if p.kind is p.POSITIONAL_ONLY),
        inspect.iscoroutinefunction(tool),
    )


def _docstring(tool: Callable[..., Any]) -> str | None:
    if tool.__doc__ is None and sys.flags.optimize > 1:  # `python -OO` leaves it only in the source
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            source = textwrap.dedent(inspect.getsource(tool))
            module: Any = compile(source, "<tool>", "exec", ast.PyCF_ONLY_AST, optimize=0)
            return ast.get_docstring(module.body[0])
    return inspect.getdoc(tool)


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty:
        return msgspec.NODEFAULT
    if type(value).__hash__ is None:  # msgspec refuses a mutable default
        return msgspec.field(default_factory=lambda: value)
    return value
