"""A reply from the chunks of Ollama's `/api/chat`, which come one to a line."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from retinue.backends.model_text import well_formed
from retinue.backends.reply.calls import Draft
from retinue.backends.reply.reader import PART_SIZE, Reader
from retinue.backends.reply.sse import Reported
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
    error: Any = None


_DECODER = msgspec.json.Decoder(_Chunk)


class NativeReader(Reader[_Chunk]):
    def __init__(self, window: int) -> None:
        super().__init__(_DECODER)
        self._window, self._spent = window, Spent()
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._calls: list[ToolCall] = []
        super().feed(b"data: ")

    def feed(self, data: bytes) -> str:
        """Each line is made a server-sent event, so that it has the same limits and the same leniency."""
        return super().feed(data.replace(b"\n", b"\n\ndata: "))

    def spent(self) -> Spent:
        return self._spent

    def reply(self, provider: str, *, capped: bool) -> Reply:
        thinking = well_formed("".join(self._thinking))
        kept = ProviderData(provider, json.dumps({"thinking": thinking})) if thinking else None
        return Reply(well_formed("".join(self._text)), tuple(self._calls), None, capped, kept)

    def _read(self, events: Iterable[_Chunk]) -> str:
        known = len(self._text)
        for chunk in events:
            if chunk.error:
                raise Reported(chunk.error)
            said = chunk.message
            calls = [_call(call) for call in said.tool_calls or ()]
            self.size += len(said.content) + len(said.thinking)
            self.size += sum(PART_SIZE + len(call.arguments) for call in calls)
            self._text.append(said.content)
            self._thinking.append(said.thinking)
            # A call that comes only with the cap may have been closed by the parser.
            self._calls += calls[:-1] if chunk.done and chunk.done_reason == "length" else calls
            if chunk.done:
                self._read_end(chunk)
                break
        return "".join(self._text[known:])

    def _read_end(self, chunk: _Chunk) -> None:
        self._spent = Spent(input_tokens=chunk.prompt_eval_count, output_tokens=chunk.eval_count)
        self.stop_reason, self.ended = chunk.done_reason, True
        if chunk.done_reason == "length" and (self._spent.total_tokens or 0) >= self._window:
            self.stop_reason = "context_length_exceeded"


def _call(call: _Call) -> ToolCall:
    arguments = json.dumps(call.function.arguments or {}, ensure_ascii=False)
    return Draft(call.id, call.function.name, [arguments]).call()
