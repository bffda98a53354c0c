"""Texts too long for a conversation: an excerpt goes in, and the whole is kept to be read."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from retinue.agent_loop import wording
from retinue.protocol import Attachment, Message, ToolCall, ToolResult, ToolSpec
from retinue.protocol.chat import Excerpt, arguments_of
from retinue.protocol.names import ASK_PARENT, ASK_USER, DELEGATING, READ_OVERFLOW
from retinue.stores.base import TranscriptError
from retinue.stores.disk import replace_whole
from retinue.system.scratch import scratch_folder
from retinue.system.threads import on_store_thread
from retinue.transcript.attachments import BLOB_PREFIX, blob_key
from retinue.transcript.transcript import Transcript

RESULT_LIMIT = 16_384
SKILL_LIMIT = 2**18  # instructions are of little use in part
_EXCERPT = 12_000
NOTICE_SIZE = 260  # about that of an excerpt's notice
_SIZE_PER_ENVELOPE = 4  # An answer that is cut shorter than this many times its envelope goes without it.
# What we put where a text is incomplete: an excerpt, a page of one, a command's output, a line of a file.
_MARKER = re.compile(
    rf"{BLOB_PREFIX}[0-9a-f]{{16}}\.txt and {READ_OVERFLOW} can read it\.\]|\[Characters \d+ to \d+ of \d+\."
    r"|\[\d+ bytes left out\. To see|\[part of a long line, from column \d"
    r"|goes on\. Call again with offset=\d"
)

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


class LongTexts(msgspec.Struct, weakref=True, eq=False):
    """Keeps long texts as blobs in the store. With a `folder`, or with no store, they are files."""

    transcript: Transcript
    folder: Path | None

    def fit(self, message: Message, limit: int = RESULT_LIMIT) -> Message:
        """Gives a new message as it is to enter the conversation."""
        return (
            message
            if len(message.content) - sum(message.envelope) <= limit
            else self.shorten(message, _EXCERPT)
        )

    def shorten(self, message: Message, size: int) -> Message:
        """Cuts its body to `size`, if that saves anything. An excerpt of an excerpt points to the whole."""
        body, origin = message.body, message.origin
        # A request often ends with what is wanted, and a result with its id or its verdict.
        tail = size // 2 if message.role == "user" and not origin else size // 12
        agent_id = origin.agent_id if origin and origin.kind == "subagent" else None
        text, excerpt = self._cut(body, message.excerpt, size, tail, agent_id)
        if text is body:
            return message
        before = message.content[: message.envelope[0]]
        after = message.content[len(before) + len(body) :]
        if origin and agent_id and size < _SIZE_PER_ENVELOPE * (len(before) + len(after)):
            before = wording.from_agent(agent_id) if message.role == "user" else ""
            after = "".join(f"\n{remark}" for remark in origin.remarks)
        return replace(
            message, content=before + text + after, envelope=(len(before), len(after)), excerpt=excerpt
        )

    def excerpt(self, text: str, size: int, *, tail: int | None = None) -> str:
        """Cuts a text that is not a whole message, if that saves anything."""
        return self._cut(text, None, size, size // 12 if tail is None else tail, None)[0]

    def _cut(
        self, text: str, earlier: Excerpt | None, size: int, tail: int, agent_id: str | None
    ) -> tuple[str, Excerpt | None]:
        """Gives an excerpt. If the whole cannot be kept, the text stays: too long is better than lost."""
        if len(text) <= size + NOTICE_SIZE or (earlier and earlier.head + earlier.tail <= size):
            return text, earlier
        if earlier:
            start, end = text[: earlier.head], text[len(text) - earlier.tail :]
            place, length = earlier.place, earlier.length
        else:
            start = end = self._without_secrets(text).decode()  # before the cut, which could leave half a key
            place, length = self.keep(start) or "", len(start)
        if not place:
            return text, None
        start, end = start[: size - tail], end[max(0, len(end) - tail) :]
        excerpt = Excerpt(place, length, len(start), len(end))
        return start + wording.excerpt_notice(excerpt, agent_id) + end, excerpt

    def without_attachments(self, message: Message) -> Message:
        """Puts a pointer in the place of each attachment that can be kept."""
        pointers, left = "", []
        for each in message.attachments:
            if place := self._keep(each.data, each.media_type.partition("/")[2]):
                pointers += wording.attachment_pointer(each.name, place)
            else:
                left.append(each)
        if not pointers:
            return message
        before, after = message.envelope
        envelope = (before, after + len(pointers))
        return replace(
            message, content=message.content + pointers, attachments=tuple(left), envelope=envelope
        )

    def _without_secrets(self, text: str) -> bytes:
        data, writer = text.encode(errors="replace"), self.transcript.writer
        return writer.secrets.remove(data) if writer else data

    def keep(self, text: str) -> str | None:
        """Stores a text without its secrets, and gives its place, or None if it cannot be stored."""
        return self._keep(self._without_secrets(text), "txt")

    def _keep(self, data: bytes, suffix: str) -> str | None:
        name, writer = blob_key(data, suffix), self.transcript.writer
        if writer and self.folder is None:
            writer.put_blob(name, data)
            return str(writer.store.locate(writer.conversation, blob=name) or name)
        try:
            self.folder = self.folder or scratch_folder(self)[0]
            replace_whole(str(self.folder / name), data, sync=False)
        except OSError:
            return None
        return str(self.folder / name)

    async def read(self, call: ToolCall, window_size: float) -> ToolResult:
        """Answers the tool, with a page that leaves most of the model's window free."""
        try:
            page = msgspec.json.decode(call.arguments, type=_Page)
            data = await self._data_at(page.path)
            if Path(page.path).suffix != ".txt":
                attachment = Attachment(data)
                return ToolResult(
                    call.id, wording.attachment_again(attachment.name), attachments=(attachment,)
                )
            text = data.decode()
        except (OSError, ValueError, msgspec.DecodeError, TranscriptError) as error:
            return ToolResult(call.id, wording.not_an_overflow_file(str(error)), True)
        end = min(page.offset + int(max(500, min(window_size / 5, _EXCERPT))), len(text))
        return ToolResult(
            call.id, text[page.offset : end] + wording.overflow_page(page.offset, end, len(text))
        )

    async def messages_at(self, place: str) -> list[Message]:
        """Gives the messages that were kept there as JSON, or none if their temporary folder has gone."""
        try:
            return msgspec.json.decode(await self._data_at(place), type=list[Message])
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            return []

    async def _data_at(self, place: str) -> bytes:
        fetch, writer = partial(self._fetch, Path(place).name), self.transcript.writer
        return await (writer.read(fetch) if writer else on_store_thread(fetch))

    def _fetch(self, name: str) -> bytes:
        data, writer = None, self.transcript.writer
        if name.startswith(BLOB_PREFIX):
            data = (self.folder / name).read_bytes() if self.folder else writer and writer.blob(name)
        if not data:
            raise ValueError("it is not one of this conversation's results")
        return data


def without_idle_reader(tools: tuple[ToolSpec, ...], messages: Iterable[Message]) -> tuple[ToolSpec, ...]:
    """Withholds `READER` from an agent that has no tools to work with, until it is needed."""
    is_idle = all(tool.name in (ASK_PARENT, ASK_USER, READ_OVERFLOW) for tool in tools)
    if is_idle and not any(READ_OVERFLOW in message.content for message in messages):
        return tuple(tool for tool in tools if tool is not READER)
    return tools


def copies_an_excerpt(call: ToolCall) -> bool:
    """Whether it would pass part of a text off as the whole. An edit may name a marker to remove it."""
    if call.name in DELEGATING or not _MARKER.search(call.arguments):
        return False
    return any(_MARKER.search(str(value)) for key, value in arguments_of(call).items() if key != "old_string")


def fair_share(sizes: Iterable[int], total: float) -> int:
    """Gives the size to which the longest of these must be cut for all to fit in `total`."""
    ascending = sorted(sizes)
    for done, size in enumerate(ascending):
        if size * (len(ascending) - done) > total:
            return int(total / (len(ascending) - done))
        total -= size
    return max(ascending, default=0)
