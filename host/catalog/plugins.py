"""Plugins: a folder with or without a manifest, a marketplace of them, or a name with paths."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from retinue.catalog.files import (
    CatalogError,
    OnProblem,
    StrPath,
    absolute,
    list_folder,
    printable_path,
    read_text,
)
from retinue.protocol.text import one_line

PluginLike = StrPath | tuple[str, StrPath | Iterable[StrPath]]
T = TypeVar("T")

_MANIFEST = ".claude-plugin/plugin.json"
_MARKETPLACE = ".claude-plugin/marketplace.json"
_PARTS = ("agents", "commands", "skills")


class _Manifest(msgspec.Struct):
    name: str = ""
    agents: str | list[str] | None = None
    # Claude Code also takes objects for these, which must not cost the plugin its agents.
    commands: object = None
    skills: object = None
    hooks: object = None
    servers: object = msgspec.field(default=None, name="mcpServers")


class _Entry(_Manifest):
    source: object = None


class _Metadata(msgspec.Struct, rename="camel"):
    plugin_root: str = "."


class _Marketplace(msgspec.Struct):
    plugins: list[_Entry]
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


class Source(NamedTuple):
    """A file of hooks or of MCP servers, or a manifest and the JSON of those that it holds."""

    file: Path
    inline: bytes = b""


class Plugin(NamedTuple):
    name: str
    folder: Path | None
    agents: tuple[Path, ...]
    commands: tuple[Path, ...] = ()
    skills: tuple[Path, ...] = ()
    hooks: tuple[Source, ...] = ()
    servers: tuple[Source, ...] = ()

    @property
    def source(self) -> str:
        return f"plugin:{self.name}"

    def fill_in(self, text: str) -> str:
        return text.replace("${CLAUDE_PLUGIN_ROOT}", printable_path(self.folder)) if self.folder else text


def read_plugins(given: PluginLike, on_problem: OnProblem) -> list[Plugin]:
    if not isinstance(given, str | os.PathLike):
        name, named = given
        paths = tuple(map(absolute, [named] if isinstance(named, str | os.PathLike) else named))
        for path in paths:
            if not os.path.lexists(path):
                on_problem(path, f"no such folder or file for the plugin {name}")
        return [Plugin(name, None, paths)]
    folder = absolute(given)
    if not os.path.lexists(folder / _MARKETPLACE):
        return _read_folder(folder, _Entry(), on_problem)
    # A repository that is one plugin often lists itself in a marketplace of its own.
    is_plugin = os.path.lexists(folder / _MANIFEST) or os.path.isdir(folder / "agents")
    plugins = _read_folder(folder, _Entry(), on_problem) if is_plugin else []
    for source, entry in _read_marketplace(folder, on_problem):
        if source != folder or not is_plugin:
            plugins += _read_folder(source, entry, on_problem)
    return plugins


def _read_marketplace(folder: Path, on_problem: OnProblem) -> list[tuple[Path, _Entry]]:
    file = folder / _MARKETPLACE
    if (marketplace := _decode(file, _Marketplace, on_problem)) is None:
        return []
    if not marketplace.plugins:
        on_problem(file, "the marketplace lists no plugin")
    found = []
    for entry in marketplace.plugins:
        if not isinstance(entry.source, str) or "://" in entry.source:
            on_problem(
                file, f"the plugin {entry.name!r} is not in this folder: fetch it, and name its folder"
            )
            continue
        # Marketplaces write a source with or without their `pluginRoot`.
        rooted = os.path.join(marketplace.metadata.plugin_root, entry.source)
        written = rooted if os.path.isdir(folder / rooted) else entry.source
        found += [(source, entry) for source in _inside(folder, [written], "source", file, on_problem)]
    return found


def _read_folder(folder: Path, entry: _Entry, on_problem: OnProblem) -> list[Plugin]:
    if not os.path.isdir(folder):
        on_problem(folder, "no such plugin folder")
        return []
    file = folder / _MANIFEST
    manifest = _decode(file, _Manifest, on_problem) if os.path.lexists(file) else _Manifest()
    if manifest is None:
        return []
    name = one_line(manifest.name or entry.name, 256) or printable_path(folder.name)
    hooks = _sources(folder, "hooks/hooks.json", manifest.hooks or entry.hooks)
    servers = _sources(folder, ".mcp.json", manifest.servers or entry.servers)

    parts: dict[str, tuple[Path, ...]] = {}
    for part in _PARTS:
        values = [value for value in (getattr(manifest, part), getattr(entry, part)) if value is not None]
        written = [path for value in values for path in (value if isinstance(value, list) else [value])]
        if values:
            parts[part] = _inside(
                folder, written, part, file if os.path.lexists(file) else folder, on_problem
            )
        elif os.path.lexists(folder / part):
            parts[part] = (folder / part,)
    if not parts and os.path.lexists(folder / "SKILL.md"):
        parts["skills"] = (folder,)
    if not (parts or hooks or servers):
        loose = tuple(path for path in list_folder(folder, on_problem)[0] if path.stem.lower() != "readme")
        if not loose:
            on_problem(folder, "holds no agents/, commands/ or skills/ folder, and no agent file of its own")
        parts["agents"] = loose
    # Skills and commands are read when they are used, so their usual folders may appear later.
    commands = parts.get("commands", (folder / "commands",))
    # Marketplace entries that share a folder each list their own skills.
    skills = parts.get("skills", ()) + (() if entry.skills else (folder / "skills",))
    skills = tuple(dict.fromkeys(skills))
    return [Plugin(name, folder, parts.get("agents", ()), commands, skills, hooks, servers)]


def _sources(folder: Path, usual_name: str, written: object) -> tuple[Source, ...]:
    usual, manifest = folder / usual_name, folder / _MANIFEST
    sources = [Source(usual)] if os.path.lexists(usual) else []
    for each in filter(None, written if isinstance(written, list) else [written]):
        if isinstance(each, str):
            sources.append(Source(Path(os.path.normpath(folder / each))))
        else:
            sources.append(Source(manifest if manifest.exists() else folder, msgspec.json.encode(each)))
    return tuple(dict.fromkeys(sources))


def _decode(file: Path, shape: type[T], on_problem: OnProblem) -> T | None:
    try:
        return msgspec.json.decode(read_text(file), type=shape)
    except (CatalogError, msgspec.DecodeError, RecursionError) as error:
        on_problem(file, f"the manifest is unreadable: {error}")
        return None


def _inside(
    folder: Path, paths: Iterable[object], key: str, file: Path, on_problem: OnProblem
) -> tuple[Path, ...]:
    found = []
    for written in paths:
        if not isinstance(written, str):
            on_problem(file, f"`{key}` must be a path or a list of paths")
            continue
        path = Path(os.path.normpath(folder / written.replace("\\", "/")))
        if not path.is_relative_to(folder):
            on_problem(file, f"the {key} path {written!r} leaves the plugin's folder")
        elif not os.path.lexists(path):
            on_problem(file, f"the {key} path {written!r} does not exist")
        else:
            found.append(path)
    return tuple(dict.fromkeys(found))
