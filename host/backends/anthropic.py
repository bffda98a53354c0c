"""Anthropic's messages, on its own API or any that is compatible."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from retinue.backends.aliases import ANTHROPIC_ALIASES
from retinue.backends.anthropic_stream import THINKING, EventReader
from retinue.backends.history import kept_data, tidy
from retinue.backends.model_text import json_object
from retinue.backends.remote import Reader, RemoteBackend
from retinue.backends.settings import ANTHROPIC
from retinue.protocol import Message, Request, ToolSpec

_Json = dict[str, Any]

_VALID_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_DEFAULT_OUTPUT_TOKENS = 32_000


class Anthropic(RemoteBackend):
    """`options` are further fields of the request, such as `thinking`; `None` leaves a field out."""

    _service = ANTHROPIC
    _path = "/v1/messages"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_output_tokens: int = _DEFAULT_OUTPUT_TOKENS,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        cache: bool = True,
    ) -> None:
        super().__init__(
            model,
            base_url=base_url,
            api_key=api_key,
            max_output_tokens=max_output_tokens,
            options=options,
            headers=headers,
        )
        self._cache = cache

    @property
    def first_party(self) -> bool:
        """Whether this is Anthropic's own API, where every Claude model can be had."""
        return self._endpoint.settings.first_party

    def _choose(self, model: str) -> None:
        super()._choose(ANTHROPIC_ALIASES.get(model.strip().lower(), model))

    def _reader(self, body: _Json, on_text: Callable[[str], None]) -> Reader:
        return EventReader(
            on_text, lambda: _Prefix(body.get("tools", [])).digest(body.get("system", []), body["messages"])
        )

    def _body(self, request: Request) -> _Json:
        system: list[_Json] = []
        turns: list[_Json] = []
        tools = [_tool(tool) for tool in request.tools]
        prefix = _Prefix(tools)
        for message in tidy(request.messages, _VALID_ID):
            if message.role == "system":
                system = _text(message.content)
            elif message.role == "assistant":
                kept = kept_data(message, self._provider)
                # Claude refuses its own thinking once anything before it has changed, as by an elision.
                usable = kept and (
                    "claude" not in self.model or kept["after"] == prefix.digest(system, turns)
                )
                blocks = _assistant_blocks(message, kept["layout"] if usable else [])
                turns.append({"role": "assistant", "content": blocks})
            else:
                if not turns or turns[-1]["role"] != "user":
                    turns.append({"role": "user", "content": []})
                turns[-1]["content"] += (
                    [_result(message)] if message.role == "tool" else _text(message.content)
                )
        if self._cache:
            # The first mark serves every agent of one type. The one before last is where the previous
            # request wrote, which the provider's short look back would miss after a wide batch of calls.
            recent = [turn["content"] for turn in turns[-3:] if turn["role"] == "user"]
            for blocks in filter(None, (system or tools, *recent)):
                blocks[-1]["cache_control"] = {"type": "ephemeral"}
        body: _Json = {
            "model": self.model,
            "system": system or None,
            "messages": turns,
            "tools": tools or None,
            "max_tokens": self._max_output_tokens,
            "stream": True,
            **self._options,
        }
        if not tools:
            body["tool_choice"] = None
        thinking = body.get("thinking")
        if isinstance(thinking, dict) and thinking.get("type") == "enabled" and _began_unthinking(turns):
            body["thinking"] = None
        return body


class _Prefix:
    """A fingerprint of all that a model had read before a turn. Each turn is hashed once."""

    def __init__(self, tools: list[_Json]) -> None:
        self._tools = tools
        self._hash = hashlib.sha256()
        self._hashed = 0

    def digest(self, system: list[_Json], turns: list[_Json]) -> str:
        opening = [] if self._hashed else [self._tools, system]
        for blocks in (*opening, *(turn["content"] for turn in turns[self._hashed :])):
            unmarked = [{**block, "cache_control": None} for block in blocks]
            self._hash.update(json.dumps(unmarked, sort_keys=True).encode())
        self._hashed = len(turns)
        return self._hash.hexdigest()[:16]


def _assistant_blocks(message: Message, layout: list[_Json]) -> list[_Json]:
    """Text and calls go back between the thinking blocks just as they came."""
    text = message.content
    uses = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": json_object(call.arguments)}
        for call in reversed(message.tool_calls)
    ]
    if sum(entry.get("length", 0) for entry in layout) != len(text):  # The text has been edited since.
        layout = [entry for entry in layout if entry["type"] in THINKING]
    blocks: list[_Json] = []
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


def _began_unthinking(turns: list[_Json]) -> bool:
    """Whether a round of tool use is under way that began without thinking, as after a fallback.

    A fixed thinking budget cannot be switched on in the middle of one.
    """
    opening = None
    for turn in reversed(turns):
        first = turn["content"][0]["type"]
        if turn["role"] == "assistant":
            opening = first
        elif first != "tool_result":
            break
    return opening is not None and opening not in THINKING


def _text(text: str) -> list[_Json]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _result(message: Message) -> _Json:
    block: _Json = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": message.content}
    return {**block, "is_error": True} if message.is_error else block


def _tool(tool: ToolSpec) -> _Json:
    schema = {"type": "object", **tool.parameters}
    return {"name": tool.name, "description": tool.description, "input_schema": schema}
