"""A request for a chat completion."""

import re
from collections.abc import Sequence

from retinue.backends.request.declarations import Declared
from retinue.backends.request.encoding import Json, data_url
from retinue.backends.request.history import kept_data
from retinue.protocol import Attachment, Message
from retinue.protocol.attachments import PDF

MAX_TOOLS = 128

# Wide on purpose: some models read meaning in ids of their own, such as `functions.grep:0`.
_VALID_ID = re.compile(r"[!-~]{1,40}")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_NOT_SIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


def fields(host: str, tools: Sequence[Declared], cap: int | None, options: Json) -> Json:
    # OpenAI's reasoning models refuse the old name, and many other servers ignore the new one.
    new_name = host.endswith((".openai.com", ".azure.com"))
    return {
        "tools": [{"type": "function", "function": tool._asdict()} for tool in tools],
        "stream_options": {"include_usage": True},
        "max_completion_tokens" if new_name else "max_tokens": cap,
        **options,
    }


class Messages:
    """DeepSeek and Gemini refuse a call without their thinking, so another model's call gets a stand-in."""

    def __init__(self, provider: str, model: str, host: str) -> None:
        self.valid_id = _MISTRAL_ID if host.endswith(".mistral.ai") else _VALID_ID
        self._provider = provider
        # Groq serves DeepSeek's models, and refuses the field.
        self._needs_reasoning = "deepseek" in f"{host} {model}".lower() and not host.endswith(".groq.com")
        self._needs_signature = host.endswith(".googleapis.com") and "gemini" in model

    def item(self, message: Message) -> Json:
        sent: Json = {"role": message.role, "content": message.content}
        if message.role == "tool":
            sent["tool_call_id"] = message.tool_call_id
        if message.attachments:
            sent["content"] = [{"type": "text", "text": message.content}, *map(_part, message.attachments)]
        kept = kept_data(message, self._provider) or {}
        sent.update(kept.get("message", {}))
        if message.tool_calls:
            extras = kept.get("calls") or ({"0": _NOT_SIGNED} if self._needs_signature else {})
            sent["content"] = message.content or None
            sent["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                    **extras.get(str(position), {}),
                }
                for position, call in enumerate(message.tool_calls)
            ]
            if self._needs_reasoning and "reasoning" not in sent:
                sent.setdefault("reasoning_content", "")
        return sent


def _part(attachment: Attachment) -> Json:
    if attachment.media_type == PDF:
        return {"type": "file", "file": {"filename": attachment.name, "file_data": data_url(attachment)}}
    return {"type": "image_url", "image_url": {"url": data_url(attachment)}}
