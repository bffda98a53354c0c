"""What visitors send, checked before anything is done with it."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import ag_ui.core as ui
import pydantic
from pydantic.alias_generators import to_camel
from starlette.exceptions import HTTPException

from retinue.protocol import Attachment
from retinue.protocol.limits import check_key, check_prompt
from retinue.protocol.names import ASK_USER
from retinue.runs.hooks import Deny
from retinue.stores.base import TranscriptError
from retinue.stores.names import escape
from retinue.tools.approvals import Answer, Approve, PermissionRequest, Words


class Body(pydantic.BaseModel, alias_generator=to_camel, strict=True):
    pass


class Approval(Body):
    approved: bool
    edited_args: dict[str, Any] | None = None
    reason: str | None = None


class Reply(Body):
    answer: str


class Said(NamedTuple):
    """This is a user's message."""

    key: str
    text: str
    attachments: list[Attachment]


@contextlib.contextmanager
def as_bad_request() -> Iterator[None]:
    """Turns a failed check into a 422. It must not surround any I/O."""
    try:
        yield
    except pydantic.ValidationError:
        raise
    except (ValueError, TranscriptError) as error:
        raise HTTPException(422, str(error)) from None


def checked_id(id: str, what: str = "a conversation's id") -> str:
    with as_bad_request():
        escape(id, what)
    return id


def form_of(prompt: PermissionRequest) -> type[Approval | Reply]:
    return Reply if prompt.tool == ASK_USER else Approval


def answer_to(prompt: PermissionRequest, payload: object) -> Answer:
    given = form_of(prompt).model_validate(payload)
    with as_bad_request():
        if isinstance(given, Reply):
            return Words(check_prompt(given.answer, "an answer"))
        if not given.approved:
            return Deny(check_prompt(given.reason or "", "a reason"))
    return "once" if given.edited_args is None else Approve(given.edited_args)


def said(message: ui.UserMessage) -> Said:
    parts = [ui.TextPart(text=message.content)] if isinstance(message.content, str) else message.content
    with as_bad_request():
        text = check_prompt("\n".join(part.text for part in parts if isinstance(part, ui.TextPart)))
        attachments = [_attachment(part) for part in parts if not isinstance(part, ui.TextPart)]
        if not (text.strip() or attachments):
            raise ValueError("the message is empty")
        return Said(check_key(message.id, "a message's id"), text, attachments)


def _attachment(part: ui.ImagePart | ui.AudioPart | ui.VideoPart | ui.DocumentPart) -> Attachment:
    """Reads an attachment that came as data. No address is fetched for a visitor."""
    if not isinstance(part.source, ui.DataSource):
        raise ValueError(f"an attachment must come as data, not as a {part.source.type}")
    try:
        data = base64.b64decode(part.source.value, validate=True)
    except ValueError as error:
        raise ValueError(f"an attachment is not in base64: {error}") from None
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return Attachment(data, part.source.mime_type, name if isinstance(name, str) else "")
