"""Anthropic's messages, on its own API or any that is compatible."""

import hashlib
import re
from collections.abc import Sequence
from typing import Unpack

from retinue.backends import wording
from retinue.backends.aliases import ANTHROPIC_ALIASES
from retinue.backends.anthropic.stream import THINKING, EventReader
from retinue.backends.remote import COMMON_EFFORT, Exchange, Keywords, RemoteBackend
from retinue.backends.request.encoding import Json, encode
from retinue.backends.request.history import kept_data, tidy
from retinue.backends.settings import ANTHROPIC, BEDROCK, VERTEX, ConfigurationError
from retinue.protocol import Attachment, Message, Request
from retinue.protocol.attachments import PDF
from retinue.protocol.text import json_object

_DEFAULT_OUTPUT_TOKENS = 32_000
_TAKES_NO_EFFORT = re.compile(r"claude-3|haiku-4|sonnet-4(?![-.][6-9]\b)|opus-4(?![-.][5-9]\b)")


class Anthropic(RemoteBackend):
    """`options` are further fields of the request, such as `thinking`; `None` leaves a field out."""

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
        return Exchange("/v1/messages", fields, EventReader(writer.fingerprint, fields["max_tokens"]))


class Bedrock(Anthropic):
    """`model` is a model's id, or an inference profile's id or ARN."""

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
        """Of all that the model has read so far."""
        return self._hash.hexdigest()[:16]

    @property
    def began_unthinking(self) -> bool:
        """Whether a round of tool use is under way that began without thinking, as after a fallback.

        A fixed thinking budget cannot be switched on in the middle of one.
        """
        return self._round_opening is not None and self._round_opening not in THINKING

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
            return [*map(_block, message.attachments), *_text(wording.past_result(message.content))]
        if message.role != "assistant":
            return [*map(_block, message.attachments), *_text(message.content)]
        if message.tool_calls and not self._has_tools:
            calls = [wording.past_call(call.name, call.arguments) for call in message.tool_calls]
            return _text(message.content) + _text("\n".join(calls))
        kept = kept_data(message, self._provider)
        # Claude refuses its own thinking once anything before it has changed, as by an elision.
        usable = kept and (not self._binds_thinking or kept["after"] == self.fingerprint)
        return _assistant_blocks(message, kept["layout"] if usable else [])


def _assistant_blocks(message: Message, layout: list[Json]) -> list[Json]:
    """Text and calls go back between the thinking blocks just as they came."""
    text = message.content
    uses = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": json_object(call.arguments)}
        for call in reversed(message.tool_calls)
    ]
    if sum(entry.get("length", 0) for entry in layout) != len(text):  # The text has been edited since.
        layout = [entry for entry in layout if entry["type"] in THINKING]
    blocks: list[Json] = []
    for entry in layout:
        if entry["type"] == "text":
            blocks += _text(text[: entry["length"]])
            text = text[entry["length"] :]
        elif entry["type"] in THINKING:
            blocks.append(entry)
        elif uses:
            blocks.append(uses.pop())
    blocks += [*_text(text), *reversed(uses)]
    while blocks[-1]["type"] in THINKING:
        blocks.pop()
    return blocks


def _text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _result(message: Message) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": message.content}
    if message.attachments:
        block["content"] = [*_text(message.content), *map(_block, message.attachments)]
    # The API takes only text in a result that is marked as an error.
    return {**block, "is_error": True} if message.is_error and not message.attachments else block


def _block(attachment: Attachment) -> Json:
    source = {"type": "base64", "media_type": attachment.media_type, "data": attachment.data}
    return {"type": "document" if attachment.media_type == PDF else "image", "source": source}
