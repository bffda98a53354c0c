"""Chat completions: messages and replies. Compatible servers omit any field, or send null."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from retinue.backends.reply.calls import CallAssembler, Draft, as_json, uncut
from retinue.backends.reply.failures import reported
from retinue.backends.reply.reader import PART_SIZE, Reader, meaning, reported_cost
from retinue.backends.request.encoding import Json, data_url
from retinue.backends.request.history import kept_data
from retinue.protocol import Attachment, Message, ProviderData, Reply, Spent
from retinue.protocol.attachments import PDF

MAX_TOOLS = 128

# Wide on purpose: some models read meaning in ids of their own, such as `functions.grep:0`.
_VALID_ID = re.compile(r"[!-~]{1,40}")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_NOT_SIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


class Messages:
    """Writes messages. DeepSeek and Gemini need thinking with each call, so others' get a stand-in."""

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
            sent["content"] = [
                {"type": "text", "text": message.content},
                *map(_attached, message.attachments),
            ]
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


def _attached(attachment: Attachment) -> Json:
    if attachment.media_type == PDF:
        return {"type": "file", "file": {"filename": attachment.name, "file_data": data_url(attachment)}}
    return {"type": "image_url", "image_url": {"url": data_url(attachment)}}


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallFragment(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Part(msgspec.Struct, gc=False):
    text: str | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_CallFragment] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None
    error: Any = None


class InputDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    prompt_tokens_details: InputDetails | None = None
    cost: Any = None

    def as_spent(self) -> Spent:
        details, output = self.prompt_tokens_details or InputDetails(), self.completion_tokens
        if self.total_tokens and self.prompt_tokens is not None:
            # Gemini and xAI count thinking only in the total, and charge for it as output.
            output = max(output or 0, self.total_tokens - self.prompt_tokens)
        return Spent(
            input_tokens=self.prompt_tokens,
            output_tokens=output,
            cache_read_tokens=self.prompt_cache_hit_tokens or details.cached_tokens,
            cache_write_tokens=details.cache_write_tokens,
            cost=reported_cost(self.cost),
        )


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    system_fingerprint: Any = None


_LABELS = ("type", "format", "index")
_DECODER = msgspec.json.Decoder(_Chunk, strict=False)


class ChunkReader(Reader[_Chunk]):
    def __init__(self, tools: Collection[str], cap: int | None) -> None:
        super().__init__(_DECODER, cap)
        self._calls, self._is_at_cap = CallAssembler(tools), False
        self._reasoning: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[list[dict[str, Any]]] = []
        self._extra_content: Any = None

    def _reply(self, provider: str, streamed: str, *, capped: bool) -> Reply:
        drafts = self._calls.drafts
        # Some servers say `tool_calls` whenever there are any, even if the cap ended the last.
        if truncated := capped or (bool(drafts) and self._is_at_cap):
            drafts = uncut(drafts)
        return Reply(streamed, tuple(map(Draft.call, drafts)), None, truncated, self._kept(provider, drafts))

    def _read(self, events: Iterable[_Chunk]) -> None:
        for chunk in events:
            if not self.size and chunk.system_fingerprint:
                self.signature = str(chunk.system_fingerprint)
            if usage := chunk.usage:
                self.spent = usage.as_spent()
                # Thinking that is counted apart may not be under the cap, so with it only a hit counts.
                is_hit = self.spent.output_tokens == self._cap
                self._is_at_cap = is_hit or (usage.completion_tokens or 0) >= self._cap
            if chunk.error:
                raise reported(chunk.error)
            for choice in chunk.choices or ():
                if choice.index:
                    continue
                if delta := choice.delta:
                    if delta.content and isinstance(delta.content, str):
                        self._said.append(delta.content)
                    elif delta.content:
                        # Mistral's thinking comes as parts without text, and is progress too.
                        self._said += [part.text for part in delta.content if part.text]
                        self.size += 1
                    thinks = delta.reasoning_content is not None or delta.reasoning or delta.reasoning_details
                    if thinks or delta.tool_calls or delta.refusal or delta.extra_content:
                        self._read_beside_text(delta)
                if choice.finish_reason or choice.error:
                    self._read_finish(choice)

    def _read_finish(self, choice: _Choice) -> None:
        if choice.error:
            raise reported(choice.error)
        # OpenRouter says `stop` for a reason that it does not know, and passes the provider's own on.
        native = choice.native_finish_reason
        reason = native if native and meaning(native) not in ("whole", "unknown") else choice.finish_reason
        if self.stop_reason is None or meaning(self.stop_reason) in ("whole", "unknown"):
            self.stop_reason = reason

    def _read_beside_text(self, delta: _Delta) -> None:
        for fragment in delta.tool_calls or ():
            function = fragment.function or _Function()
            call_id, name, arguments = (
                str(fragment.id or ""),
                function.name or "",
                as_json(function.arguments),
            )
            self._calls.add(fragment.index, call_id, name, arguments, fragment.extra_content)
            begins_one = call_id or name or fragment.extra_content
            self.size += len(arguments) + len(name) + (PART_SIZE if begins_one else 0)
        self._refusal += delta.refusal or ""
        self.size += sum(
            len(text or "") for text in (delta.reasoning_content, delta.reasoning, delta.refusal)
        )
        if delta.reasoning_content is not None:
            self._reasoning["reasoning_content"].append(delta.reasoning_content)
        if delta.reasoning:
            self._reasoning["reasoning"].append(delta.reasoning)
        for detail in delta.reasoning_details or ():
            self.size += 1 + sum(len(str(value)) for key, value in detail.items() if key not in _LABELS)
            if self._details and _continues(self._details[-1][-1], detail):
                self._details[-1].append(detail)
            else:
                self._details.append([detail])
        self._extra_content = delta.extra_content or self._extra_content

    def _kept(self, provider: str, drafts: list[Draft]) -> ProviderData | None:
        message: dict[str, Any] = {name: "".join(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            message["reasoning_details"] = [_joined(pieces) for pieces in self._details]
        if self._extra_content:
            message["extra_content"] = self._extra_content
        # By position, because the loop may give a call another id.
        calls = {
            position: {"extra_content": draft.extra_content}
            for position, draft in enumerate(drafts)
            if draft.extra_content
        }
        if not (message or calls):
            return None
        return ProviderData(provider, json.dumps({"message": message, "calls": calls}))


def _continues(earlier: dict[str, Any], detail: dict[str, Any]) -> bool:
    same = all(earlier.get(key) == detail.get(key) for key in ("type", "index"))
    return same and detail.get("type") in ("reasoning.text", "reasoning.summary")


def _joined(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    whole = pieces[0] | {key: value for piece in pieces for key, value in piece.items() if value}
    for key in ("text", "summary"):
        if isinstance(whole.get(key), str):
            whole[key] = "".join(str(piece.get(key) or "") for piece in pieces)
    return whole
