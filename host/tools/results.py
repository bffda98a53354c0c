"""What a function returns, as the result that a model reads."""

import dataclasses
import re
from typing import Any

import msgspec

from retinue.protocol import Attachment
from retinue.protocol.attachments import media_type_of
from retinue.protocol.text import describe
from retinue.tools import wording

_ONLY_AN_ADDRESS = re.compile(r"<.* at 0x[0-9a-f]+>")  # as Python shows an iterator, or a plain object
_GIVING_DATA = ("to_csv", "tolist", "to_list", "to_dict")  # pandas's `to_dict` drops rows that share a label
_TIMES = ("M", "m")  # as NumPy calls those kinds


class ToolError(Exception):
    """A tool raises this to give the model an error result in exactly these words."""


def as_result(tool: str, value: object) -> tuple[str, list[Attachment]]:
    """Gives a value's text and attachments. One that is inside other data leaves its name in the JSON."""
    if isinstance(value, str):
        return value, []
    found: list[Attachment] = []

    def without_attachments(part: object) -> object:
        if isinstance(part, bytes | bytearray) and media_type_of(bytes(part[:12])):
            part = Attachment(bytes(part))
        if isinstance(part, Attachment):
            found.append(part)
            return part.name
        if isinstance(part, msgspec.Struct) or dataclasses.is_dataclass(part) or hasattr(part, "model_dump"):
            part = msgspec.to_builtins(part, builtin_types=(bytes, bytearray), enc_hook=_plain)
        if isinstance(part, dict):
            return {key: without_attachments(each) for key, each in part.items()}
        return list(map(without_attachments, part)) if isinstance(part, list | tuple) else part

    try:
        data = without_attachments(value)
        parts = value if isinstance(value, list | tuple) else [value]
        if found and all(isinstance(part, str | bytes | bytearray | Attachment) for part in parts):
            return "\n".join(part for part in parts if isinstance(part, str)), found
        return msgspec.json.encode(data, enc_hook=_plain).decode(), found
    except (TypeError, ValueError, RecursionError) as error:
        raise ToolError(wording.RESULT_NOT_JSON.format(tool, describe(error))) from None


def _plain(value: Any) -> object:
    return value.model_dump() if hasattr(value, "model_dump") else for_json(value)


def for_json(value: Any) -> object:
    """Gives the text of a stranger to JSON, such as a path. An array or a table gives its data."""
    if hasattr(value, "__array__"):  # its text would round the numbers, and leave most of them out
        if getattr(getattr(value, "dtype", None), "kind", None) in _TIMES:
            value = value.astype(str)  # or they would become bare counts of nanoseconds
        if method := next((each for each in _GIVING_DATA if hasattr(value, each)), None):
            return getattr(value, method)()
    if _ONLY_AN_ADDRESS.fullmatch(text := str(value)):
        raise TypeError(f"a {type(value).__name__} has no text of its own, so return a list or a dict")
    return text
