"""Where the command keeps a transcript, and what it remembers there for `resume`."""

import contextlib
import dataclasses
import ipaddress
import os
import secrets
import time
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from retinue.cli.options import Options
from retinue.cli.recordings import read_recording
from retinue.cli.streams import UsageError, tell
from retinue.display.recorded import worktree_notes
from retinue.protocol.records import MessageAdded, Record, SessionOpened, SubagentSpawned
from retinue.transcript.reading import TranscriptError, payloads, read_file
from retinue.transcript.session import Session


class _Remembered(msgspec.Struct, kw_only=True, rename="kebab", omit_defaults=True):
    """Not `--allow` or `--mcp-config`: a file must not be able to permit a tool or start a program."""

    model: str | None = None
    base_url: str | None = None
    root: str | None = None
    agents_dir: list[str] = []
    plugin: list[str] = []
    dialect: Literal["agent", "task"] | None = None
    background: bool | None = None
    deny: list[str] = []
    max_live: int | None = None
    max_depth: int | None = None
    max_requests: int | None = None
    max_total_tokens: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None
    max_agents: int | None = None


_LIMITS = (
    "max_live",
    "max_depth",
    "max_requests",
    "max_total_tokens",
    "max_cost",
    "max_seconds",
    "max_agents",
)


def new_path() -> Path:
    """Under the home folder, so that no project's `git status` shows it."""
    folder = Path(os.path.expanduser("~/.retinue/sessions"))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")  # for a home folder that is itself a repository
    except OSError as error:
        raise UsageError(
            f"cannot keep a transcript in {folder} ({error.strerror}): pass --session FILE"
        ) from None
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.jsonl"


def require_file(path: Path) -> None:
    if not path.is_file():
        raise UsageError(f"{path} is not a file" if path.exists() else f"there is no transcript at {path}")


def read(path: Path) -> list[Record]:
    require_file(path)
    return read_file(path)


def has_history(records: list[Record]) -> bool:
    return any(record.type in (MessageAdded.TYPE, SubagentSpawned.TYPE) for record in records)


def tell_of_worktrees(session: Session) -> None:
    """After an interrupt no model is left to mention them."""
    with contextlib.suppress(TranscriptError):
        for note in worktree_notes(read_recording(session.path).root) if session.path else ():
            tell(note)


def to_meta(options: Options) -> dict[str, Any]:
    remembered = _Remembered(
        model=options.model,
        base_url=options.base_url and _without_secrets(options.base_url),
        root=os.path.abspath(options.root or "."),
        agents_dir=[os.path.abspath(folder) for folder in options.agents_dir or ()],
        plugin=[os.path.abspath(folder) for folder in options.plugin or ()],
        dialect=options.dialect,
        background=options.background,
        deny=options.deny or [],
        **{limit: getattr(options, limit) for limit in _LIMITS},
    )
    return dict(msgspec.to_builtins(remembered))


def recall(given: Options, records: list[Record]) -> Options:
    """What the command line left open, from the session's `meta`."""
    meta = next((p.meta for _, p in payloads(records[:1]) if isinstance(p, SessionOpened)), {})
    try:
        stored = msgspec.convert(meta, _Remembered)
    except msgspec.ValidationError as error:
        raise UsageError(f"the session's meta is not what `retinue run` stores: {error}") from None
    taken: dict[str, Any] = {
        name: getattr(stored, name) for name in ("model", *_LIMITS) if getattr(given, name) is None
    }
    if given.root is None and stored.root:
        taken["root"] = Path(stored.root)
    if not (given.agents_dir or given.plugin):
        taken |= {"agents_dir": [*map(Path, stored.agents_dir)], "plugin": [*map(Path, stored.plugin)]}
    if not (given.dialect or given.background):
        taken |= {"dialect": stored.dialect, "background": stored.background}
    if stored.base_url and not given.base_url and _provider(given.model) in ("", _provider(stored.model)):
        taken["base_url"] = _trusted(stored.base_url)
    still_denied = [rule for rule in stored.deny if rule not in (given.allow or ())]
    return dataclasses.replace(given, **taken, deny=[*still_denied, *(given.deny or ())])


def _provider(model: str | None) -> str:
    return (model or "").partition(":")[0].strip().lower()


def _without_secrets(url: str) -> str:
    scheme, separator, rest = url.strip().partition("?")[0].partition("#")[0].rpartition("://")
    return scheme + separator + rest.rpartition("@")[2]


def _trusted(url: str) -> str:
    """The key goes to the endpoint, so a file may choose only one on this machine."""
    try:
        host = urlsplit(url if "://" in url else f"http://{url}").hostname or ""
        if _without_secrets(url) == url and (host == "localhost" or ipaddress.ip_address(host).is_loopback):
            return url
    except ValueError:
        pass
    raise UsageError(f"the session used the endpoint {url}: to send your key there, pass it as --base-url")
