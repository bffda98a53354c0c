"""One request through `pydantic_ai.direct`, and messages in both forms. Importing this is slow."""

import re
from collections.abc import Callable, Mapping
from typing import Any, cast

from pydantic_ai import exceptions
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import ModelRequestParameters, infer_model
from pydantic_ai.providers import infer_provider, infer_provider_class
from pydantic_ai.tools import ToolDefinition

from retinue.backends.base import BackendError, Refused, well_formed
from retinue.backends.reply import failures
from retinue.backends.request.history import results_unattached, tidy
from retinue.protocol import Message, ProviderData, Reply, Request, Spent, ToolCall
from retinue.protocol.text import describe

_VALID_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class DirectModel:
    """A model of Pydantic AI with its provider, to which the arguments in `given` are passed."""

    def __init__(self, name: str, model: str, given: Mapping[str, str], settings: Mapping[str, Any]) -> None:
        self._name, self._settings = name, cast(Any, settings)
        self._model = infer_model(
            model,
            lambda provider: infer_provider_class(provider)(**given) if given else infer_provider(provider),
        )

    async def open(self) -> None:
        await self._model.__aenter__()

    async def close(self) -> None:
        await self._model.__aexit__(None, None, None)

    async def ask(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        tools = [
            ToolDefinition(
                name=tool.name,
                description=tool.description,
                parameters_json_schema={"type": "object", "properties": {}, **tool.parameters},
                strict=False,
            )
            for tool in request.tools
        ]
        try:
            async with model_request_stream(
                self._model,
                self._messages(request),
                model_settings=self._settings,
                model_request_parameters=ModelRequestParameters(function_tools=tools),
            ) as stream:
                async for event in stream:
                    on_text(_new_text(event))
        except exceptions.ModelHTTPError as error:
            said = f"answered {error.status_code}: {failures.explanation(error.body)}"
            raise failures.refused(said, error.status_code, error.body, error.headers) from None
        except exceptions.ModelAPIError as error:
            raise failures.refused(describe(error), None, error.message) from None
        except (exceptions.UserError, NotImplementedError) as error:  # as for a PDF that it cannot send
            raise Refused(describe(error), 400, str(error)) from None
        return self._reply(stream.get())

    def _messages(self, request: Request) -> list[ai.ModelMessage]:
        sent: list[ai.ModelMessage] = []
        names: dict[str | None, str] = {}
        for message in tidy(results_unattached(request.messages), _VALID_ID):
            if message.role == "assistant":
                names = {call.id: call.name for call in message.tool_calls}
                sent.append(self._response(message))
            elif sent and isinstance(sent[-1], ai.ModelRequest):
                sent[-1].parts = [*sent[-1].parts, _part(message, names)]
            else:
                sent.append(ai.ModelRequest([_part(message, names)]))
        return sent

    def _response(self, message: Message) -> ai.ModelResponse:
        """The model's own response goes back if it still stands, since it may carry signed thinking."""
        if (kept := message.provider_data) and kept.provider == self._name:
            [response] = cast(list[ai.ModelResponse], ai.ModelMessagesTypeAdapter.validate_json(kept.json))
            if _text(response) == message.content and len(response.tool_calls) == len(message.tool_calls):
                for part, call in zip(response.tool_calls, message.tool_calls, strict=True):
                    part.tool_name, part.args, part.tool_call_id = call.name, call.arguments, call.id
                return response
        calls = [ai.ToolCallPart(call.name, call.arguments, call.id) for call in message.tool_calls]
        return ai.ModelResponse([ai.TextPart(message.content), *calls] if message.content else calls)

    def _reply(self, response: ai.ModelResponse) -> Reply:
        usage, reason = response.usage, response.finish_reason
        spent = Spent(
            input_tokens=usage.input_tokens or None,
            output_tokens=usage.output_tokens or None,
            cache_read_tokens=usage.cache_read_tokens or None,
            cache_write_tokens=usage.cache_write_tokens or None,
        )
        if reason == "content_filter":
            refusal = (response.provider_details or {}).get("refusal") or reason
            raise BackendError(f"declined to answer: {refusal}", spent=spent)
        if reason in (None, "error"):
            what = f"ended its stream without a whole answer ({reason or 'no finish signal'})"
            raise BackendError(what, kind="transient", spent=spent, down=False)
        calls = [
            ToolCall(part.tool_call_id, part.tool_name, well_formed(part.args_as_json_str()))
            for part in response.tool_calls
        ]
        if reason == "length" and calls and isinstance(response.parts[-1], ai.ToolCallPart):
            calls.pop()
        kept = ProviderData(self._name, ai.ModelMessagesTypeAdapter.dump_json([response]).decode())
        return Reply(_text(response), tuple(calls), spent, reason == "length", kept)


def _part(message: Message, names: Mapping[str | None, str]) -> ai.ModelRequestPart:
    if message.role == "system":
        return ai.SystemPromptPart(message.content)
    if message.role == "tool":
        call_id = message.tool_call_id or ""
        return ai.ToolReturnPart(names.get(call_id, ""), message.content, call_id)
    files = [ai.BinaryContent(each.data, media_type=each.media_type) for each in message.attachments]
    return ai.UserPromptPart([message.content, *files] if files else message.content)


def _text(response: ai.ModelResponse) -> str:
    parts = (part for part in response.parts if isinstance(part, ai.TextPart))
    answer = (part.content for part in parts if (part.provider_details or {}).get("phase") != "commentary")
    return well_formed("".join(answer))


def _new_text(event: object) -> str:
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text)):
            return well_formed(text)
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
            return well_formed(text)
    return ""
