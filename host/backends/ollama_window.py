"""Ollama's window, which its OpenAI and Anthropic routes enforce by silently dropping old messages."""

import re

from retinue.backends.base import BackendError
from retinue.backends.settings import ConfigurationError, variable
from retinue.protocol import Request

DEFAULT_WINDOW = 16_384
_LONGEST_USUAL_TOKEN = 4  # characters
_UNKNOWN_WINDOW = (
    "is Ollama, which on this route silently drops messages that do not fit. Use ollama:NAME, or set "
    "OLLAMA_CONTEXT_LENGTH or the option num_ctx to the server's window"
)


def chosen_window(option: object) -> int | None:
    source, given = ("num_ctx", option) if option is not None else ("OLLAMA_CONTEXT_LENGTH", None)
    if given is None and not (given := variable(source)):
        return None
    if not re.fullmatch(r"[1-9]\d{0,8}", str(given)):
        raise ConfigurationError(f"set {source} to a number of tokens, such as {DEFAULT_WINDOW}")
    return int(str(given))


def check_fits(request: Request, window: int | None) -> None:
    if window is None:
        raise BackendError(_UNKNOWN_WINDOW)
    if sum(len(each.content) for each in request.messages) > window * _LONGEST_USUAL_TOKEN:
        raise BackendError("drops messages that do not fit", kind="overflow", window=window)
