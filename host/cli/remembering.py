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
from typing import Any
from urllib.parse import urlsplit

import msgspec

from retinue.catalog import Catalog
from retinue.catalog.agent import needs_trust
from retinue.catalog.places import in_project
from retinue.cli import values
from retinue.cli.options import FIELDS, KEPT, OF_MODEL, ONCE, Options, flag, marked
from retinue.cli.streams import UsageError, warn
from retinue.settings.plugin_parts import read_parts

# Of `--option` only the names are kept: a value can be a secret, or give the model a remote tool.
_Meta = msgspec.defstruct(
    "Meta",
    [*((name, FIELDS[name].type, None) for name in marked(KEPT)), ("option_names", list[str] | None, None)],
    rename="kebab",
    omit_defaults=True,
)
_FOLDERS = ("agents_dir", "plugin", "add_plugin")
_CHOSEN_TOGETHER = (("dialect", "background"), ("agents_dir", "plugin"))
_MAY_BE_SECRET = re.compile(r"key|token\b|secret|password|auth|header", re.IGNORECASE)


def to_meta(options: Options) -> dict[str, Any]:
    option_names = list(values.request_options(options.option)) or None
    meta = _Meta(**_fit_to_show(options).given(KEPT), option_names=option_names)
    return dict(msgspec.to_builtins(meta, enc_hook=os.path.abspath))


def recall(options: Options, meta: Mapping[str, Any]) -> Options:
    """Fills in what the command line left open, from the session's `meta`."""
    try:
        stored = msgspec.structs.asdict(msgspec.convert(meta, _Meta, dec_hook=_as_path))
    except msgspec.ValidationError as error:
        raise UsageError(f"the session's meta is not what `retinue run` stores: {error}") from None
    option_names, settled = stored.pop("option_names"), set(options.given())
    settled.update(name for pair in _CHOSEN_TOGETHER if settled.intersection(pair) for name in pair)
    if options.model not in (None, stored["model"]):
        settled.update(marked(OF_MODEL))
    elif option_names and not options.option:
        warn(f"--option is not stored. Give it again to keep {', '.join(option_names)}.")
    if _provider(options.model) not in ("", _provider(stored["model"])):
        settled.add("base_url")
    taken = {name: value for name, value in stored.items() if name not in settled}
    _check_harmless(Options(**taken), options)
    still_denied = [rule for rule in stored["deny"] or () if rule not in (options.allow or ())]
    taken["deny"] = [*still_denied, *(options.deny or ())]
    return dataclasses.replace(options, **taken)


def flags_to_repeat(options: Options, meta: Mapping[str, Any]) -> Iterator[str]:
    """Gives the flags that `recall` would not take from `meta`, which is empty for a new session."""
    now, shown = to_meta(options), _fit_to_show(options)
    kept = {key.replace("-", "_") for key in now if now[key] == (meta or now).get(key)}
    kept -= {"settings", *_FOLDERS, *(["root"] if options.trust else [])}
    if not _is_loopback(shown.base_url or ""):
        kept.discard("base_url")
    for name, given in shown.given().items():
        if name in kept or name in marked(ONCE) or given is False:
            continue
        for value in given if isinstance(given, list) else [given]:
            yield flag(name)
            if value is not True:
                yield os.path.abspath(value) if isinstance(value, Path) else str(value)


def _as_path(_: type, written: str) -> Path:
    if "\0" in written:
        raise ValueError("a path holds a NUL")
    return Path(written)


def _fit_to_show(options: Options) -> Options:
    """Gives the options with the root named, and without whatever may be a secret."""
    return dataclasses.replace(
        options,
        root=options.root or Path(),
        base_url=_without_secrets(options.base_url or "") or None,
        option=[each for each in options.option or () if not _MAY_BE_SECRET.search(each)],
    )


def _check_harmless(taken: Options, given: Options) -> None:
    """Refuses to take from a session what only the user may choose."""
    if taken.settings:  # it may hold guards, and it may grant
        again = shlex.join(["--settings", str(taken.settings)])
        raise UsageError(f"the session ran under further settings: pass {again} again, or another file")
    if taken.root and given.trust and os.path.realpath(taken.root) != os.path.realpath("."):
        raise UsageError(f"the session's project is {taken.root}: to trust that one, pass it as --root")
    if (url := taken.base_url) and not (_without_secrets(url) == url and _is_loopback(url)):
        raise UsageError(
            f"the session used the endpoint {url}: to send your key there, pass it as --base-url"
        )
    for name in _FOLDERS:  # naming a folder outside the project trusts its agents
        paths = getattr(taken, name) or []
        catalog = Catalog(paths) if name == "agents_dir" else Catalog(plugins=paths)
        for file in _files_that_start_programs_unasked(catalog, given.root or taken.root or Path()):
            flags = " ".join(f"{flag(name)} {shlex.quote(str(path))}" for path in paths)
            raise UsageError(f"the session used {file}, which starts programs: to let it, pass {flags} again")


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
