"""The wire formats of `model_server`: what each provider accepts, and how it answers."""

import base64
import itertools
import json
import re
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from retinue.protocol import Attachment, Message, ToolCall

_serial = itertools.count(1)


@dataclass
class Answer:
    """`input_tokens` includes `cached_tokens`; with `None`, no usage is sent. `delay` is in seconds."""

    text: str = ""
    calls: Sequence[ToolCall] = ()
    thinking: str = ""
    input_tokens: int | None = 10
    output_tokens: int = 5
    cached_tokens: int = 0
    cost: float | None = None
    truncated: bool = False
    delay: float = 0


class Malformed(Exception):
    """The provider would answer 400."""


def require(condition, reason):
    if not condition:
        raise Malformed(reason)


def check_pairs(messages):
    """Each call is answered once, before anything else is said."""
    waiting = []
    for message in messages:
        if message.role == "tool":
            require(message.tool_call_id in waiting, f"result without a call: {message.tool_call_id}")
            waiting.remove(message.tool_call_id)
            continue
        require(not waiting, f"calls without results: {waiting}")
        waiting = [call.id for call in message.tool_calls]
        require(len(set(waiting)) == len(waiting), f"repeated call ids: {waiting}")
        for call in message.tool_calls:
            require(re.fullmatch(r"[\w-]{1,128}", call.name, re.ASCII), f"bad tool name {call.name!r}")
    require(not waiting, f"calls without results: {waiting}")
    require(messages and messages[-1].role in ("user", "tool"), "the last turn must be the user's")


def check_schema(schema):
    require(schema.get("type") == "object", "a tool's schema must be an object's")
    require(not {"anyOf", "oneOf", "allOf"} & schema.keys(), "a combination at the top level of a schema")


def _attachment(encoded, name=""):
    """From a data URL, or from plain base64."""
    head, _, data = encoded.rpartition(",")
    attachment = Attachment(base64.b64decode(data, validate=True), name=name)
    require(head in ("", f"data:{attachment.media_type};base64"), f"bad data URL {head}")
    return attachment


def _words(text):
    return re.findall(r"\S+\s*|\s+", text)


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


