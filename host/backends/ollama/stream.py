"""A reply from the chunks of Ollama's `/api/chat`."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from retinue.backends.model_text import well_formed
from retinue.protocol import ProviderData, Reply, Spent, ToolCall


class _Function(msgspec.Struct):
    name: str = ""
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function
    id: str = ""


class _Said(msgspec.Struct):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Call] | None = None


class _Chunk(msgspec.Struct):
    message: _Said = msgspec.field(default_factory=_Said)
    done: bool = False
    done_reason: str = "stop"
    prompt_eval_count: int | None = None
    eval_count: int | None = None


class NativeReader:
    """`finish_reason` is `None` until the last chunk. `characters` counts all that the model has written."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self.finish_reason: str | None = None
        self.spent: Spent | None = None
        self.characters = 0
        self._on_text = on_text
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._calls: list[ToolCall] = []

    def read(self, event: Any) -> None:
        chunk = msgspec.convert(event, _Chunk)
        said = chunk.message
        calls = [_call(call) for call in said.tool_calls or ()]
        if chunk.done:
            self.finish_reason = chunk.done_reason
            if (chunk.prompt_eval_count, chunk.eval_count) != (None, None):
                self.spent = Spent(input_tokens=chunk.prompt_eval_count, output_tokens=chunk.eval_count)
            if chunk.done_reason == "length":
                del calls[-1:]  # A call that comes only now may have been closed by the parser.
        self.characters += len(said.content) + len(said.thinking) + sum(len(c.arguments) for c in calls)
        self._calls += calls
        self._thinking.append(said.thinking)
        self._text.append(text := well_formed(said.content))
        self._on_text(text)

    def reply(self, provider: str) -> Reply:
        thinking = well_formed("".join(self._thinking))
        return Reply(
            "".join(self._text),
            tuple(self._calls),
            self.spent,
            truncated=self.finish_reason == "length",
            provider_data=ProviderData(provider, json.dumps({"thinking": thinking})) if thinking else None,
        )


def _call(call: _Call) -> ToolCall:
    arguments = json.dumps(call.function.arguments or {}, ensure_ascii=False)
    return ToolCall(well_formed(call.id), well_formed(call.function.name), well_formed(arguments))
