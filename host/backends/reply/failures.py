"""What a provider's error means for the next attempt."""

import contextlib
import json
import math
import re
import time
from collections.abc import Mapping
from datetime import UTC

from retinue.backends.base import Kind, Refused

_OVERFLOW = re.compile(
    "|".join(
        (
            r"context_length_exceeded",  # OpenAI
            r"request too large for .{0,200}tokens per min",  # OpenAI: a 429 that no wait cures
            r"prompt is too long|exceed context limit",  # Anthropic
            r"exceed_context_size_error|context size has been exceeded",  # llama.cpp
            r"maximum context length|maximum model length|context length is only",  # vLLM
            r"prompt too long",  # Ollama
            r"(exceeds?|exceeded|longer than) .{0,40}context (length|window|size)",
            r"input token count .{0,40}exceeds the maximum",  # Gemini
            r"reduce the length of the messages",  # Groq
            r"maximum prompt length",  # xAI
            r"input is too long|input tokens exceeded|too many input tokens",  # Bedrock
            r"maximum allowed input length|exceeded model token limit",  # OpenRouter, Kimi
            r"token count of \d+ exceeds the limit|context_window_exceeded",  # Copilot, Z.AI
        )
    ),
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r"(?:context (?:length|window|size|limit)|(?:maximum|allowed) (?:model|prompt|input) length"
    r"|tokens allowed|token limit|limit of)"
    r"(?: is only| is| of|:)? \(?(\d[\d,]{2,10})(?![\d,]| \+)"
    r"|> (\d{3,9})\b|(\d{3,9}) maximum context",
    re.IGNORECASE,
)
_POLICY = re.compile(r'"code": "(invalid_prompt|\w*_policy\w*|content_filter|data_residency_mismatch)"')
# By code, not by wording: some providers speak of a quota when they mean a limit for each minute.
_NO_QUOTA = re.compile(r"insufficient_quota|billing_hard_limit_reached|billing_error|spend_limit_reached")
_SEARCHED_CHARACTERS = 4096
# What an error in mid-stream would have had as its status, by its type or its code.
_STATUSES = {
    429: re.compile(r'rate_limit|"code": "?429|[tT]hrottlingException'),
    503: re.compile(r'"(type|code)": "(\w*overloaded\w*|[sS]erviceUnavailableException|slow_down)"'),
    400: re.compile(
        r'"(type|code)": "(invalid_\w+|\w*image\w*|(authentication|permission|not_found)_error'
        r'|[vV]alidationException)"'
    ),
}
_UNAVAILABLE = (429, 503, 529)


def refused(
    message: str, status: int | None, body: object, headers: Mapping[str, str] | None = None
) -> Refused:
    """Makes the error for a refusal. `status` is `None` for one inside a stream that began well."""
    text = json.dumps(body, default=str)[:_SEARCHED_CHARACTERS]
    status = status or _status_within(body) or next((n for n in _STATUSES if _STATUSES[n].search(text)), None)
    kind = _classify(status, text)
    return Refused(
        message,
        status,
        body,
        kind=kind,
        retry_after=_retry_after(headers or {}),
        window=_window(body) if kind == "overflow" else None,
        down=True if status in _UNAVAILABLE else None,
    )


def reported(body: object) -> Refused:
    """Makes the error for one that the server sent with the status 200."""
    return refused(f"failed mid-answer: {explanation(body)}", None, body)


def _classify(status: int | None, text: str) -> Kind:
    if _NO_QUOTA.search(text) or _POLICY.search(text):
        return "permanent"
    if status == 413 or _OVERFLOW.search(text):
        return "overflow"
    if status == 429:
        return "rate-limit"
    return "transient" if status is None or status in (408, 409) or status >= 500 else "permanent"


def _window(body: object) -> int | None:
    """Gives the limit in tokens that an overflow error names."""
    found = _WINDOW.search(explanation(body)[:_SEARCHED_CHARACTERS])
    return int(next(filter(None, found.groups())).replace(",", "")) if found else None


def explanation(body: object) -> str:
    """Finds the sentence in an error body, wherever this server puts it."""
    if isinstance(body, list) and body:
        return explanation(body[0])
    if isinstance(body, dict):
        for key in ("error", "message", "detail"):
            if body.get(key):
                return explanation(body[key]) + _upstream(body.get("metadata"))
    return str(body or "no reason given")


def _upstream(metadata: object) -> str:
    """Adds the cause, which OpenRouter keeps beside its bare "Provider returned error"."""
    if not isinstance(metadata, dict) or not (raw := metadata.get("raw")):
        return ""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        raw = json.loads(raw)
    return f" ({metadata.get('provider_name') or 'upstream'}: {explanation(raw)})"


def _status_within(body: object) -> int | None:
    """Reads the status from the error's code, where a gateway puts it once it has answered 200."""
    error = body.get("error", body) if isinstance(body, dict) else None
    code = error.get("code") if isinstance(error, dict) else None
    return code if isinstance(code, int) and 400 <= code < 600 else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Gives the seconds to wait, from a header in milliseconds, in seconds, or with a date."""
    from email.utils import parsedate_to_datetime

    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers.get(name, "")) * scale
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    try:
        date = parsedate_to_datetime(headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return None
    return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), 0.0)
