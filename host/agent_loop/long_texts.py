"""Texts too long for a conversation: an excerpt goes in, and the whole is kept to be read."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from retinue.agent_loop import wording
from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.names import READ_OVERFLOW
from retinue.stores.base import TranscriptError
from retinue.stores.disk import make_private_folder
from retinue.system.scratch import scratch_folder
from retinue.system.threads import thread_future
from retinue.transcript.transcript import Transcript

RESULT_LIMIT = 16_384
SKILL_LIMIT = 2**18  # instructions are of little use in part
_EXCERPT = 12_000
_PREFIX = "result-"

READER = ToolSpec(
    READ_OVERFLOW,
    wording.READ_OVERFLOW,
    {
        "type": "object",
        "properties": {"path": {"type": "string"}, "offset": {"type": "integer", "minimum": 0}},
        "required": ["path"],
    },
    safe_to_repeat=True,
)


class _Page(msgspec.Struct):
    path: str
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


class LongTexts:
    """They are blobs in the conversation's store. With a `folder`, or with no store, they are files."""

    __slots__ = ("__weakref__", "_folder", "_transcript")

    def __init__(self, transcript: Transcript, folder: Path | None) -> None:
        self._transcript, self._folder = transcript, folder

    def fit(self, text: str, limit: int = RESULT_LIMIT) -> str:
        return text if len(text) <= limit else self.excerpt(text, _EXCERPT, is_new=True)

    def excerpt(self, text: str, size: int, agent_id: str | None = None, *, is_new: bool = False) -> str:
        """If it cannot be kept, the text stays whole: too long is better than lost."""
        # An excerpt of an excerpt keeps the pointer to the whole. A new text only quotes such a notice.
        if not is_new and (earlier := wording.EXCERPT_NOTICE.search(text)):
            start, end, length, place = (
                text[: earlier.start()],
                text[earlier.end() :],
                int(earlier[1]),
                earlier[2],
            )
        else:
            data = text.encode(errors="replace")
            if writer := self._transcript.writer:  # before the cut, which could leave half a key
                data = writer.secrets.remove(data)
            if (place := self.keep(data)) is None:
                return text
            start = end = data.decode()
            length = len(start)
        tail = size // 12  # a result's last lines often hold its id or its verdict
        start, end = start[: size - tail], end[max(0, len(end) - tail) :]
        return start + wording.excerpt_notice(length, len(start), len(end), place, agent_id) + end

    def keep(self, data: bytes) -> str | None:
        """Where it is now, if anywhere."""
        name, writer = f"{_PREFIX}{hashlib.sha256(data).hexdigest()[:16]}.txt", self._transcript.writer
        if writer and self._folder is None:
            writer.put_blob(name, data)
            return str(writer.store.locate(writer.conversation, blob=name) or name)
        try:
            self._folder = self._folder or scratch_folder(self)[0]
            make_private_folder(str(self._folder))
            with open(
                self._folder / name, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as file:
                file.write(data)
        except OSError:
            return None
        return str(self._folder / name)

    async def read(self, call: ToolCall, most: int = _EXCERPT) -> ToolResult:
        try:
            page = msgspec.json.decode(call.arguments, type=_Page)
            fetch, writer = partial(self._fetch, Path(page.path).name), self._transcript.writer
            text = await (writer.read(fetch) if writer else thread_future(fetch, "store"))
        except (OSError, ValueError, msgspec.DecodeError, TranscriptError) as error:
            return ToolResult(call.id, wording.not_an_overflow_file(str(error)), True)
        end = min(page.offset + min(most, _EXCERPT), len(text))
        return ToolResult(
            call.id, text[page.offset : end] + wording.overflow_page(page.offset, end, len(text))
        )

    def _fetch(self, name: str) -> str:
        data, writer = None, self._transcript.writer
        if name.startswith(_PREFIX):
            data = (self._folder / name).read_bytes() if self._folder else writer and writer.blob(name)
        if not data:
            raise ValueError("it is not one of this conversation's results")
        return data.decode()
