"""A plugin folder and its manifest."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from retinue.catalog.files import CatalogError, OnProblem, printable_path, read_text


class _Manifest(msgspec.Struct):
    name: str = ""
    agents: str | list[str] | None = None


class Plugin(NamedTuple):
    name: str
    folder: Path
    agent_paths: tuple[Path, ...]

    @property
    def source(self) -> str:
        return f"plugin:{self.name}"


def read_plugin(folder: Path, on_problem: OnProblem) -> Plugin | None:
    if not os.path.isdir(folder):
        on_problem(folder, "no such plugin folder")
        return None
    file = folder / ".claude-plugin" / "plugin.json"
    try:
        manifest = (
            msgspec.json.decode(read_text(file), type=_Manifest) if os.path.lexists(file) else _Manifest()
        )
    except (CatalogError, msgspec.DecodeError, RecursionError) as error:
        on_problem(file, f"the plugin's manifest is unreadable: {error}")
        return None

    name = " ".join(manifest.name.split()) or printable_path(folder.name)
    if manifest.agents is None:
        return Plugin(name, folder, (folder / "agents",))
    paths = []
    for written in [manifest.agents] if isinstance(manifest.agents, str) else manifest.agents:
        path = Path(os.path.normpath(folder / written.replace("\\", "/")))
        if not path.is_relative_to(folder):
            on_problem(file, f"the agents path {written!r} leaves the plugin's folder")
        elif not os.path.lexists(path):
            on_problem(file, f"the agents path {written!r} does not exist")
        else:
            paths.append(path)
    return Plugin(name, folder, tuple(dict.fromkeys(paths)))
