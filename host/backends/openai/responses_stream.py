"""A reply from the events of the Responses API. Deltas are only shown; the finished items are the reply."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from retinue.backends.base import well_formed
from retinue.backends.openai.chat_stream import InputDetails
from retinue.backends.reply.calls import Draft, as_json
from retinue.backends.reply.failures import reported
from retinue.backends.reply.reader import PART_SIZE, Reader, meaning, reported_cost
from retinue.protocol import ProviderData, Reply, Spent

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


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
        """Its parts of this kind, `text` or `refusal`."""
        return well_formed("".join(str(part.get(kind) or "") for part in self.content or ()))


class _Usage(msgspec.Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: InputDetails | None = None
    cost: Any = None


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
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
