"""Every agent that a host can spawn, and what went wrong in finding them."""

import copy
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from retinue.catalog.agent import Agent, read_agent
from retinue.catalog.builtins import BUILTINS
from retinue.catalog.commands import read_command
from retinue.catalog.files import CatalogError, StrPath, absolute, markdown_files, printable_path
from retinue.catalog.models import choose_model
from retinue.catalog.places import is_projects, project_folders, user_folders
from retinue.catalog.plugins import Plugin, PluginLike, read_plugins
from retinue.catalog.skills import Skill, SkillSource, list_skills, load_skill
from retinue.tools.repair import fold_name


class Shadowed(msgspec.Struct, frozen=True, kw_only=True):
    """An agent whose name was already taken. `by` is the source of the one that keeps it."""

    name: str
    source: str
    file: Path | None
    by: str


class Problem(msgspec.Struct, frozen=True, kw_only=True):
    file: Path
    reason: str


class Catalog:
    """Reads its roots, then its plugins, then the built-ins, once, when it is made.

    A root is a `(label, path)` pair, or a path, which is then its own label. A plugin is a folder, or a
    `(name, paths)` pair of agent folders and files. `bind` makes a tool's name in the files also mean another
    tool. No file can make this raise: what cannot be read is listed in `problems`.
    """

    def __init__(
        self,
        roots: Iterable[StrPath | tuple[str, StrPath]] = (),
        *,
        plugins: Iterable[PluginLike] = (),
        builtins: bool = True,
        bind: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(roots, str | os.PathLike) or isinstance(plugins, str | os.PathLike):
            raise TypeError("roots and plugins are lists of paths; put a single path in a list")
        self.bind = dict(bind or {})
        self.is_default = False
        self._builtins = BUILTINS if builtins else ()
        self._found: list[Agent] = []
        self._problems: list[Problem] = []
        self._files_read: set[tuple[str, str]] = set()

        labelled = [
            root if isinstance(root, tuple | list) else (printable_path(Path(root)), root) for root in roots
        ]
        self.skill_sources: list[SkillSource] = []
        for label, path in labelled:
            root = absolute(path)
            self._read(root, source=label)
            self.skill_sources.append(SkillSource((root.parent / "skills",), (root.parent / "commands",)))
        self.plugins: tuple[Plugin, ...] = ()
        self._add_plugins(plugins)

    @classmethod
    def default(
        cls,
        project_root: StrPath = ".",
        *,
        plugins: Iterable[PluginLike] = (),
        bind: Mapping[str, str] | None = None,
    ) -> Self:
        """Read the project's agents, up to its repository's top, then the user's and the plugins'."""
        roots = [
            ("project", folder / name / "agents")
            for folder in project_folders(absolute(project_root))
            for name in (".retinue", ".claude")
        ]
        roots += [("user", folder / "agents") for folder in user_folders()]
        catalog = cls(roots, plugins=plugins, bind=bind)
        catalog.is_default = True
        return catalog

    def with_plugins(self, plugins: Iterable[PluginLike]) -> Self:
        """Make a copy that also has these plugins, except for any whose name it has already."""
        if not (plugins := list(plugins)):
            return self
        catalog = self._copy()
        catalog._add_plugins(plugins)  # noqa: SLF001 (its own copy)
        return catalog

    def distrusting(self, root: Path) -> Self:
        """Make a copy in which the project at `root` replaces nothing of the user's or a plugin's."""
        catalog = self._copy()
        plain = [each.file for each in self._found if each.file and not each.source.startswith("plugin:")]
        theirs = {folder for folder in {file.parent for file in plain} if is_projects(folder, root)}
        catalog._settle({file for file in plain if file.parent in theirs})  # noqa: SLF001 (its own copy)
        marked = [
            source._replace(gives_way=not source.plugin and is_projects(source.skills[0], root))
            for source in self.skill_sources
        ]
        catalog.skill_sources = sorted(marked, key=lambda source: source.gives_way)
        return catalog

    def find(self, name: str) -> Agent | None:
        return self._by_name.get(name)

    def load_skills(self, agent: Agent) -> tuple[Skill, ...]:
        """Read the agent's skills from disk. One that is unknown or unreadable raises `CatalogError`."""
        return tuple(load_skill(name, agent, self.skill_sources) for name in agent.skills)

    def list_skills(self) -> tuple[Skill, ...]:
        """Read from disk the skills that a model may choose. One that is unreadable is logged."""
        return list_skills(self.skill_sources, self.bind)

    def expand(self, prompt: str) -> str:
        """Give the text that `/name arguments` stands for, or else the prompt as it is.

        Raises `CatalogError` for a command that is ambiguous or unreadable.
        """
        command = read_command(prompt, self.skill_sources, self.bind)
        return command.text if command else prompt

    def report(
        self, *, anthropic: bool = False, agent_models: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """Give the catalog as data that is safe for JSON."""
        return {
            "agents": [_describe(agent, anthropic, agent_models or {}) for agent in self.agents],
            "shadowed": msgspec.to_builtins(list(self.shadowed), enc_hook=printable_path),
            "problems": msgspec.to_builtins(list(self.problems), enc_hook=printable_path),
        }

    def _read(self, root: Path, *, source: str, plugin: Plugin | None = None) -> None:
        for file in markdown_files(root, self._complain):
            # Roots may overlap, as when the project is the home folder. A file does not shadow itself.
            identity = (plugin.name if plugin else "", os.path.join(os.path.realpath(file.parent), file.name))
            if identity in self._files_read:
                continue
            self._files_read.add(identity)
            try:
                self._found.append(read_agent(file, source=source, plugin=plugin, bind=self.bind))
            except CatalogError as error:
                self._complain(file, str(error))

    def _add_plugins(self, plugins: Iterable[PluginLike]) -> None:
        taken = {plugin.name for plugin in self.plugins}
        found = (plugin for given in plugins for plugin in read_plugins(given, self._complain))
        for plugin in dict.fromkeys(plugin for plugin in found if plugin.name not in taken):
            self.plugins += (plugin,)
            for path in plugin.agents:
                self._read(path, source=plugin.source, plugin=plugin)
            self.skill_sources.append(SkillSource(plugin.skills, plugin.commands, plugin))
        self._settle()

    def _settle(self, giving_way: Collection[Path] = ()) -> None:
        """Gives each name to the first agent that has it. Those in `giving_way` lose to any like name."""
        rivals = {
            fold_name(name): agent
            for agent in reversed(self._found if giving_way else ())
            if agent.file not in giving_way
            for name in (agent.name, agent.name.rpartition(":")[2])
        }
        self._by_name: dict[str, Agent] = {}
        shadowed = []
        for agent in (*self._found, *self._builtins):
            keeper = rivals.get(fold_name(agent.name)) if agent.file in giving_way else None
            if (keeper := keeper or self._by_name.setdefault(agent.name, agent)) is not agent:
                shadowed.append(
                    Shadowed(name=agent.name, source=agent.source, file=agent.file, by=keeper.source)
                )
        self.agents: tuple[Agent, ...] = tuple(self._by_name.values())
        self.shadowed: tuple[Shadowed, ...] = tuple(shadowed)
        self.problems: tuple[Problem, ...] = tuple(dict.fromkeys(self._problems))

    def _copy(self) -> Self:
        catalog = copy.copy(self)
        vars(catalog).update({name: copy.copy(value) for name, value in vars(self).items()})
        return catalog

    def _complain(self, file: Path, reason: str) -> None:
        self._problems.append(Problem(file=file, reason=reason))


def _describe(agent: Agent, anthropic: bool, agent_models: Mapping[str, str]) -> dict[str, Any]:
    spec, reason = choose_model(agent.model, anthropic=anthropic, agent_models=agent_models)
    model = {"model": spec} if spec else {"inherit": True, "reason": reason}
    denied = [tool for tool in agent.disallowed if not agent.setup.never or tool in agent.setup.denied_whole]
    return {
        "name": agent.name,
        "description": agent.description,
        "source": agent.source,
        "file": agent.file and printable_path(agent.file),
        "tools": "*" if agent.tools is None else [*agent.tools, *agent.setup.only],
        "disallowed": [*denied, *agent.setup.never],
        "model": {"declared": agent.model, **model},
        "skills": list(agent.skills),
        "isolation": agent.isolation,
        "unknown_tools": list(agent.unknown_tools),
        "ignored_keys": list(agent.ignored_keys),
    }
