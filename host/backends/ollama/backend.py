"""Ollama's native API. Only there can we set the context size, and forbid dropping messages."""

import importlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from loguru import logger
from msgspec.structs import replace

from retinue.backends.base import BackendError
from retinue.backends.loading import load_aside
from retinue.backends.ollama.stream import NativeReader
from retinue.backends.openai.backend import OpenAI
from retinue.backends.reply.reader import LONGEST_REPLY
from retinue.backends.reply.sse import LONGEST_EVENT
from retinue.backends.request import effort
from retinue.backends.request.encoding import encode
from retinue.backends.request.history import kept_data, tidy
from retinue.backends.settings import OLLAMA, ConfigurationError, variable
from retinue.backends.transport import failures
from retinue.backends.transport.endpoint import CONNECT_SECONDS
from retinue.protocol import Message, Reply, Request
from retinue.protocol.text import describe

DEFAULT_WINDOW = 16_384
_ANY_ID = re.compile(r"[!-~]{1,40}")
_REQUEST_FIELDS = ("think", "format", "keep_alive")  # Every other option is a parameter of the model.
_NUM_CTX = re.compile(r"(?m)^num_ctx\s+(\d+)")


@dataclass
class _Server:
    """What has been learned of a server. Backends made by `with_model` share it."""

    native: bool | None = None
    windows: dict[str, int] = field(default_factory=dict)


class _NoNativeRoute(Exception):
    pass


