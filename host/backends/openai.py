"""Chat completions, on OpenAI's API or any that is compatible."""

import re
from collections.abc import Callable
from typing import Any

from retinue.backends.history import kept_data, tidy
from retinue.backends.openai_stream import ChunkReader
from retinue.backends.remote import Reader, RemoteBackend
from retinue.backends.settings import OLLAMA, OPENAI
from retinue.protocol import Message, Request, ToolSpec

# Wide on purpose: some models read meaning in ids of their own, such as `functions.grep:0`.
_VALID_ID = re.compile(r"[!-~]{1,40}")


class OpenAI(RemoteBackend):
    """`options` are further fields of the request, such as `temperature`; `None` leaves a field out."""

    _service = OPENAI
    _path = "/chat/completions"

    def _body(self, request: Request) -> dict[str, Any]:
        # OpenAI's reasoning models refuse the old name, and many other servers ignore the new one.
        new_name = self._endpoint.settings.host.endswith((".openai.com", ".azure.com"))
        body = {
            "model": self.model,
            "messages": [self._message(message) for message in tidy(request.messages, _VALID_ID)],
            "tools": [_tool(tool) for tool in request.tools] or None,
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_completion_tokens" if new_name else "max_tokens": self._max_output_tokens,
            **self._options,
        }
        if not request.tools:
            body["tool_choice"] = body["parallel_tool_calls"] = None
        return body

    def _reader(self, body: dict[str, Any], on_text: Callable[[str], None]) -> Reader:
        tools = {tool["function"]["name"] for tool in body.get("tools", ())}
        return ChunkReader(on_text, tools, self._max_output_tokens)

    def _message(self, message: Message) -> dict[str, Any]:
        sent: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.role == "tool":
            sent["tool_call_id"] = message.tool_call_id
        kept = kept_data(message, self._provider) or {}
        sent.update(kept.get("message", {}))
        if message.tool_calls:
            sent["content"] = message.content or None
            sent["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                    **kept.get("calls", {}).get(str(position), {}),
                }
                for position, call in enumerate(message.tool_calls)
            ]
        return sent


class Ollama(OpenAI):
    """The same protocol, with Ollama's address and variables, and no prices."""

    _service = OLLAMA


def _tool(tool: ToolSpec) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **tool.parameters}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }
