"""Mending a tool call that can mean only one thing, by its tool's JSON Schema.

Whatever is still wrong afterwards is left as the model wrote it, for the tool to refuse.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

import msgspec

from retinue.protocol import ToolCall, ToolSpec
from retinue.protocol.names import DELEGATING, READING

Schema = dict[str, Any]

# With `Decimal`, a number keeps its digits when the arguments are written again.
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_UNREADABLE = (msgspec.DecodeError, ValueError, ArithmeticError, RecursionError)
_JSON_TYPES: dict[type, tuple[str, ...]] = {
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    Decimal: ("number",),
    dict: ("object",),
    list: ("array",),
    type(None): ("null",),
}
# Only those between words count. At an end or between digits one has a meaning, as in `-date` and `1.5`.
_SEPARATORS = re.compile(r"(?<=[^\W\d_])[\s_.:/-]++(?=\w)|(?<=\d)[\s_.:/-]++(?=[^\W\d])")
_PREFIX_END = re.compile(r":|__")  # `plugin:agent`, `mcp__server__tool`
_MODEL_NAMESPACE = re.compile(r"^(functions|default_api)[.:]")  # how GPT and Gemini see their tools
_MAX_ALTERNATIVES = 64


def match_name(given: str, known: Collection[str]) -> str | None:
    """Finds the one known name that `given` can mean, apart from case, separators and a plugin's prefix."""
    if given in known:
        return given
    if not (wanted := fold_name(_MODEL_NAMESPACE.sub("", given))):
        return None
    found = _spelled_like(wanted, known) or [
        name
        for name in known
        if any(fold_name(name[end.end() :]) == wanted for end in _PREFIX_END.finditer(name))
    ]
    return found[0] if len(found) == 1 else None


def repair_call(call: ToolCall, tools: Mapping[str, ToolSpec]) -> ToolCall:
    """Mends a call's name and arguments. It gives `call` itself if there is nothing to mend."""
    name = match_name(call.name, tools)
    if name is None:
        return call
    arguments = _repair_arguments(call.arguments, tools[name])
    return call if name == call.name and arguments is call.arguments else ToolCall(call.id, name, arguments)


def fold_name(name: str) -> str:
    """Spells a name in one way, so that all that a model may mean by it are equal."""
    return _SEPARATORS.sub("", name.strip()).casefold()


def _spelled_like(folded: str, known: Iterable[str]) -> list[str]:
    return [name for name in known if fold_name(name) == folded]


def _repair_arguments(text: str, tool: ToolSpec) -> str:
    try:
        given = arguments = _decode(text)
        while isinstance(arguments, str):
            arguments = _decode(arguments)
        if not isinstance(arguments, dict):
            return "{}" if arguments is None else text
        arguments = _without_remark(_repair(arguments, tool.parameters, tool.parameters), tool)
        return text if arguments is given else _encode(arguments).decode()
    except (*_UNREADABLE, TypeError, AttributeError):  # the last two: a server's schema may be malformed
        return text


def _without_remark(arguments: dict[str, Any], tool: ToolSpec) -> dict[str, Any]:
    """Drops the one-line `description` in which models trained on other hosts say what a call is for."""
    remark, schema = arguments.get("description"), tool.parameters
    if not isinstance(remark, str) or "\n" in remark or "properties" not in schema:
        return arguments
    if "description" in schema["properties"] or _takes_any_key(schema):
        return arguments
    left_out = (each for key, each in schema["properties"].items() if key not in arguments)
    options = (option for each in left_out for option in _alternatives(each, schema))
    could_take_it = any(_has_type(remark, option) and "enum" not in option for option in options)
    if could_take_it and tool.name not in (*READING, *DELEGATING):
        return arguments  # it may be meant for that argument, such as a ticket's `body`
    return {key: value for key, value in arguments.items() if key != "description"}


def _repair(value: Any, schema: Any, root: Schema) -> Any:
    """Mends a value. It gives `value` itself if there is nothing to mend."""
    if isinstance(value, str) and _takes_text(schema, value):
        return value
    options = _alternatives(schema, root)
    fitting = [option for option in options if _has_type(value, option)]
    if not fitting:
        other = _retyped(value)
        if not (fitting := [option for option in options if _has_type(other, option)]):
            return value
        value = other
    if isinstance(value, str):
        if all("enum" in option for option in fitting):
            choices = {each for option in fitting for each in option["enum"] if isinstance(each, str)}
            meant = _spelled_like(fold_name(value), choices)
            return meant[0] if len(meant) == 1 and value not in choices else value
    elif len(fitting) == 1:
        if isinstance(value, dict):
            return _repair_object(value, fitting[0], root)
        if isinstance(value, list) and "prefixItems" not in fitting[0]:
            items = [_repair(item, fitting[0].get("items"), root) for item in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value


def _repair_object(given: dict[str, Any], schema: Schema, root: Schema) -> dict[str, Any]:
    properties = schema.get("properties", {})
    mended: dict[str, Any] = {}
    changed = False
    for key, value in given.items():
        name = key
        if key not in properties and not _takes_any_key(schema):
            meant = match_name(key, properties)
            if meant and meant not in given and meant not in mended:
                name = meant
        wanted = properties.get(name)
        if value is None and name not in schema.get("required", ()) and not _takes_null(wanted, root):
            changed = True
            continue
        mended[name] = _repair(value, wanted, root)
        changed = changed or name != key or mended[name] is not value
    return mended if changed else given


def _retyped(value: Any) -> Any:
    """Gives what a value of the wrong type may stand for."""
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        return value
    try:
        return _decode(value.lower() if len(value) <= len("false") else value)
    except _UNREADABLE:
        return value


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Lists the plain schemas behind references and unions. An empty one means one not understood."""
    plain: list[Schema] = []
    pending = [schema]
    for _ in range(_MAX_ALTERNATIVES):
        each = pending.pop()
        if not isinstance(each, dict):
            plain.append({})
        elif "type" in each:
            plain.append(each)
        elif "$ref" in each:
            section, _, name = each["$ref"].removeprefix("#/").partition("/")
            pending.append(root.get(section, {}).get(name))
        elif union := each.get("anyOf") or each.get("oneOf"):
            pending += union
        elif len(each.get("allOf", ())) == 1:
            pending += each["allOf"]
        else:
            plain.append(each)
        if not pending:
            return plain
    return [{}]


def _has_type(value: Any, schema: Schema) -> bool:
    declared = schema.get("type")
    if declared is None:
        return "enum" not in schema or any(type(choice) is type(value) for choice in schema["enum"])
    own = _JSON_TYPES[type(value)]
    return declared in own if isinstance(declared, str) else any(each in own for each in declared)


def _takes_text(schema: Any, text: str) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "string" and text in schema.get("enum", (text,))


def _takes_null(schema: Any, root: Schema) -> bool:
    return any(_has_type(None, option) for option in _alternatives(schema, root))


def _takes_any_key(schema: Schema) -> bool:
    return schema.get("additionalProperties", False) is not False or "patternProperties" in schema