class Ollama(OpenAI):
    """`options` are Ollama's own, such as `num_ctx`, `temperature` or `think`.

    An address that serves only the OpenAI routes is spoken to through those.
    """

    _service = OLLAMA

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_output_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        price: Sequence[float] | None = None,
    ) -> None:
        super().__init__(
            model,
            base_url=base_url,
            api_key=api_key,
            max_output_tokens=max_output_tokens,
            options=options,
            headers=headers,
            price=price,
        )
        self._headers = dict(headers or {})
        self._server = _Server()
        self._chosen_window = _chosen_window(self._options.pop("num_ctx", None))

    @property
    def local(self) -> bool:
        """Wherever it runs, Ollama by default serves one request at a time."""
        return True

    @property
    def native_calls(self) -> bool:
        return False

    @property
    def context_window(self) -> int:
        """In tokens. The first request may change it, since the server knows the model's own limit."""
        return self._server.windows.get(self.model) or self._chosen_window or DEFAULT_WINDOW

    def _effort_options(self, level: str) -> dict[str, Any] | None:
        """Its other models only think or do not."""
        return {"think": effort.at_most_high(level)} if "gpt-oss" in self.model else None

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        if self._server.native is not False:
            slots = await self._endpoint.take_slot(on_text)
            try:
                return await self._complete_natively(request, on_text)
            except _NoNativeRoute:
                pass
            except BackendError as error:
                if error.kind == "overflow":
                    error.window = self.context_window
                raise
            finally:
                slots.give_back()
        reply = await super().complete(request, on_text)
        if self._server.native is None:
            self._server.native = False
            logger.warning("{!r} has only the OpenAI routes, so it may drop messages that do not fit", self)
        return reply

    async def _complete_natively(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        sdk = await load_aside(_load_client)
        settings, reader = self._endpoint.settings, NativeReader(on_text)
        credential = {"authorization": f"Bearer {settings.key}"} if settings.key else {}
        client = sdk.Client(
            settings.url.removesuffix("/v1"),
            credential | self._headers,
            connect_seconds=CONNECT_SECONDS,
            proxied=not settings.loopback,
        )
        try:
            async with client:
                if self.model not in self._server.windows:
                    self._learn_window(await client.describe(self.model))
                async with client.chunks(encode(self._native_body(request))) as chunks:
                    async for chunk in chunks:
                        reader.read(chunk)
                        if reader.finish_reason is not None:
                            break
                        if reader.characters > LONGEST_REPLY:
                            raise self._endpoint.error(f"sent a reply of over {LONGEST_REPLY:,} characters")
        except sdk.Refused as refusal:
            raise self._refusal(refusal.status_code, refusal.error) from None
        except sdk.Disconnected as error:
            if reader.characters:
                raise self._endpoint.error(f"broke off its answer ({describe(error)})", "transient") from None
            advice = f"{OLLAMA.unreachable_advice}, or set {settings.url_source}"
            raise self._endpoint.error(f"cannot be reached: {advice}", "transient") from None
        except sdk.LineTooLong:
            raise self._endpoint.error(f"sent a line of over {LONGEST_EVENT >> 20} MiB") from None
        except (ValueError, TypeError, AttributeError, RecursionError, msgspec.ValidationError) as error:
            if self._server.native is None:  # such as a web page that is served at every path
                raise _NoNativeRoute from None
            raise self._endpoint.error(f"sent an unreadable event: {error}", "transient") from None
        return self._whole_reply(reader)

    def _learn_window(self, shown: dict[str, Any]) -> None:
        if not shown.keys() & {"model_info", "details", "template"}:
            raise _NoNativeRoute
        facts = shown.get("model_info") or {}
        own = _NUM_CTX.search(shown.get("parameters") or "")
        window = self._chosen_window or (int(own[1]) if own else DEFAULT_WINDOW)
        trained = facts.get(f"{facts.get('general.architecture')}.context_length")
        self._server.windows[self.model] = min(window, trained or window)
        self._server.native = True

    def _refusal(self, status: int, said: object) -> Exception:
        no_model = status == 404 and isinstance(said, str) and re.match(r"model .* not found", said)
        if no_model:
            return self._endpoint.error(f"has no model {self.model!r}: run `ollama pull {self.model}`")
        if self._server.native is None and (400 <= status < 429 or status == 501):
            return _NoNativeRoute()
        if status == 401:
            return self._endpoint.error("answered 401: set OLLAMA_API_KEY to a key that it accepts")
        what = f"answered {status}" if status > 0 else "failed mid-answer"
        kind = failures.classify(status if status > 0 else None, said)
        return self._endpoint.error(f"{what}: {failures.explanation(said)}", kind)

    def _whole_reply(self, reader: NativeReader) -> Reply:
        reason, used = reader.finish_reason, (reader.spent and reader.spent.total_tokens) or 0
        if reason == "length" and used >= self.context_window:
            error = self._endpoint.error(f"filled its window of {self.context_window} tokens", "overflow")
        elif reason in ("stop", "length"):
            return replace(reader.reply(self._provider), spent=self._with_cost(reader.spent))
        else:
            what = f"ended its stream without a whole answer ({reason or 'no finish signal'})"
            error = self._endpoint.error(what, "transient")
        error.spent = self._with_cost(reader.spent)
        raise error

    def _native_body(self, request: Request) -> dict[str, Any]:
        options = {key: value for key, value in self._options.items() if value is not None}
        if cap := options.pop("max_tokens", self._max_output_tokens):
            options.setdefault("num_predict", cap)
        fields = {key: options.pop(key) for key in _REQUEST_FIELDS if key in options}
        messages = tidy(request.messages, _ANY_ID)
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        return {
            "model": self.model,
            "messages": [self._native_message(message, names) for message in messages],
            "tools": [
                {"type": "function", "function": tool._asdict()}
                for tool in self._declarations.of(request.tools)
            ],
            "options": {**options, "num_ctx": self.context_window},
            "stream": True,
            "truncate": False,
            "shift": False,
            **fields,
        }

    def _native_message(self, message: Message, names: Mapping[str, str]) -> dict[str, Any]:
        sent: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.role == "tool":
            sent |= {"tool_call_id": message.tool_call_id, "tool_name": names.get(message.tool_call_id or "")}
        if thinking := (kept_data(message, self._provider) or {}).get("thinking"):
            sent["thinking"] = thinking
        if message.tool_calls:
            sent["tool_calls"] = [
                {"id": call.id, "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
                for call in message.tool_calls
            ]
        return sent


def _chosen_window(option: object) -> int | None:
    source, given = ("num_ctx", option) if option is not None else ("OLLAMA_CONTEXT_LENGTH", None)
    if given is None and not (given := variable(source)):
        return None
    if not re.fullmatch(r"[1-9]\d{0,8}", str(given)):
        raise ConfigurationError(f"set {source} to a number of tokens, such as {DEFAULT_WINDOW}")
    return int(str(given))


def _load_client() -> Any:
    module = importlib.import_module("retinue.backends.ollama.client")
    module.certificates()
    return module