class OpenAIWire:
    """As strict as OpenAI and the chat templates of compatible servers together."""

    def read(self, body):
        require(body.get("stream"), "this server only streams")
        require(body.get("tools") != [], "tools must not be empty")
        messages = [self._message(item) for item in body["messages"]]
        check_pairs(messages)
        require(len(body.get("tools", ())) <= 128, "over 128 tools")
        for tool in body.get("tools", ()):
            check_schema(tool["function"]["parameters"])
        for before, after in itertools.pairwise(messages):
            require(after.role != "system", "a system message must come first")
            require(before.role != after.role or after.role == "tool", "roles must alternate")
        return messages, [tool["function"]["name"] for tool in body.get("tools", ())]

    def _message(self, item):
        require(item.get("tool_calls") != [], "tool_calls must not be empty")
        calls = tuple(
            ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in item.get("tool_calls", ())
        )
        require(item.get("content") or calls, f"empty {item['role']} message")
        for call in calls:
            require(0 < len(call.id) <= 40, f"bad call id {call.id!r}")
            arguments = json.loads(call.arguments)
            require(isinstance(arguments, dict), "arguments must be an object")
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        if isinstance(parts := item.get("content"), list):
            require(item["role"] == "user", "only the user's message may hold an image or a file")
            found = [_attachment(p["image_url"]["url"]) for p in parts if p["type"] == "image_url"]
            found += [_attachment(p["file"]["file_data"]) for p in parts if p["type"] == "file"]
            return Message("user", parts[0]["text"], attachments=tuple(found))
        return Message(item["role"], item.get("content") or "", calls, item.get("tool_call_id"))

    def events(self, answer, finish):
        deltas = [{"role": "assistant", "content": ""}]
        deltas += [{"reasoning_content": word} for word in _words(answer.thinking)]
        deltas += [{"content": word} for word in _words(answer.text)]
        for index, call in enumerate(answer.calls):
            head = {"id": call.id or f"call_{next(_serial)}", "type": "function"}
            parts = [{**head, "function": {"name": call.name, "arguments": ""}}]
            parts += [{"function": {"arguments": half}} for half in _halves(call.arguments)]
            deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
        events = [self.chunk(delta) for delta in deltas]
        if not finish:
            return events
        reason = "length" if answer.truncated else "tool_calls" if answer.calls else "stop"
        events.append(self.chunk({}, reason))
        if answer.input_tokens is not None:
            usage = {
                "prompt_tokens": answer.input_tokens,
                "completion_tokens": answer.output_tokens,
                "total_tokens": answer.input_tokens + answer.output_tokens,
                "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
                **({} if answer.cost is None else {"cost": answer.cost}),
            }
            events.append({**self.chunk({}), "choices": [], "usage": usage})
        return [*events, b"data: [DONE]\n\n"]

    def chunk(self, delta, finish_reason=None):
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "test-model"}
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    def frame(self, event):
        return f"data: {json.dumps(event)}\n\n".encode()

    def error(self, status, message, code):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class AnthropicWire:
    def read(self, body):
        require(body.get("stream"), "this server only streams")
        require(body["max_tokens"] > 0, "max_tokens must be positive")
        require(body["messages"] and body["messages"][0]["role"] == "user", "the user must speak first")
        system = self._blocks(body.get("system", []))
        messages = [Message("system", self._text(system))] if system else []
        blocks = [*system, *body.get("tools", ())]
        for before, after in itertools.pairwise(body["messages"]):
            require(before["role"] != after["role"], "roles must alternate")
        for item in body["messages"]:
            content = self._blocks(item["content"])
            require(content, f"empty {item['role']} message")
            blocks += content
            messages += {"user": self._user, "assistant": self._assistant}[item["role"]](content)
        require(sum("cache_control" in block for block in blocks) <= 4, "over 4 cache breakpoints")
        ids = [call.id for message in messages for call in message.tool_calls]
        require(len(set(ids)) == len(ids), "tool_use ids must be unique")
        require(all(re.fullmatch(r"[\w-]+", id, re.ASCII) for id in ids), f"bad tool_use id in {ids}")
        for tool in body.get("tools", ()):
            check_schema(tool["input_schema"])
        require(body.get("tools") or not ids, "a request with tool_use blocks must define tools")
        check_pairs(messages)
        return messages, [tool["name"] for tool in body.get("tools", ())]

    def _blocks(self, content):
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def _text(self, blocks):
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        require(all(text.strip() for text in texts), "text blocks must not be blank")
        return "\n\n".join(texts)

    def _user(self, blocks):
        results = list(itertools.takewhile(lambda block: block["type"] == "tool_result", blocks))
        rest = blocks[len(results) :]
        require(all(block["type"] != "tool_result" for block in rest), "tool results must come first")
        for block in results:
            text = self._text(content := self._blocks(block.get("content") or []))
            require(text or not block.get("is_error"), "an error result must have content")
            is_error, found = block.get("is_error", False), self._attachments(content)
            require(not (is_error and found), "an error result must be all text")
            yield Message("tool", text, (), block["tool_use_id"], is_error, attachments=found)
        if rest:
            yield Message("user", self._text(rest), attachments=self._attachments(rest))

    def _attachments(self, blocks):
        sources = [block["source"] for block in blocks if block["type"] in ("image", "document")]
        return tuple(_attachment(f"data:{each['media_type']};base64,{each['data']}") for each in sources)

    def _assistant(self, blocks):
        require(blocks[-1]["type"] != "thinking", "thinking must not be the last block")
        for block in blocks:
            if block["type"] == "thinking":
                require(block["signature"] == self.sign(block["thinking"]), "invalid thinking signature")
        uses = [block for block in blocks if block["type"] == "tool_use"]
        require(all(isinstance(use["input"], dict) for use in uses), "input must be an object")
        calls = tuple(ToolCall(use["id"], use["name"], json.dumps(use["input"])) for use in uses)
        yield Message("assistant", self._text(blocks), calls)

    def sign(self, thinking):
        return f"signed:{thinking}"

    def block(self, index, start, *deltas):
        return [
            {"type": "content_block_start", "index": index, "content_block": start},
            *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": index},
        ]

    def events(self, answer, finish):
        blocks = []
        if answer.thinking:
            deltas = [{"type": "thinking_delta", "thinking": word} for word in _words(answer.thinking)]
            signature = {"type": "signature_delta", "signature": self.sign(answer.thinking)}
            blocks.append([{"type": "thinking", "thinking": "", "signature": ""}, *deltas, signature])
        if answer.text:
            deltas = [{"type": "text_delta", "text": word} for word in _words(answer.text)]
            blocks.append([{"type": "text", "text": ""}, *deltas])
        for call in answer.calls:
            start = {"type": "tool_use", "id": call.id or f"toolu_{next(_serial)}", "name": call.name}
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(call.arguments)]
            blocks.append([{**start, "input": {}}, *deltas])
        message = {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": "test-model",
            "content": [],
        }
        reason = "max_tokens" if answer.truncated else "tool_use" if answer.calls else "end_turn"
        end = {"type": "message_delta", "delta": {"stop_reason": reason}}
        if answer.input_tokens is not None:
            message["usage"] = {
                "input_tokens": answer.input_tokens - answer.cached_tokens,
                "cache_read_input_tokens": answer.cached_tokens,
                "output_tokens": 1,
            }
            cost = {} if answer.cost is None else {"cost": answer.cost}
            end["usage"] = {"output_tokens": answer.output_tokens, **cost}
        events = [{"type": "message_start", "message": message}]
        for index, block in enumerate(blocks):
            events += self.block(index, *block)
        return [*events, end, {"type": "message_stop"}] if finish else events

    def frame(self, event):
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()

    def error(self, status, message, code):
        kinds = {401: "authentication_error", 429: "rate_limit_error", 529: "overloaded_error"}
        kind = code or kinds.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


