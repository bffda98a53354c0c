"""Which ids, log names and blob keys every store takes."""

import re
from urllib.parse import quote, unquote

from retinue.stores.base import EVENTS, TranscriptError

ID_BYTES = 200
MAIL_KEY_BYTES = 1000

_UNSAFE = re.compile(r"^\.|[%/\\\x00-\x1f\x7f\ud800-\udfff]")
_LOG = re.compile(r"[\w-]{1,200}(/[\w-]{1,200})*", re.ASCII)
_KEY = re.compile(r"[\w-][\w.-]{0,199}", re.ASCII)


def escape(conversation: str, what: str = "a conversation's id") -> str:
    """Gives an id as text that a file name or a database column can hold."""
    if not isinstance(conversation, str):
        raise TypeError(f"{what} must be text, not {type(conversation).__name__}")
    name = _escaped(conversation)
    if not 0 < len(name.encode()) <= ID_BYTES:
        raise TranscriptError(
            f"{what} must be 1 to {ID_BYTES} bytes long, and {conversation[:40]!r} takes {len(name.encode())}"
        )
    return name


def unescape(name: str) -> str | None:
    """Gives the id that `escape` writes so, or None if there is none."""
    try:
        conversation = unquote(name, errors="surrogatepass")
        return conversation if escape(conversation) == name else None
    except (UnicodeError, TranscriptError):
        return None


def _escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: quote(found[0], "", errors="surrogatepass").replace(".", "%2E"), text)


def is_id(conversation: str) -> bool:
    return 0 < len(_escaped(conversation).encode()) <= ID_BYTES


def is_log(log: str) -> bool:
    return log in ("", EVENTS) or bool(_LOG.fullmatch(log))


def is_key(key: str) -> bool:
    return bool(_KEY.fullmatch(key))


def check_log(log: str) -> None:
    if not is_log(log):
        raise TranscriptError(f"{log[:80]!r} is not the name of a log")


def check_key(key: str) -> None:
    if not is_key(key):
        raise TranscriptError(f"{key[:80]!r} is not the key of a blob")


def mail_key(key: str) -> bytes:
    """Gives an item's key as it is stored, since a column of text cannot hold every character."""
    stored = key.encode(errors="surrogatepass")
    if len(stored) > MAIL_KEY_BYTES:
        raise TranscriptError(f"a key is at most {MAIL_KEY_BYTES} bytes long, and {key[:40]!r} is longer")
    return stored
