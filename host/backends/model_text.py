"""Text as models write it, which may be neither valid Unicode nor valid JSON."""

from typing import Any

import msgspec

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def well_formed(text: str) -> str:
    """Joins surrogate pairs that arrived in two pieces, and replaces lone ones, which cannot be stored."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def json_object(text: str) -> dict[str, Any] | None:
    try:
        return _decode_object(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
