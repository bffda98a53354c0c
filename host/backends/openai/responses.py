"""The Responses API: items and replies. Nothing is stored there, so a request carries the reasoning so far.

Deltas are only shown. The finished items are the reply.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from retinue.backends.base import well_formed
from retinue.backends.openai.chat import InputDetails
from retinue.backends.reply.calls import Draft, as_json
from retinue.backends.reply.failures import reported
from retinue.backends.reply.reader import PART_SIZE, Reader, meaning, reported_cost
from retinue.backends.request.encoding import Json, data_url
from retinue.backends.request.history import kept_data
from retinue.protocol import Attachment, Message, ProviderData, Reply, Spent, ToolCall
from retinue.protocol.attachments import PDF

_CHAT_ONLY = (
    "audio frequency_penalty logit_bias logprobs modalities n prediction presence_penalty response_format "
    "seed stop web_search_options"
)
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def can_take(options: Json) -> bool:
    choice = options.get("tool_choice")
    in_chat_form = isinstance(choice, dict) and "function" in choice
    return not in_chat_form and all(options.get(name) is None for name in _CHAT_ONLY.split())


def translated(options: Json) -> Json:
    """Gives options that were written for chat completions the names that they have here."""
    options = dict(options)
    for name in ("max_tokens", "max_completion_tokens"):
        if cap := options.pop(name, None):
            options.setdefault("max_output_tokens", cap)
    for name, group, key in ("reasoning_effort", "reasoning", "effort"), ("verbosity", "text", "verbosity"):
        if value := options.pop(name, None):
            options[group] = {key: value, **(options.get(group) or {})}
    if "include_usage" in (options.get("stream_options") or ()):
        del options["stream_options"]
    return options


class Items:
    """Turns a conversation into the items of a request to one model."""

    valid_id = re.compile(r"[A-Za-z0-9_-]{1,64}")

    def __init__(self, provider: str, model: str) -> None:
        self._provider, self._model = provider, model

    def items(self, messages: Sequence[Message]) -> list[Json]:
        items: list[Json] = []
        for message in messages:
            if message.role == "tool":
                output = {"call_id": message.tool_call_id, "output": _content(message)}
                items.append({"type": "function_call_output", **output})
            elif layout := self.layout(message):
                items += _as_it_came(message, layout)
            else:
                if message.content:
                    items.append({"role": message.role, "content": _content(message)})
                items += map(_call, message.tool_calls)
        return items

    def layout(self, message: Message) -> list[Json] | None:
        """Gives a reply's items as they came, if this model wrote them and they have not been edited."""
        kept = kept_data(message, self._provider)
        if not kept or kept["model"] != self._model:
            return None
        layout: list[Json] = kept["layout"]
        same_text = sum(entry.get("length", 0) for entry in layout) == len(message.content)
        same_calls = sum(entry["type"] == "function_call" for entry in layout) == len(message.tool_calls)
        return layout if same_text and same_calls else None


def _as_it_came(message: Message, layout: list[Json]) -> list[Json]:
    text, calls = message.content, iter(message.tool_calls)
    items = []
    for entry in layout:
        if entry["type"] == "function_call":
            entry |= _call(next(calls))
        elif entry["type"] == "message":
            length = entry.pop("length")
            part = {"type": "output_text", "text": entry.pop("remark", text[:length]), "annotations": []}
            entry |= {"role": "assistant", "status": "completed", "content": [part]}
            text = text[length:]
        items.append(entry)
    return items


def _content(message: Message) -> str | list[Json]:
    if not message.attachments:
        return message.content
    return [{"type": "input_text", "text": message.content}, *map(_attached, message.attachments)]


def _attached(attachment: Attachment) -> Json:
    if attachment.media_type == PDF:
        return {"type": "input_file", "filename": attachment.name, "file_data": data_url(attachment)}
    return {"type": "input_image", "image_url": data_url(attachment), "detail": "auto"}


def _call(call: ToolCall) -> Json:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


class _Item(msgspec.Struct):
    type: str = ""
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    content: list[dict[str, Any]] | None = None
    summary: list[Any] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None

    def said(self, kind: str) -> str:
        """Joins its parts of this kind, `text` or `refusal`."""
        return well_formed("".join(str(part.get(kind) or "") for part in self.content or ()))


