"""Anthropic's messages, on its own API or any that is compatible."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import msgspec

from retinue.backends import wording
from retinue.backends.aliases import ANTHROPIC_ALIASES
from retinue.backends.base import well_formed
from retinue.backends.remote import COMMON_EFFORT, Exchange, Keywords, RemoteBackend
from retinue.backends.reply.calls import Draft, uncut
from retinue.backends.reply.failures import reported
from retinue.backends.reply.reader import PART_SIZE, Reader, reported_cost
from retinue.backends.reply.sse import unreadable
from retinue.backends.request.encoding import Json, encode
from retinue.backends.request.history import kept_data, tidy
from retinue.backends.settings import ANTHROPIC, BEDROCK, VERTEX, ConfigurationError
from retinue.protocol import Attachment, Message, ProviderData, Reply, Request, Spent
from retinue.protocol.attachments import PDF
from retinue.protocol.text import json_object

_DEFAULT_OUTPUT_TOKENS = 32_000
_TAKES_NO_EFFORT = re.compile(r"claude-3|haiku-4|sonnet-4(?![-.][6-9]\b)|opus-4(?![-.][5-9]\b)")
_THINKING = ("thinking", "redacted_thinking")


class Anthropic(RemoteBackend):
    """Speaks Anthropic's protocol. `options` are further fields of a request, and `None` leaves one out."""

    _service = ANTHROPIC

    def __init__(self, model: str, *, cache: bool = True, **keywords: Unpack[Keywords]) -> None:
        keywords.setdefault("max_output_tokens", _DEFAULT_OUTPUT_TOKENS)
        super().__init__(model, **keywords)
        self._cache = cache

    @property
    def first_party(self) -> bool:
        """Whether this is Anthropic's own API, where every Claude model can be had."""
        return self._settings.first_party

    def _choose(self, model: str, price: Sequence[float] | None) -> None:
        super()._choose(ANTHROPIC_ALIASES.get(model.strip().lower(), model), price)

    def _effort_options(self, level: str) -> Json | None:
        if "claude" not in self.model or _TAKES_NO_EFFORT.search(self.model):
            return None
        if re.search(r"4[-.]5\b" if level == "max" else r"4[-.][56]\b", self.model):
            level = COMMON_EFFORT.get(level, level)
        return {"output_config": {**(self._options.get("output_config") or {}), "effort": level}}

    def _exchange(self, request: Request) -> Exchange:
        tools: list[Json] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in self._declarations.of(request.tools)
        ]
        writer = _Turns(self._provider, self.model, encode(tools) if tools else b"")
        turns, system = writer.items(tidy(request.messages, writer.valid_id)), _text(writer.system)
        if self._cache:
            # The first mark serves every agent of one type. The one before last is where the previous
            # request wrote, which the provider's short look back would miss after a wide batch of calls.
            recent = [turn["content"] for turn in turns[-3:] if turn["role"] == "user"]
            for blocks in filter(None, (system or tools, *recent)):
                blocks[-1]["cache_control"] = {"type": "ephemeral"}
        fields: Json = {
            "system": system or None,
            "tools": tools,
            "max_tokens": self._max_output_tokens,
            **self._options,
            "messages": turns,
        }
        thinking = fields.get("thinking")
        if isinstance(thinking, dict) and thinking.get("type") == "enabled" and writer.began_unthinking:
            fields["thinking"] = None
        return Exchange("/v1/messages", fields, _EventReader(writer.fingerprint, fields["max_tokens"]))


class Bedrock(Anthropic):
    """Reaches Claude on AWS. `model` is a model's id, or an inference profile's id or ARN."""

    _service = BEDROCK

    def _choose(self, model: str, price: Sequence[float] | None) -> None:
        if full := ANTHROPIC_ALIASES.get(model.strip().lower()):  # An id also says where requests may go.
            raise ConfigurationError(f"name the model by its id, as in bedrock:global.anthropic.{full}")
        super()._choose(model, price)


class Vertex(Anthropic):
    _service = VERTEX