class ResponsesWire:
    frame = AnthropicWire.frame
    error = OpenAIWire.error

    def read(self, body):
        require(body.get("stream"), "this server only streams")
        unknown = {"messages", "max_tokens", "max_completion_tokens", "reasoning_effort"} & body.keys()
        require(not unknown, f"unknown parameters {unknown}")
        for tool in body.get("tools", ()):
            check_schema(tool["parameters"])
        messages = []
        for item, following in itertools.pairwise([*body["input"], {}]):
            kind = item.get("type", "message")
            if kind == "reasoning":
                require(item.get("encrypted_content") and "summary" in item, "the item was not stored")
                require("id" in following, "reasoning without its following item")
            elif kind == "function_call_output":
                messages.append(self._said("tool", item["output"], item["call_id"]))
            else:
                message = self._message(kind, item)
                if messages and messages[-1].role == message.role == "assistant":
                    first = messages.pop()
                    calls = first.tool_calls + message.tool_calls
                    message = Message("assistant", first.content + message.content, calls)
                messages.append(message)
        check_pairs(messages)
        return messages, [tool["name"] for tool in body.get("tools", ())]

    def _message(self, kind, item):
        if kind == "function_call":
            require(0 < len(item["call_id"]) <= 64, f"bad call id {item['call_id']!r}")
            return Message("assistant", "", (ToolCall(item["call_id"], item["name"], item["arguments"]),))
        return self._said(item["role"], item["content"])

    def _said(self, role, content, call_id=None):
        if isinstance(content, str):
            return Message(role, content, (), call_id)
        field = {"input_image": "image_url", "input_file": "file_data"}
        found = tuple(_attachment(part[field[part["type"]]]) for part in content[1:])
        return Message(role, content[0]["text"], (), call_id, attachments=found)

    def item(self, item, delta_type=None, deltas=()):
        place = {"item_id": item["id"], "output_index": 0}
        return [
            {"type": "response.output_item.added", "item": {"type": item["type"], "id": item["id"]}},
            *({"type": f"response.{delta_type}.delta", **place, "delta": delta} for delta in deltas),
            {"type": "response.output_item.done", "item": item},
        ]

    def events(self, answer, finish):
        serial = next(_serial)
        events = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]
        if answer.thinking:
            secret = {"summary": [], "encrypted_content": f"encrypted:{answer.thinking}"}
            events += self.item({"type": "reasoning", "id": f"rs_{serial}", **secret})
        if answer.text:
            content = [{"type": "output_text", "text": answer.text, "annotations": []}]
            message = {"type": "message", "id": f"msg_{serial}", "role": "assistant", "content": content}
            events += self.item(message, "output_text", _words(answer.text))
        for call in answer.calls:
            ids = {"id": f"fc_{next(_serial)}", "call_id": call.id or f"call_{next(_serial)}"}
            item = {"type": "function_call", **ids, "name": call.name, "arguments": call.arguments}
            events += self.item(item, "function_call_arguments", _halves(call.arguments))
        if not finish:
            return events
        status = "incomplete" if answer.truncated else "completed"
        response = {
            "status": status,
            "output": [event["item"] for event in events if event["type"].endswith("item.done")],
            "incomplete_details": {"reason": "max_output_tokens"} if answer.truncated else None,
        }
        if answer.input_tokens is not None:
            response["usage"] = {
                "input_tokens": answer.input_tokens,
                "output_tokens": answer.output_tokens,
                "input_tokens_details": {"cached_tokens": answer.cached_tokens},
                **({} if answer.cost is None else {"cost": answer.cost}),
            }
        return [*events, {"type": f"response.{status}", "response": response}]


class CloudWire(AnthropicWire):
    """Claude on Vertex, where the model's name is in the path."""

    def read(self, body):
        require("model" not in body and body["anthropic_version"], "the body is not in this cloud's form")
        return super().read(body)


class BedrockWire(CloudWire):
    """Its events come in AWS's binary frames."""

    def read(self, body):
        require("stream" not in body, "stream: extra inputs are not permitted")
        return super().read({**body, "stream": True})

    def frame(self, event):
        if fault := event.get("exception"):
            headers, payload = {":message-type": "exception", ":exception-type": fault}, {"message": "Sorry"}
        else:
            headers = {":message-type": "event", ":event-type": "chunk"}
            payload = {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
        head = b"".join(
            struct.pack(">B", len(name)) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
            for name, value in {**headers, ":content-type": "application/json"}.items()
        )
        body = json.dumps(payload).encode()
        frame = struct.pack(">II", 16 + len(head) + len(body), len(head))
        frame += struct.pack(">I", zlib.crc32(frame)) + head + body
        return frame + struct.pack(">I", zlib.crc32(frame))

    def error(self, status, message, code):
        return {"message": message}


WIRES = {
    "openai": OpenAIWire(),
    "anthropic": AnthropicWire(),
    "responses": ResponsesWire(),
    "vertex": CloudWire(),
    "bedrock": BedrockWire(),
}
