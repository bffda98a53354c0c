"""A reply from the chunks of Ollama's `/api/chat`, which come one to a line."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from retinue.backends.base import well_formed
from retinue.backends.reply.calls import Draft, as_json
from retinue.backends.reply.failures import reported
from retinue.backends.reply.reader import PART_SIZE, Reader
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
    """Its cap is the model's window, which the prompt and the reply share."""

    def __init__(self, window: int) -> None:
        super().__init__(_DECODER, window)
        self._thinking: list[str] = []
        self._calls: list[ToolCall] = []
        super().feed(b"data: ")

    def feed(self, data: bytes) -> str:
        """Each line is made a server-sent event, so that it has the same limits and the same leniency."""
        return super().feed(data.replace(b"\n", b"\n\ndata: "))

    def _reply(self, provider: str, streamed: str, *, capped: bool) -> Reply:
        thinking = well_formed("".join(self._thinking))
        kept = ProviderData(provider, json.dumps({"thinking": thinking})) if thinking else None
        return Reply(streamed, tuple(self._calls), None, capped, kept)

    def _read(self, events: Iterable[_Chunk]) -> None:
        for chunk in events:
            if chunk.error:
                raise reported(chunk.error)
            said, is_cut = chunk.message, chunk.done and chunk.done_reason == "length"
            calls = [
                Draft(call.id, call.function.name, [as_json(call.function.arguments)]).call()
                for call in said.tool_calls or ()
            ]
            self.size += len(said.thinking) + sum(PART_SIZE + len(call.arguments) for call in calls)
            self._said.append(said.content)
            self._thinking.append(said.thinking)
            # A call that comes only with the cap may have been closed by the parser.
            self._calls += calls[:-1] if is_cut else calls
            if chunk.done:
                self.spent = Spent(input_tokens=chunk.prompt_eval_count, output_tokens=chunk.eval_count)
                is_full = is_cut and (self.spent.total_tokens or 0) >= self._cap
                self.stop_reason, self.ended = (
                    "context_length_exceeded" if is_full else chunk.done_reason,
                    True,
                )
                break