class _Turns:
    """Writes a conversation's turns, and keeps what later ones depend on."""

    valid_id = re.compile(r"[A-Za-z0-9_-]{1,64}")

    def __init__(self, provider: str, model: str, tools: bytes) -> None:
        self.system = ""
        self._provider, self._binds_thinking, self._has_tools = provider, "claude" in model, bool(tools)
        self._hash = hashlib.sha256(tools)
        self._round_opening: str | None = None

    @property
    def fingerprint(self) -> str:
        """Gives a digest of all that the model has read so far."""
        return self._hash.hexdigest()[:16]

    @property
    def began_unthinking(self) -> bool:
        """Whether a round of tool use is under way that began without thinking, as after a fallback.

        A fixed thinking budget cannot be switched on in the middle of one.
        """
        return self._round_opening is not None and self._round_opening not in _THINKING

    def items(self, messages: Sequence[Message]) -> list[Json]:
        turns: list[Json] = []
        for message in messages:
            if message.role == "system":
                self.system = message.content
                self._hash.update(encode(message.content))
                continue
            blocks = self._blocks(message)
            if self._binds_thinking:
                self._hash.update(encode(blocks))
            if message.role == "assistant":
                self._round_opening = self._round_opening or blocks[0]["type"]
                turns.append({"role": "assistant", "content": blocks})
            elif turns and turns[-1]["role"] == "user":
                turns[-1]["content"] += blocks
            else:
                turns.append({"role": "user", "content": blocks})
                if blocks[0]["type"] != "tool_result":
                    self._round_opening = None
        return turns

    def _blocks(self, message: Message) -> list[Json]:
        # A request that declares no tools may hold no calls or results, so those go as text.
        if message.role == "tool":
            if self._has_tools:
                return [_result(message)]
            return [*map(_attached, message.attachments), *_text(wording.past_result(message.content))]
        if message.role != "assistant":
            return [*map(_attached, message.attachments), *_text(message.content)]
        if message.tool_calls and not self._has_tools:
            calls = [wording.past_call(call.name, call.arguments) for call in message.tool_calls]
            return _text(message.content) + _text("\n".join(calls))
        kept = kept_data(message, self._provider)
        # Claude refuses its own thinking once anything before it has changed, as by an elision.
        usable = kept and (not self._binds_thinking or kept["after"] == self.fingerprint)
        return _assistant_blocks(message, kept["layout"] if usable else [])


def _assistant_blocks(message: Message, layout: list[Json]) -> list[Json]:
    """Puts text and calls back between the thinking blocks, just as they came."""
    text = message.content
    uses = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": json_object(call.arguments)}
        for call in reversed(message.tool_calls)
    ]
    if sum(entry.get("length", 0) for entry in layout) != len(text):  # The text has been edited since.
        layout = [entry for entry in layout if entry["type"] in _THINKING]
    blocks: list[Json] = []
    for entry in layout:
        if entry["type"] == "text":
            blocks += _text(text[: entry["length"]])
            text = text[entry["length"] :]
        elif entry["type"] in _THINKING:
            blocks.append(entry)
        elif uses:
            blocks.append(uses.pop())
    blocks += [*_text(text), *reversed(uses)]
    while blocks[-1]["type"] in _THINKING:
        blocks.pop()
    return blocks


def _text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _result(message: Message) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": message.content}
    if message.attachments:
        block["content"] = [*_text(message.content), *map(_attached, message.attachments)]
    # The API takes only text in a result that is marked as an error.
    return {**block, "is_error": True} if message.is_error and not message.attachments else block


def _attached(attachment: Attachment) -> Json:
    source = {"type": "base64", "media_type": attachment.media_type, "data": attachment.data}
    return {"type": "document" if attachment.media_type == PDF else "image", "source": source}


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
    id: Any = None
    usage: _Usage | None = None


class _Content(msgspec.Struct, gc=False):
    """This is the start of a block, or a delta."""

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


class _EventReader(Reader[_Event]):
    """Builds a reply. `fingerprint` stands for all that the model has read, and is kept with its thinking."""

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
        if any(entry["type"] in _THINKING for entry in layout):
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
        if event.message:
            self.signature = str(event.message.id)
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
