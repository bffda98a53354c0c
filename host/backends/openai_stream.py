"""A reply from the chunks of a chat completion. Compatible servers omit any field, or send null."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from retinue.backends.calls import CallAssembler, Draft, uncut
from retinue.backends.model_text import well_formed
from retinue.backends.remote import Reader
from retinue.protocol import ProviderData, Reply, Spent


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _CallFragment(msgspec.Struct):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Part(msgspec.Struct):
    text: str | None = None


class _Delta(msgspec.Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_CallFragment] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: Any = None


class _Choice(msgspec.Struct):
    index: int | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _InputDetails(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _InputDetails | None = None
    cost: Any = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


class ChunkReader(Reader):
    def __init__(self, on_text: Callable[[str], None], tools: Collection[str], cap: int | None) -> None:
        super().__init__(on_text)
        self._cap = cap
        self._text: list[str] = []
        self._calls = CallAssembler(tools)
        self._usage = _Usage()
        self._reasoning: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[list[dict[str, Any]]] = []
        self._extra_content: Any = None

    def read(self, event: Any) -> None:
        chunk = msgspec.convert(event, _Chunk, strict=False)
        self._usage = chunk.usage or self._usage
        for choice in chunk.choices or ():
            if choice.index:
                continue
            if choice.delta is not None:
                self._read_delta(choice.delta)
            if choice.finish_reason:
                self.stop_reason = choice.finish_reason
                self.finished = choice.finish_reason not in ("error", "abort")

    def spent(self) -> Spent:
        usage = self._usage
        details = usage.prompt_tokens_details or _InputDetails()
        return Spent(
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            cache_read_tokens=details.cached_tokens,
            cache_write_tokens=details.cache_write_tokens,
            cost=float(usage.cost) if isinstance(usage.cost, int | float) else None,
        )

    def reply(self, provider: str) -> Reply:
        drafts = self._calls.drafts
        # Some servers say `tool_calls` whenever there are any, even if the cap ended the last.
        at_cap = self._cap is not None and (self._usage.completion_tokens or 0) >= self._cap
        truncated = self.stop_reason == "length" or (at_cap and bool(drafts) and not drafts[-1].complete)
        if truncated:
            drafts = uncut(drafts)
        return Reply(
            well_formed("".join(self._text)),
            tuple(draft.call() for draft in drafts),
            truncated=truncated,
            provider_data=self._kept(provider, drafts),
        )

    def _read_delta(self, delta: _Delta) -> None:
        content = delta.content
        if isinstance(content, list):
            content = "".join(part.text or "" for part in content)
        if text := content or delta.refusal:
            self._text.append(text)
            self._say(text)
        for fragment in delta.tool_calls or ():
            function = fragment.function or _Function()
            arguments = "" if function.arguments is None else function.arguments
            self._calls.add(
                fragment.index,
                str(fragment.id or ""),
                function.name or "",
                arguments if isinstance(arguments, str) else json.dumps(arguments),
                fragment.extra_content,
            )
        if delta.reasoning_content is not None:
            self._reasoning["reasoning_content"].append(delta.reasoning_content)
        if delta.reasoning:
            self._reasoning["reasoning"].append(delta.reasoning)
        for detail in delta.reasoning_details or ():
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
