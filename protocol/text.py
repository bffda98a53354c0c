"""Text made short enough for a record, a list or an error, and text read as JSON."""

from typing import Any

import msgspec

decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def json_object(text: str) -> dict[str, Any] | None:
    try:
        return decode_object(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def excerpt(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def one_line(text: str, limit: int) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text.strip()[: limit * 8])
    return excerpt(" ".join(printable.split()), limit)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
