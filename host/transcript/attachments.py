"""An attachment's bytes are one blob. A record has the blob's key in their place."""

import hashlib
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import msgspec

from retinue.protocol import records as r
from retinue.stores.base import TranscriptError

BLOB_PREFIX = "result-"
MARK = b'"attachments":[{'
_WITH_MESSAGES = {r.Forked, r.Shrunk, r.Rewound, r.Checkpoint}
_ATTACHMENTS_OF: dict[type, Callable[[Any], object]] = {
    r.MessageAdded: attrgetter("message.attachments"),
    r.CallEnded: attrgetter("result.attachments"),
    r.CallSettled: attrgetter("attachments"),
    r.Posted: attrgetter("attachments"),
}


def blob_key(data: bytes, suffix: str) -> str:
    """Names a blob by its content, so an attachment that later shrinks to a pointer is not stored again."""
    return f"{BLOB_PREFIX}{hashlib.sha256(data).hexdigest()[:16]}.{suffix}"


def may_have_attachments(payload: object, conversation_has_any: bool) -> bool:
    if attachments_of := _ATTACHMENTS_OF.get(type(payload)):
        return bool(attachments_of(payload))
    return conversation_has_any and type(payload) in _WITH_MESSAGES


def without_bytes(payload: object, keep: Callable[[str, bytes], None]) -> Any:
    plain = msgspec.to_builtins(payload, builtin_types=(bytes,))
    for attachment in _attachments_in(plain):
        if isinstance(data := attachment.get("data"), bytes):
            del attachment["data"]
            attachment["blob"] = blob_key(data, attachment["media-type"].partition("/")[2])
            keep(attachment["blob"], data)
    return plain


def put_bytes_back(record: r.Record, blob: Callable[[str], bytes | None]) -> None:
    for attachment in _attachments_in(record.payload) if record.type in r.PAYLOADS else ():
        if isinstance(key := attachment.get("blob"), str):
            if (data := blob(key)) is None:
                raise TranscriptError(
                    f"the attachment {attachment.get('name')!r} of record {record.id} is missing"
                )
            attachment["data"] = data


def _attachments_in(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if key == "attachments" and isinstance(inner, list | tuple):
                yield from (each for each in inner if isinstance(each, dict))
            else:
                yield from _attachments_in(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _attachments_in(inner)