class _Usage(msgspec.Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: InputDetails | None = None
    cost: Any = None


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
    id: Any = None
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


_DECODER = msgspec.json.Decoder(_Event, strict=False)


class ResponseReader(Reader[_Event]):
    def __init__(self, model: str, cap: int | None) -> None:
        super().__init__(_DECODER, cap)
        self._model = model
        self._items: list[_Item] = []

    def _reply(self, provider: str, streamed: str, *, capped: bool) -> Reply:
        items = self._items
        # Ollama says `completed` even when the cap ended the reply.
        capped = capped or (self.spent.output_tokens or 0) >= self._cap
        if items and items[-1].type == "function_call" and (capped or items[-1].status == "incomplete"):
            items, capped = items[:-1], True
        texts, calls = [], []
        # Commentary is the reply's text only beside calls. Alone, it leaves the reply empty.
        has_answer = any(item.type == "message" and item.phase != "commentary" for item in items)
        shows_remarks = not has_answer and any(item.type == "function_call" for item in items)
        # Reasoning is kept whole. Text and calls are in the message already, so only their places are.
        layout: list[dict[str, Any]] = []
        for item in items:
            entry: dict[str, Any] = {"type": item.type, "id": item.id}
            if item.type == "message" and (text := item.said("text")):
                if item.phase == "commentary" and not shows_remarks:
                    entry["remark"], text = text, ""
                texts.append(text)
                entry |= {"length": len(text), "phase": item.phase}
            elif item.type == "function_call":
                calls.append(Draft(item.call_id or "", item.name or "", [as_json(item.arguments)]).call())
            elif item.type == "reasoning" and (item.encrypted_content or item.content):
                entry |= {"summary": item.summary or [], "content": item.content or None}
                entry["encrypted_content"] = item.encrypted_content
            else:
                continue
            layout.append({key: value for key, value in entry.items() if value is not None})
        while layout and layout[-1]["type"] == "reasoning":
            layout.pop()
        kept = None
        if any(entry["type"] == "reasoning" or "phase" in entry for entry in layout):
            kept = ProviderData(provider, json.dumps({"model": self._model, "layout": layout}))
        return Reply("".join(texts) if texts else streamed, tuple(calls), None, capped, kept)

    def _read(self, events: Iterable[_Event]) -> None:
        for event in events:
            if isinstance(event.delta, str):
                if event.type != "response.output_text.delta":
                    self.size += len(event.delta)
                    self._refusal += event.delta if event.type == "response.refusal.delta" else ""
                elif event.delta:
                    self._said.append(event.delta)
            elif event.type == "response.output_item.done" and event.item:
                self._items.append(event.item)
                self.size += PART_SIZE + len(repr(event.item))
                if event.item.phase == "commentary":
                    self._said.append("\n\n")  # It is shown as progress, apart from the answer.
            elif event.type in _LAST_EVENTS:
                self._read_end(event.response or _Response(), event.type.removeprefix("response."))
                break
            elif event.error or event.type == "error":
                raise reported(event.error or {"code": event.code, "message": event.message})

    def _read_end(self, response: _Response, status: str) -> None:
        self.signature = str(response.id)
        if usage := response.usage:
            details = usage.input_tokens_details or InputDetails()
            self.spent = Spent(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=details.cached_tokens,
                cache_write_tokens=details.cache_write_tokens,
                cost=reported_cost(usage.cost),
            )
        if response.error:
            raise reported(response.error)
        # An item that the cap cut short may be only here. Some servers leave the list empty.
        if len(output := response.output or []) > len(self._items):
            done = {item.id: item for item in self._items if item.id}
            self._items = [done.get(item.id or "", item) for item in output]
        self._refusal = "".join(item.said("refusal") for item in self._items) or self._refusal
        reason = response.incomplete_details and response.incomplete_details.reason
        if reason and meaning(reason) in ("whole", "unknown"):
            reason = f"incomplete: {reason}"
        self.stop_reason, self.ended = reason or response.status or status, True
