"""A tool's JSON Schema, reshaped for servers that understand only a part of the language."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_COMBINATIONS = ("anyOf", "oneOf", "allOf")
_NOT_AT_THE_TOP = (*_COMBINATIONS, "not", "enum", "const")
_DEFINITIONS = ("$defs", "definitions")
_HOLD_SCHEMAS = (*_COMBINATIONS, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", *_DEFINITIONS)
# Definitions that each use the next one twice would double the schema at every step.
_MAX_INLINED = 500


def inline_refs(schema: Schema) -> Schema:
    """Replaces each `$ref` by what it names. One that leads back to itself stays, with the definitions."""
    left = _MAX_INLINED
    unresolved = False

    def inline(node: Schema, within: tuple[str, ...]) -> Schema:
        nonlocal left, unresolved
        node = _with_children(node, lambda child: inline(child, within))
        if not isinstance(reference := node.get("$ref"), str):
            return node
        target = _resolve(reference, schema)
        if target is None or reference in within or left == 0:
            unresolved = True
            return node
        left -= 1
        return inline(target, (*within, reference)) | _without(node, "$ref")

    inlined = inline(_without(schema, *_DEFINITIONS), ())
    return inlined | {key: schema[key] for key in _DEFINITIONS if unresolved and key in schema}


def with_items(schema: Schema) -> Schema:
    """Gives every array `items`, since OpenAI refuses one that does not say what it holds."""
    schema = _with_children(schema, with_items)
    return {**schema, "items": {}} if schema.get("type") == "array" and "items" not in schema else schema


def is_plain_object(schema: Schema) -> bool:
    return not any(key in schema for key in _NOT_AT_THE_TOP)


def as_plain_object(schema: Schema) -> Schema:
    """Merges alternatives into one object that takes them all. The tool still checks its input."""
    properties = dict(schema.get("properties", {}))
    required = list(schema.get("required", ()))
    for combination in _COMBINATIONS:
        branches = [as_plain_object(each) for each in schema.get(combination, ()) if isinstance(each, dict)]
        for branch in branches:
            for name, value in branch["properties"].items():
                properties[name] = _either(properties.get(name, value), value)
        needed = all if combination != "allOf" else any
        required += [
            name for name in properties if branches and needed(name in b["required"] for b in branches)
        ]
    kept = _without(schema, *_NOT_AT_THE_TOP, "discriminator")
    return kept | {"type": "object", "properties": properties, "required": list(dict.fromkeys(required))}


def _either(known: Any, other: Any) -> Any:
    options = known["anyOf"] if isinstance(known, dict) and known.keys() == {"anyOf"} else [known]
    return known if other == known or other in options else {"anyOf": [*options, other]}


def _with_children(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Changes the schemas inside a node, and no default or enum value that only looks like one."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(each) for each in value]
        return change(value) if isinstance(value, dict) else value

    result = dict(node)
    for key, value in node.items():
        if key in _HOLD_SCHEMAS:
            result[key] = changed(value)
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: changed(each) for name, each in value.items()}
    return result


def _resolve(reference: str, root: Schema) -> Schema | None:
    if not reference.startswith("#/"):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None


def _without(node: Schema, *keys: str) -> Schema:
    return {key: value for key, value in node.items() if key not in keys}
