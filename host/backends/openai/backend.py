"""OpenAI's two protocols, on its own API or any that is compatible."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from retinue.backends.openai import chat as openai_chat
from retinue.backends.openai import responses
from retinue.backends.openai.chat_stream import ChunkReader
from retinue.backends.openai.responses_stream import ResponseReader
from retinue.backends.remote import Exchange, RemoteBackend
from retinue.backends.request import effort
from retinue.backends.settings import OPENAI, ConfigurationError
from retinue.protocol import Request


class OpenAI(RemoteBackend):
    """`options` are further fields of the request, such as `temperature`; `None` leaves a field out.

    `api` is by default `"responses"` on OpenAI's own host, and `"chat"` on any other.
    """

    _service = OPENAI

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
        max_connections: int | None = None,
        api: Literal["responses", "chat"] | None = None,
    ) -> None:
        if api not in (None, "responses", "chat"):
            raise ConfigurationError(f'set api to "responses" or "chat", not {api!r}')
        super().__init__(
            model,
            base_url=base_url,
            api_key=api_key,
            max_output_tokens=max_output_tokens,
            options=options,
            headers=headers,
            price=price,
            max_connections=max_connections,
        )
        self._api = api
        by_default = self._endpoint.settings.first_party and responses.can_take(self._options)
        self._uses_responses = api == "responses" or (api is None and by_default)
        if self._uses_responses:
            self._options = responses.translated(self._options)
            self._provider = f"responses@{self._endpoint.settings.host}"

    @property
    def name(self) -> str:
        return f"openai-{self._api}:{self.model}" if self._api else super().name

    def _effort_options(self, level: str) -> dict[str, Any] | None:
        """A model of another maker has the option if the user has set it."""
        reasoning = self._options.get("reasoning") or {}
        is_set = self._options.get("reasoning_effort") or (self._uses_responses and "effort" in reasoning)
        if not (is_set or effort.openai_has_it(self.model)):
            return None
        level = effort.at_most_high(level)
        return (
            {"reasoning": {**reasoning, "effort": level}}
            if self._uses_responses
            else {"reasoning_effort": level}
        )

    def _exchange(self, request: Request) -> Exchange:
        return self._responses(request) if self._uses_responses else self._chat(request)

    def _chat(self, request: Request) -> Exchange:
        host = self._endpoint.settings.host
        tools = self._declarations.of(request.tools, openai_chat.MAX_TOOLS)
        fields = openai_chat.fields(self.model, host, tools, self._max_output_tokens, self._options)
        with self._encodings.of(
            request.messages, self.model, lambda: openai_chat.Messages(self._provider, self.model, host)
        ) as conversation:
            body = conversation.body(fields, "messages", conversation.writer.items(conversation.recent))
        cap = fields.get("max_completion_tokens") or fields.get("max_tokens")
        return Exchange("/chat/completions", body, ChunkReader({tool.name for tool in tools}, cap))

    def _responses(self, request: Request) -> Exchange:
        tools = self._declarations.of(request.tools)
        fields = responses.fields(self.model, tools, self._max_output_tokens, self._options)
        with self._encodings.of(
            request.messages, self.model, lambda: responses.Items(self._provider, self.model)
        ) as conversation:
            body = conversation.body(fields, "input", conversation.writer.items(conversation.recent))
        return Exchange("/responses", body, ResponseReader(self.model, fields["max_output_tokens"]))
