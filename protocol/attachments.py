"""Images and PDFs, which travel beside a message's text."""

import hashlib
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from msgspec.structs import force_setattr

from retinue.protocol.text import one_line
from retinue.protocol.value import Value

LARGEST_ATTACHMENT = 20 * 2**20
PDF = "application/pdf"

# The types that OpenAI and Anthropic both take, each with the bytes that its files begin with.
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    PDF: re.compile(rb"%PDF-"),
}
_TAKEN = "attach a PNG, JPEG, GIF or WebP image, or a PDF"
_PAGE = re.compile(rb"/Type\s*/Page\b")
# For a PDF whose list of pages is compressed. Too high a guess would keep it from the model unread.
_BYTES_PER_PAGE, _MOST_PAGES_GUESSED = 50_000, 20
_CHARACTERS_PER_PICTURE = 4800  # providers scale a picture down to about 1,600 tokens


def media_type_of(data: bytes) -> str | None:
    """Gives the type of attachment that begins with these bytes, if any. Twelve are enough."""
    return next((kind for kind, signature in _SIGNATURES.items() if signature.match(data)), None)


class Attachment(Value, frozen=True, dict=True):
    """An image or a PDF of up to 20 MiB. Anything else raises a `ValueError` that names it.

    The bytes decide `media_type`, since a provider refuses a JPEG that is called a PNG. With no `name`,
    it gets one from its content.
    """

    data: bytes
    media_type: str = ""
    name: str = ""

    def __post_init__(self) -> None:
        name = one_line(self.name or "", 400)
        called = name or "the attachment"
        if not isinstance(self.data, bytes):
            raise TypeError(f"the data of {called} must be bytes, not {type(self.data).__name__}")
        if len(self.data) > LARGEST_ATTACHMENT:
            raise ValueError(f"{called} is larger than the limit of {LARGEST_ATTACHMENT >> 20} MiB")
        if self.media_type and self.media_type.lower().replace("jpg", "jpeg") not in _SIGNATURES:
            raise ValueError(f"{called} has the type {self.media_type}, which is not taken: {_TAKEN}")
        if (kind := media_type_of(self.data)) is None:
            raise ValueError(f"the content of {called} is of no type that is taken: {_TAKEN}")
        force_setattr(self, "media_type", kind)
        force_setattr(self, "name", name or f"{self.digest[:8]}.{kind.partition('/')[2]}")

    @classmethod
    def from_path(cls, path: str | Path) -> "Attachment":
        """Reads a file, and names the attachment after it."""
        with open(path, "rb") as file:
            return cls(file.read(LARGEST_ATTACHMENT + 1), name=Path(path).name)

    @cached_property
    def digest(self) -> str:
        """Gives the SHA-256 of `data`, in hexadecimal."""
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def weight(self) -> int:
        """Guesses how many characters of text would fill as much of a model's window."""
        if self.media_type != PDF:
            return _CHARACTERS_PER_PICTURE
        guess = min(1 + len(self.data) // _BYTES_PER_PAGE, _MOST_PAGES_GUESSED)
        return (len(_PAGE.findall(self.data)) or guess) * _CHARACTERS_PER_PICTURE

    def __repr__(self) -> str:
        return f"<Attachment {self.name}, {self.media_type}, {len(self.data):,} bytes>"


def as_attachments(given: Iterable[Attachment]) -> tuple[Attachment, ...]:
    """Checks the `attachments` argument of a public method."""
    attachments = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(each, Attachment) for each in attachments):
        raise TypeError("attachments must be a list of Attachment, such as [Attachment.from_path(path)]")
    return attachments
