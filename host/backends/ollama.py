"""Ollama's native API. Only there can we set the context size, and forbid dropping messages.

Ollama's Python client can say neither `truncate` nor a nested schema, so OpenAI's carries these requests too.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

import msgspec

from retinue.backends.base import BackendError, Refused, well_formed
from retinue.backends.ollama_window import DEFAULT_WINDOW, chosen_window, describe, native_url
from retinue.backends.remote import COMMON_EFFORT, Exchange, Keywords, RemoteBackend
from retinue.backends.reply.calls import Draft, as_json
from retinue.backends.reply.failures import reported
from retinue.backends.reply.reader import PART_SIZE, Reader
from retinue.backends.request.encoding import Json
from retinue.backends.request.history import kept_data, results_unattached, tidy, unseen
from retinue.backends.settings import OLLAMA
from retinue.protocol import Message, ProviderData, Reply, Request, Spent, ToolCall
from retinue.protocol.attachments import PDF

_ANY_ID = re.compile(r"[!-~]{1,40}")
_REQUEST_FIELDS = ("think", "format", "keep_alive")  # Every other option is a parameter of the model.
_NUM_CTX = re.compile(r"(?m)^num_ctx\s+(\d+)")
_NO_OWN_ROUTES = (
    "does not serve Ollama's /api/show. On its OpenAI routes, Ollama silently drops messages that do not "
    "fit. Let /api/show and /api/chat through, or use openai:NAME and set OLLAMA_CONTEXT_LENGTH"
)


class _Model(NamedTuple):
    window: int
    sees: bool


class Ollama(RemoteBackend):
    """Speaks to Ollama. `options` are its own, such as `num_ctx`, `temperature` or `think`."""

    _service = OLLAMA

    def __init__(self, model: str, **keywords: Unpack[Keywords]) -> None:
        super().__init__(model, **keywords)
        self.local = True  # wherever it runs, Ollama by default serves one request at a time
        self._models: dict[str, _Model] = {}  # backends made by `with_model` share it
        self._chosen_window = chosen_window(self._options.pop("num_ctx", None))

    @property
    def free(self) -> bool:
        """A local server passes a request for a `cloud` model on to Ollama's own, which charge for it."""
        return self._settings.loopback and not self.model.endswith((":cloud", "-cloud"))

    @property
    def context_window(self) -> int:
        """Gives the window in tokens. The first request may change it, to the model's own limit."""
        known = self._models.get(self.model)
        return known.window if known else self._chosen_window or DEFAULT_WINDOW

    def _choose(self, model: str, price: Sequence[float] | None) -> None:
        super()._choose(model, price)
        if self.free and not self._price.given:
            super()._choose(model, (0, 0))

    def _effort_options(self, level: str) -> Json | None:
        """Gives the option for gpt-oss. Ollama's other models only think or do not."""
        return {"think": COMMON_EFFORT.get(level, level)} if "gpt-oss" in self.model else None

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        if self.model not in self._models:
            with self._finished_errors():
                self._models[self.model] = await self._describe()
        try:
            return await super().complete(request, on_text)
        except BackendError as error:
            if error.kind == "overflow":
                error.window = self.context_window
            if isinstance(error, Refused) and error.status == 500:
                error.down = False  # It is how Ollama says that it cannot load a model, or read its call.
            raise

    async def _describe(self) -> _Model:
        try:
            shown = await describe(self._endpoint, self._settings, self.model)
        except Refused as refusal:
            if refusal.status == 404 and re.search(r"model .* not found", str(refusal.body)):
                advice = f"has no model {self.model!r}: run `ollama pull {self.model}`"
                raise BackendError(advice) from None
            if refusal.status in (404, 405, 501):
                raise BackendError(_NO_OWN_ROUTES) from None
            raise
        if shown is None:
            raise BackendError(_NO_OWN_ROUTES)
        facts, own = shown.get("model_info") or {}, _NUM_CTX.search(shown.get("parameters") or "")
        window = self._chosen_window or (int(own[1]) if own else DEFAULT_WINDOW)
        trained = facts.get(f"{facts.get('general.architecture')}.context_length")
        return _Model(min(window, trained or window), "vision" in (shown.get("capabilities") or ["vision"]))

    def _exchange(self, request: Request) -> Exchange:
        model = self._models[self.model]
        options = {key: value for key, value in self._options.items() if value is not None}
        if cap := options.pop("max_tokens", self._max_output_tokens):
            options.setdefault("num_predict", cap)
        fields = {key: options.pop(key) for key in _REQUEST_FIELDS if key in options}
        visible = (
            unseen(message, lambda each: each.media_type == PDF or not model.sees)
            for message in request.messages
        )
        messages = tidy(results_unattached(visible), _ANY_ID)
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        fields |= {
            "messages": [self._message(message, names) for message in messages],
            "tools": [
                {"type": "function", "function": tool._asdict()}
                for tool in self._declarations.of(request.tools)
            ],
            "options": {**options, "num_ctx": model.window},
            "truncate": False,
            "shift": False,
        }
        return Exchange(native_url(self._settings, "chat"), fields, _LineReader(model.window))

    def _message(self, message: Message, names: Mapping[str, str]) -> Json:
        sent: Json = {"role": message.role, "content": message.content}
        if message.role == "tool":
            sent |= {"tool_call_id": message.tool_call_id, "tool_name": names.get(message.tool_call_id or "")}
        if message.attachments:
            sent["images"] = [each.data for each in message.attachments]
        if thinking := (kept_data(message, self._provider) or {}).get("thinking"):
            sent["thinking"] = thinking
        if message.tool_calls:
            sent["tool_calls"] = [
                {"id": call.id, "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
                for call in message.tool_calls
            ]
        return sent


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


class _LineReader(Reader[_Chunk]):
    """Reads chunks, one to a line. The cap is the model's window, which prompt and reply share."""

    def __init__(self, window: int) -> None:
        super().__init__(_DECODER, window)
        self._thinking: list[str] = []
        self._calls: list[ToolCall] = []
        super().feed(b"data: ")

    def feed(self, data: bytes) -> str:
        """Makes each line a server-sent event, so that it has the same limits and the same leniency."""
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
