"""A field of an MCP server's form: how it is described, and how a typed line becomes its value."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from retinue.display.text import line
from retinue.protocol.schemas import misfit

Schema = Mapping[str, Any]
_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


def question(name: str, field: Schema, required: bool) -> str:
    kind, choices = field.get("type"), _choices(field)
    hints = [" | ".join(choices)] if choices else []
    if kind == "boolean":
        hints.append("y or n")
    elif kind == "array":
        hints.append("separate with commas")
    elif kind in ("number", "integer") or "format" in field:
        hints.append(str(field.get("format", kind)))
    if "default" in field:
        hints.append(f"default {json.dumps(field['default'], ensure_ascii=False)}")
    elif not required:
        hints.append("optional")
    title = line(str(field.get("title") or name), 80)
    return f"{title} ({line('; '.join(hints), 1000)}):" if hints else f"{title}:"


def value(typed: str, field: Schema) -> Any:
    """Reads a typed line as the field's value, or raises a `ValueError` with what is wrong."""
    kind, parsed = field.get("type"), _chosen(typed, field)
    if kind == "boolean":
        parsed = _BOOLEANS.get(typed.lower(), typed)
    elif kind == "array":
        parsed = [_chosen(part.strip(), field) for part in typed.split(",") if part.strip()]
    elif kind in ("number", "integer"):
        try:
            parsed = msgspec.json.decode(typed, type=int if kind == "integer" else int | float)
        except msgspec.DecodeError:
            raise ValueError(f"that is not {'an integer' if kind == 'integer' else 'a number'}") from None
    if problem := misfit(parsed, dict(field)):
        raise ValueError(problem)
    return parsed


def _choices(field: Schema) -> dict[str, Any]:
    """Gives each value that the field allows, by the title that it is shown under."""
    source = field.get("items") or field
    if titled := source.get("oneOf") or source.get("anyOf"):
        return {str(each.get("title", each["const"])): each["const"] for each in titled if "const" in each}
    values = source.get("enum") or ()
    return dict(zip(map(str, source.get("enumNames") or values), values, strict=False))


def _chosen(typed: str, field: Schema) -> Any:
    choices = _choices(field)
    in_any_case = {title.lower(): each for title, each in choices.items()}
    return choices.get(typed, in_any_case.get(typed.lower(), typed))
