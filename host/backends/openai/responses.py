"""A request to the Responses API. Nothing is stored there, so each one carries the reasoning so far."""

import re
from collections.abc import Sequence

from retinue.backends.request.declarations import Declared
from retinue.backends.request.encoding import Json, data_url
from retinue.backends.request.history import kept_data
from retinue.protocol import Attachment, Message, ToolCall
from retinue.protocol.attachments import PDF

_CHAT_ONLY = (
    "audio frequency_penalty logit_bias logprobs modalities n prediction presence_penalty response_format "
    "seed stop web_search_options"
)
_NEVER_REASONS = re.compile(r"(ft:)?(gpt-[34]|chatgpt)|.*-chat")


def can_take(options: Json) -> bool:
    choice = options.get("tool_choice")
    in_chat_form = isinstance(choice, dict) and "function" in choice
    return not in_chat_form and all(options.get(name) is None for name in _CHAT_ONLY.split())


def translated(options: Json) -> Json:
    """Options that were written for chat completions, under the names that they have here."""
    options = dict(options)
    for name in ("max_tokens", "max_completion_tokens"):
        if cap := options.pop(name, None):
            options.setdefault("max_output_tokens", cap)
    for name, group, key in ("reasoning_effort", "reasoning", "effort"), ("verbosity", "text", "verbosity"):
        if value := options.pop(name, None):
            options[group] = {key: value, **(options.get(group) or {})}
    if "include_usage" in (options.get("stream_options") or ()):
        del options["stream_options"]
    return options


def fields(model: str, tools: Sequence[Declared], cap: int | None, options: Json) -> Json:
    return {
        # Left to itself the server makes a schema strict, and then every optional argument is filled in.
        "tools": [{"type": "function", **tool._asdict(), "strict": False} for tool in tools],
        "store": False,
        "include": None if _NEVER_REASONS.match(model) else ["reasoning.encrypted_content"],
        "max_output_tokens": cap,
        **options,
    }


class Items:
    valid_id = re.compile(r"[A-Za-z0-9_-]{1,64}")

    def __init__(self, provider: str, model: str) -> None:
        self._provider, self._model = provider, model

    def items(self, messages: Sequence[Message]) -> list[Json]:
        items: list[Json] = []
        for message in messages:
            if message.role == "tool":
                output = {"call_id": message.tool_call_id, "output": _content(message)}
                items.append({"type": "function_call_output", **output})
            elif layout := self.layout(message):
                items += _as_it_came(message, layout)
            else:
                if message.content:
                    items.append({"role": message.role, "content": _content(message)})
                items += map(_call, message.tool_calls)
        return items

    def layout(self, message: Message) -> list[Json] | None:
        """Reasoning is accepted only by the model that wrote it, and only with the items that followed it."""
        kept = kept_data(message, self._provider)
        if not kept or kept["model"] != self._model:
            return None
        layout: list[Json] = kept["layout"]
        same_text = sum(entry.get("length", 0) for entry in layout) == len(message.content)
        same_calls = sum(entry["type"] == "function_call" for entry in layout) == len(message.tool_calls)
        return layout if same_text and same_calls else None


def _as_it_came(message: Message, layout: list[Json]) -> list[Json]:
    text, calls = message.content, iter(message.tool_calls)
    items = []
    for entry in layout:
        if entry["type"] == "function_call":
            entry |= _call(next(calls))
        elif entry["type"] == "message":
            length = entry.pop("length")
            part = {"type": "output_text", "text": entry.pop("remark", text[:length]), "annotations": []}
            entry |= {"role": "assistant", "status": "completed", "content": [part]}
            text = text[length:]
        items.append(entry)
    return items


def _content(message: Message) -> str | list[Json]:
    if not message.attachments:
        return message.content
    return [{"type": "input_text", "text": message.content}, *map(_part, message.attachments)]


def _part(attachment: Attachment) -> Json:
    if attachment.media_type == PDF:
        return {"type": "input_file", "filename": attachment.name, "file_data": data_url(attachment)}
    return {"type": "input_image", "image_url": data_url(attachment), "detail": "auto"}


def _call(call: ToolCall) -> Json:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
