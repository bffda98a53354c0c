"""The options that a session keeps for when it goes on.

A transcript may come from anyone, so nothing in it may permit a tool, start a program or redirect a key.
"""

import dataclasses
import ipaddress
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from retinue.catalog import Catalog
from retinue.catalog.agent import needs_trust
from retinue.catalog.places import in_project
from retinue.cli import values
from retinue.cli.options import Options
from retinue.cli.streams import UsageError, tell
from retinue.settings.plugin_parts import read_parts


class _Remembered(msgspec.Struct, kw_only=True, rename="kebab", omit_defaults=True):
    """Of `--option` only the names are kept: a value can be a secret, or give the model a remote tool."""

    model: str | None = None
    base_url: str | None = None
    option_names: list[str] = []
    agent_model: list[str] | None = None
    price: list[str] | None = None
    context_window: int | None = None
    toolset: Literal["full", "small"] | None = None
    request_timeout: float | None = None
    outage_timeout: float | None = None
    root: str | None = None
    agents_dir: list[str] = []
    plugin: list[str] = []
    add_plugin: list[str] = []
    agent: str | None = None
    dialect: Literal["agent", "task"] | None = None
    background: bool | None = None
    deny: list[str] = []
    settings: str | None = None
    max_live: int | None = None
    max_depth: int | None = None
    max_requests: int | None = None
    max_total_tokens: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None
    max_agents: int | None = None


_OF_THE_MODEL = ("agent_model", "price", "context_window", "toolset", "request_timeout", "outage_timeout")
_PLAIN = ("model", "agent", *(name for name in _Remembered.__struct_fields__ if name.startswith("max_")))
_FOLDERS = ("agents_dir", "plugin", "add_plugin")
_MAY_BE_SECRET = re.compile(r"key|token\b|secret|password|auth|header", re.IGNORECASE)


def to_meta(options: Options) -> dict[str, Any]:
    fields = {name: getattr(options, name) for name in (*_PLAIN, *_OF_THE_MODEL, "dialect", "background")}
    fields |= {name: [*map(os.path.abspath, getattr(options, name) or ())] for name in _FOLDERS}
    remembered = _Remembered(
        base_url=options.base_url and _without_secrets(options.base_url),
        option_names=list(values.request_options(options.option)),
        root=os.path.abspath(options.root or "."),
        deny=options.deny or [],
        settings=os.path.abspath(options.settings) if options.settings else None,
        **fields,
    )
    return dict(msgspec.to_builtins(remembered))


def recall(given: Options, meta: Mapping[str, Any]) -> Options:
    """What the command line left open, from the session's `meta`."""
    try:
        stored = msgspec.convert(meta, _Remembered)
    except msgspec.ValidationError as error:
        raise UsageError(f"the session's meta is not what `retinue run` stores: {error}") from None
    if stored.settings and not given.settings:  # it may hold guards, and it may grant
        flag = shlex.join(["--settings", stored.settings])
        raise UsageError(f"the session ran under further settings: pass {flag} again, or another file")
    same_model = given.model in (None, stored.model)
    names = (*_PLAIN, *(_OF_THE_MODEL if same_model else ()))
    taken: dict[str, Any] = {name: getattr(stored, name) for name in names if getattr(given, name) is None}
    root = taken["root"] = _root(given, stored)
    taken |= _folders(given, stored, root or Path())
    if not (given.dialect or given.background):
        taken |= {"dialect": stored.dialect, "background": stored.background}
    if stored.base_url and not given.base_url and _provider(given.model) in ("", _provider(stored.model)):
        taken["base_url"] = _trusted(stored.base_url)
    if same_model and stored.option_names and not given.option:
        tell(f"retinue: --option is not stored. Give it again to keep {', '.join(stored.option_names)}.")
    still_denied = [rule for rule in stored.deny if rule not in (given.allow or ())]
    return dataclasses.replace(given, **taken, deny=[*still_denied, *(given.deny or ())])


def flags_to_repeat(options: Options, meta: Mapping[str, Any]) -> list[str]:
    """Gives the flags that `recall` would not take from `meta`, which is empty for a new session."""
    now, flags = to_meta(options), []
    kept = {key.replace("-", "_") for key in now if now[key] == (meta or now).get(key)}
    kept -= {"settings", *_FOLDERS, *(["root"] if options.trust else [])}
    if not _is_loopback(base_url := _without_secrets(options.base_url or "")):
        kept.discard("base_url")
    shown = dataclasses.replace(
        options,
        base_url=base_url or None,
        root=options.root or Path(),
        option=[each for each in options.option or () if not _MAY_BE_SECRET.search(each)],
    )
    for name, given in vars(shown).items():
        for value in () if name in kept else given if isinstance(given, list) else [given]:
            if value is True:
                flags.append(values.flag(name))
            elif value is not None and value is not False:
                flags += [
                    values.flag(name),
                    os.path.abspath(value) if isinstance(value, Path) else str(value),
                ]
    return flags


def _root(given: Options, stored: _Remembered) -> Path | None:
    if given.root or not stored.root:
        return given.root
    if given.trust and os.path.realpath(stored.root) != os.path.realpath("."):
        raise UsageError(f"the session's project is {stored.root}: to trust that one, pass it as --root")
    return Path(stored.root)


def _folders(given: Options, stored: _Remembered, root: Path) -> dict[str, list[Path]]:
    """Naming a folder outside the project trusts its agents, and only the user can do that."""
    names = [] if given.agents_dir or given.plugin else ["agents_dir", "plugin"]
    names += [] if given.add_plugin else ["add_plugin"]
    folders = {name: [*map(Path, getattr(stored, name))] for name in names}
    for name, paths in folders.items():
        catalog = Catalog(paths) if name == "agents_dir" else Catalog(plugins=paths)
        if file := next(_files_that_start_programs_unasked(catalog, root), None):
            flags = " ".join(f"{values.flag(name)} {shlex.quote(str(path))}" for path in paths)
            raise UsageError(f"the session used {file}, which starts programs: to let it, pass {flags} again")
    return folders


def _files_that_start_programs_unasked(catalog: Catalog, root: Path) -> Iterator[Path]:
    for agent in catalog.agents:
        if agent.file and (agent.setup.hooks or agent.setup.mcp_servers) and not needs_trust(agent, root):
            yield agent.file
    for part in read_parts(catalog.plugins, root, lambda warning: None):
        if (part.hooks or part.servers) and not in_project(part.file, root):
            yield part.file


def _provider(model: str | None) -> str:
    return (model or "").partition(":")[0].strip().lower()


def _without_secrets(url: str) -> str:
    scheme, separator, rest = url.strip().partition("?")[0].partition("#")[0].rpartition("://")
    return scheme + separator + rest.rpartition("@")[2]


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url if "://" in url else f"http://{url}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _trusted(url: str) -> str:
    """The key goes to the endpoint, so a file may choose only one on this machine."""
    if _without_secrets(url) == url and _is_loopback(url):
        return url
    raise UsageError(f"the session used the endpoint {url}: to send your key there, pass it as --base-url")
