"""A reply from the events of Anthropic's message stream."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from retinue.backends.base import well_formed
from retinue.backends.reply.calls import Draft, uncut
from retinue.backends.reply.failures import reported
from retinue.backends.reply.reader import PART_SIZE, Reader, reported_cost
from retinue.backends.reply.sse import unreadable
from retinue.protocol import ProviderData, Reply, Spent

THINKING = ("thinking", "redacted_thinking")


class _Usage(msgspec.Struct, omit_defaults=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cost: Any = None

    def as_spent(self) -> Spent:
        cached = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return Spent(
            input_tokens=None if self.input_tokens is None else self.input_tokens + cached,
            output_tokens=self.output_tokens,
            cache_read_tokens=self.cache_read_input_tokens,
            cache_write_tokens=self.cache_creation_input_tokens,
            cost=reported_cost(self.cost),
        )


class _Message(msgspec.Struct):
    usage: _Usage | None = None


class _Content(msgspec.Struct, gc=False):
    """The start of a block, or a delta."""

    type: str = ""
    id: str | None = None
    name: str | None = None
    input: Any = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    data: str | None = None
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    index: int | None = None
    message: _Message | None = None
    content_block: _Content | None = None
    delta: _Content | None = None
    usage: _Usage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_Event, strict=False)


class _Block(msgspec.Struct):
    start: _Content
    pieces: list[str] = msgspec.field(default_factory=list)
    signature: str = ""


class EventReader(Reader[_Event]):
    """`fingerprint` stands for all that the model has read, and is kept with its thinking."""

    def __init__(self, fingerprint: str, cap: int | None) -> None:
        super().__init__(_DECODER, cap)
        self._fingerprint, self._usage = fingerprint, _Usage()
        self._blocks: list[_Block] = []
        self._by_index: dict[int | None, _Block] = {}

    def _reply(self, provider: str, streamed: str, *, capped: bool) -> Reply:
        ends_in_call = bool(self._blocks) and self._blocks[-1].start.type == "tool_use"
        truncated = capped or (ends_in_call and (self.spent.output_tokens or 0) >= self._cap)
        texts: list[str] = []
        drafts: list[Draft] = []
        # Thinking is kept whole. Text and calls are in the message already, so only their places are.
        layout: list[dict[str, Any]] = []
        for block in self._blocks:
            start = block.start
            if start.type == "text":
                texts.append(well_formed("".join(block.pieces)))
                layout.append({"type": "text", "length": len(texts[-1])})
            elif start.type == "tool_use":
                pieces = block.pieces or ([json.dumps(start.input)] if start.input else [])
                drafts.append(Draft(start.id or "", start.name or "", pieces))
                layout.append({"type": "tool_use"})
            elif start.type == "redacted_thinking":
                layout.append({"type": start.type, "data": start.data})
            elif start.type == "thinking" and (block.signature or not truncated):
                thinking = "".join(block.pieces)
                layout.append({"type": start.type, "thinking": thinking, "signature": block.signature})
        kept = None
        if any(entry["type"] in THINKING for entry in layout):
            kept = ProviderData(provider, json.dumps({"after": self._fingerprint, "layout": layout}))
        calls = map(Draft.call, uncut(drafts) if truncated and ends_in_call else drafts)
        return Reply("".join(texts), tuple(calls), None, truncated, kept)

    def _read(self, events: Iterable[_Event]) -> None:
        for event in events:
            if event.type == "content_block_delta" and (content := event.delta):
                block = self._by_index.get(event.index)
                if block is None:
                    raise unreadable(f"block {event.index} never started")
            elif content := event.content_block:
                block = self._by_index[event.index] = self._by_index[None] = _Block(content)
                self._blocks.append(block)
                self.size += PART_SIZE + len(content.data or "") + len(str(content.input or ""))
            else:
                self._read_about_message(event)
                if self.ended:
                    break
                continue
            if piece := content.text or content.thinking or content.partial_json:
                block.pieces.append(piece)
                if block.start.type == "text":
                    self._said.append(piece)
                else:
                    self.size += len(piece)
            if content.signature:
                block.signature += content.signature
                self.size += len(content.signature)

    def _read_about_message(self, event: _Event) -> None:
        if usage := event.message.usage if event.message else event.usage:
            # Each figure is a running total, and an event may give only some of them.
            self._usage = msgspec.structs.replace(self._usage, **msgspec.to_builtins(usage))
            self.spent = self._usage.as_spent()
        if event.error:
            raise reported(event.error)
        if event.delta:
            self.stop_reason = event.delta.stop_reason or self.stop_reason
            if self.stop_reason == "refusal":
                self._refusal = str((event.delta.stop_details or {}).get("explanation") or "")
        elif event.type == "message_stop":
            self.stop_reason, self.ended = self.stop_reason or "no reason", True
