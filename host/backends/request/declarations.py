"""Tools as a provider accepts them. One that it would refuse must not fail every request."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from retinue.backends.base import tell
from retinue.backends.request import schemas
from retinue.backends.request.encoding import encode
from retinue.protocol import ToolSpec
from retinue.protocol.text import one_line

_STRICT_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
# Without these an agent could not go on with work that it has begun.
_KEPT_FIRST = re.compile(r"task(_answer|_wait|_stop)?|agent|send_message|ask_(parent|user)|read_overflow")
_REMEMBERED_WARNINGS = 1024


class Declared(NamedTuple):
    name: str
    description: str
    parameters: msgspec.Raw


class Declarations:
    """OpenAI's and Anthropic's own servers are `strict` about names. Others may not follow a `$ref`."""

    def __init__(self, server: str, *, strict: bool) -> None:
        self._server, self._strict = server, strict
        self._warned: set[str] = set()

    def of(self, tools: Sequence[ToolSpec], limit: int | None = None) -> list[Declared]:
        declared = []
        for tool in tools:
            if self._strict and not _STRICT_NAME.fullmatch(tool.name):
                schema, change = None, "is left out: its name must be up to 128 letters, digits, _ and -"
            else:
                schema, change = _adapted(encode(tool.parameters), not self._strict)
            if change:
                self._warn(f"the tool {one_line(tool.name, 200)} {change}")
            if schema is not None:
                declared.append(Declared(tool.name, tool.description, schema))
        return declared if limit is None or len(declared) <= limit else self._fewer(declared, limit)

    def _fewer(self, tools: list[Declared], limit: int) -> list[Declared]:
        ranked = sorted(tools, key=lambda tool: (not _KEPT_FIRST.fullmatch(tool.name), "__" in tool.name))
        dropped = dict.fromkeys(tool.name for tool in ranked[limit:])
        names = one_line(", ".join(dropped), 4000)
        self._warn(f"chat completions take {limit} tools, so these {len(dropped)} are left out: {names}")
        return [tool for tool in tools if tool.name not in dropped]

    def _warn(self, what: str) -> None:
        if what in self._warned:
            return
        if len(self._warned) >= _REMEMBERED_WARNINGS:
            self._warned.clear()
        self._warned.add(what)
        tell("warning", f"For {self._server}, {what}.")


@functools.lru_cache(maxsize=1024)
def _adapted(encoded: bytes, inline: bool) -> tuple[msgspec.Raw | None, str]:
    """Gives the schema to send, if there is one, and words for what was lost."""
    change = ""
    try:
        schema = msgspec.json.decode(encoded)
        if inline or "$ref" in schema or not schemas.is_plain_object(schema):
            schema = schemas.inline_refs(schema)
        if not schemas.is_plain_object(schema):
            schema = schemas.as_plain_object(schema)
            change = "is declared with its alternatives merged, since a schema's top level must be one object"
        if "object" not in schema.get("type", "object"):
            return None, "is left out: its arguments must be an object"
        schema = schemas.with_items({"type": "object", "properties": {}} | schema | {"type": "object"})
    except (TypeError, ValueError, AttributeError, RecursionError):
        return None, "is left out: its schema is malformed or nested too deeply"
    return msgspec.Raw(encode(schema)), change
