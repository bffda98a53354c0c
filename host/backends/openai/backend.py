"""OpenAI's two protocols, on its own API or any that is compatible."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any, Literal, Self, Unpack

from retinue.backends.openai import chat, responses
from retinue.backends.remote import COMMON_EFFORT, Exchange, Keywords, RemoteBackend
from retinue.backends.request.history import results_unattached, tidy
from retinue.backends.settings import AZURE, OPENAI, ConfigurationError
from retinue.protocol import Request

_OPENAIS_MODEL = re.compile(r"gpt-\d|o\d")
_NEVER_REASONS = re.compile(r"(ft:)?(gpt-[34]|chatgpt)|.*-chat")
_REASONS = re.compile(r"(?:^|[/:])(?:o[34]|o1(?!-mini|-preview)|gpt-(?:[5-9]|oss))(?!.*-chat)")
Api = Literal["responses", "chat"]


class OpenAI(RemoteBackend):
    """Speaks OpenAI's protocols. `options` are further fields of a request, and `None` leaves one out.

    `api` is by default `"responses"` on OpenAI's own host and for a URL that ends in it, and else `"chat"`.
    """

    _service = OPENAI

    def __init__(self, model: str, *, api: Api | None = None, **keywords: Unpack[Keywords]) -> None:
        if api not in (None, "responses", "chat"):
            raise ConfigurationError(f'set api to "responses" or "chat", not {api!r}')
        super().__init__(model, **keywords)
        self._as_given = self._options, self._provider
        self._speak(api)

    def _speak(self, api: Api | None) -> None:
        self._api, (self._options, self._provider) = api, self._as_given
        self._uses_responses = api == "responses" or (api is None and self._prefers_responses())
        if self._uses_responses:
            self._options = responses.translated(self._options)
            self._provider = f"responses@{self._settings.host}"

    def with_model(self, name: str, *, price: Sequence[float] | None = None, api: Api | None = None) -> Self:
        """Give a backend for another model or `api`, with the same endpoint, options and connections."""
        sibling = super().with_model(name, price=price)
        if api not in (None, self._api):
            sibling._speak(api)  # noqa: SLF001
        return sibling

    @property
    def name(self) -> str:
        return f"openai-{self._api}:{self.model}" if self._api else super().name

    def _prefers_responses(self) -> bool:
        settings = self._settings
        if settings.route or "/deployments/" in settings.url:  # That older form of Azure's has only chat.
            return settings.route == "/responses"
        # There, current models call tools while they reason only through Responses.
        needs_it = settings.host.endswith(".azure.com") and _REASONS.search(self.model)
        return bool(settings.official or needs_it) and responses.can_take(self._options)

    def _effort_options(self, level: str) -> dict[str, Any] | None:
        """Gives the option, for a model that is known to reason or that the user has set it for."""
        reasoning = self._options.get("reasoning") or {}
        is_set = self._options.get("reasoning_effort") or (self._uses_responses and "effort" in reasoning)
        if not (is_set or _REASONS.search(self.model)):
            return None
        level = COMMON_EFFORT.get(level, level)
        if self._uses_responses:
            return {"reasoning": {**reasoning, "effort": level}}
        return {"reasoning_effort": level}

    def _exchange(self, request: Request) -> Exchange:
        return self._responses(request) if self._uses_responses else self._chat(request)

    def _chat(self, request: Request) -> Exchange:
        settings = self._settings
        tools = self._declarations.of(request.tools, chat.MAX_TOOLS)
        writer = chat.Messages(self._provider, self.model, settings.host)
        # OpenAI's reasoning models refuse the cap's old name, and many other servers ignore the new one.
        has_new_name = settings.host.endswith((".openai.com", ".azure.com"))
        fields: dict[str, Any] = {
            "prompt_cache_key": _cache_key(request) if settings.first_party else None,
            "tools": [{"type": "function", "function": tool._asdict()} for tool in tools],
            "stream_options": {"include_usage": True},
            "max_completion_tokens" if has_new_name else "max_tokens": self._max_output_tokens,
            **self._options,
            "messages": list(map(writer.item, tidy(results_unattached(request.messages), writer.valid_id))),
        }
        cap = fields.get("max_completion_tokens") or fields.get("max_tokens")
        return Exchange("/chat/completions", fields, chat.ChunkReader({tool.name for tool in tools}, cap))

    def _responses(self, request: Request) -> Exchange:
        tools, writer = self._declarations.of(request.tools), responses.Items(self._provider, self.model)
        is_openai = self._settings.official or _OPENAIS_MODEL.match(self.model)
        fields: dict[str, Any] = {
            "prompt_cache_key": _cache_key(request) if is_openai else None,
            # Left to itself the server makes a schema strict, and then every optional argument is filled in.
            "tools": [{"type": "function", **tool._asdict(), "strict": False} for tool in tools],
            "store": False,
            "include": None if _NEVER_REASONS.match(self.model) else ["reasoning.encrypted_content"],
            "max_output_tokens": self._max_output_tokens,
            **self._options,
            "input": writer.items(tidy(request.messages, writer.valid_id, writer.layout)),
        }
        return Exchange(
            "/responses", fields, responses.ResponseReader(self.model, fields["max_output_tokens"])
        )


class Azure(OpenAI):
    """Reaches OpenAI's models on Azure. `model` is the name of a deployment."""

    _service = AZURE


def _cache_key(request: Request) -> str:
    """Gives one key for a whole conversation, so its requests go to the machine that has it cached."""
    opening = []
    for message in request.messages:
        opening.append(message.content)
        if message.role != "system":
            break
    return hashlib.sha256("".join(opening).encode(errors="replace")).hexdigest()[:32]
