"""Finding installed plugins, and reading the hooks and MCP servers that plugins bring."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from retinue.catalog.files import real_path
from retinue.catalog.places import claude_folder
from retinue.catalog.plugins import Plugin, Source
from retinue.catalog.servers import servers_in, with_variables
from retinue.settings.files import SettingsError, read_object, reading
from retinue.settings.hook_entries import CommandHook, read_hooks
from retinue.settings.permissions import Warn


class Part(NamedTuple):
    """The hooks or the servers in one file of a plugin."""

    plugin: Plugin
    file: Path
    hooks: list[CommandHook]
    servers: dict[str, Any]


def read_parts(plugins: Iterable[Plugin], project: Path, warn: Warn) -> Iterator[Part]:
    """Reads them all. An unreadable file draws a warning, since the rest of its plugin loads without it."""
    for plugin in plugins:
        for source in (*plugin.hooks, *plugin.servers):
            try:
                with reading(source.file, warn) as warn_of_file:
                    yield _read_part(plugin, source, project, warn_of_file)
            except SettingsError as error:
                warn(f"{error}. Nothing in it runs.")


def _read_part(plugin: Plugin, source: Source, project: Path, warn: Warn) -> Part:
    if not os.path.lexists(source.file):
        raise ValueError("there is no such file")
    written = msgspec.json.decode(source.inline) if source.inline else read_object(source.file)
    if source in plugin.hooks:
        if isinstance(written, dict):  # the events stand under `hooks`, or else by themselves
            written = written.get("hooks", {key: written[key] for key in written if key != "description"})
        return Part(plugin, source.file, read_hooks(written, project, warn, plugin.folder), {})
    variables = {"CLAUDE_PLUGIN_ROOT": str(plugin.folder), "CLAUDE_PROJECT_DIR": str(project)}
    servers = {
        f"plugin_{plugin.name}_{name}": with_variables(entry, variables)
        for name, entry in servers_in(written).items()
    }
    return Part(plugin, source.file, [], servers)


class _Install(msgspec.Struct, rename="camel"):
    install_path: str = ""
    project_path: str = ""


class _Installed(msgspec.Struct):
    plugins: dict[str, list[_Install] | _Install] = {}


def installed_plugins(project: Path, warn: Warn) -> dict[str, Path]:
    """Gives the folders of the plugins that Claude Code has installed, by `name@marketplace`."""
    try:
        with reading(file := claude_folder() / "plugins/installed_plugins.json", warn):
            listed = msgspec.convert(read_object(file), _Installed).plugins
            best = {name: _best(each, project) for name, each in listed.items()}
    except SettingsError as error:
        warn(f"{error}.")
        return {}
    return {name: Path(path) for name, path in best.items() if path}


def _best(installs: list[_Install] | _Install, project: Path) -> str:
    """Gives the folder of the project's own install, or else of the user's, or else of another project's."""

    def rank(install: _Install) -> int:
        return 1 if not install.project_path else 0 if real_path(Path(install.project_path)) == project else 2

    ranked = sorted(installs if isinstance(installs, list) else [installs], key=rank)
    return next((each.install_path for each in ranked if each.install_path), "")
