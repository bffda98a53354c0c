"""A reply from the events of Anthropic's message stream."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from retinue.backends.calls import Draft, uncut
from retinue.backends.model_text import well_formed
from retinue.backends.remote import Reader
from retinue.protocol import ProviderData, Reply, Spent

THINKING = ("thinking", "redacted_thinking")


class _Usage(msgspec.Struct, omit_defaults=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cost: Any = None


class _Message(msgspec.Struct):
    usage: _Usage | None = None


class _Content(msgspec.Struct):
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


class _Event(msgspec.Struct):
    type: str = ""
    index: int | None = None
    message: _Message | None = None
    content_block: _Content | None = None
    delta: _Content | None = None
    usage: _Usage | None = None


@dataclass
class _Block:
    start: _Content
    pieces: list[str] = field(default_factory=list)
    signature: str = ""


class EventReader(Reader):
    def __init__(self, on_text: Callable[[str], None], fingerprint: Callable[[], str]) -> None:
        super().__init__(on_text)
        self._fingerprint = fingerprint
        self._blocks: list[_Block] = []
        self._by_index: dict[int | None, _Block] = {}
        self._usage = _Usage()

    def read(self, event: Any) -> None:
        parsed = msgspec.convert(event, _Event, strict=False)
        if usage := parsed.message.usage if parsed.message else parsed.usage:
            # Each figure is a running total, and an event may give only some of them.
            self._usage = msgspec.structs.replace(self._usage, **msgspec.to_builtins(usage))
        if parsed.type == "content_block_start" and parsed.content_block:
            block = self._by_index[parsed.index] = self._by_index[None] = _Block(parsed.content_block)
            self._blocks.append(block)
            self._extend(block, parsed.content_block)
        elif parsed.type == "content_block_delta" and parsed.delta:
            if parsed.index not in self._by_index:
                raise msgspec.ValidationError(f"a delta for block {parsed.index}, which never started")
            self._extend(self._by_index[parsed.index], parsed.delta)
        elif parsed.type == "message_delta" and parsed.delta:
            self.stop_reason = parsed.delta.stop_reason or self.stop_reason
        elif parsed.type == "message_stop":
            self.finished = self.stop_reason != "schema_enforcement_failed"  # That reply is void.

    def spent(self) -> Spent:
        usage = self._usage
        cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        return Spent(
            input_tokens=None if usage.input_tokens is None else usage.input_tokens + cached,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_input_tokens,
            cache_write_tokens=usage.cache_creation_input_tokens,
            cost=float(usage.cost) if isinstance(usage.cost, int | float) else None,
        )

    def reply(self, provider: str) -> Reply:
        truncated = self.stop_reason in ("max_tokens", "model_context_window_exceeded")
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
            kept = ProviderData(provider, json.dumps({"after": self._fingerprint(), "layout": layout}))
        return Reply(
            "".join(texts),
            tuple(draft.call() for draft in (uncut(drafts) if truncated else drafts)),
            truncated=truncated,
            provider_data=kept,
        )

    def _extend(self, block: _Block, content: _Content) -> None:
        block.signature += content.signature or ""
        if piece := content.text or content.thinking or content.partial_json:
            block.pieces.append(piece)
            if block.start.type == "text":
                self._say(piece)
