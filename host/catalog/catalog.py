"""Every agent that a host can spawn, and what went wrong in finding them."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec

from retinue.catalog.agent import Agent, read_agent
from retinue.catalog.builtins import BUILTINS
from retinue.catalog.files import CatalogError, markdown_files, printable_path
from retinue.catalog.models import ModelChoice, choose_model
from retinue.catalog.plugins import read_plugin
from retinue.catalog.skills import Skill, load_skill

StrPath = str | os.PathLike[str]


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

    A root is a `(label, path)` pair, or a path, which is then its own label. No file can make this
    raise: what cannot be read is listed in `problems`.
    """

    def __init__(
        self,
        roots: Iterable[StrPath | tuple[str, StrPath]] = (),
        *,
        plugins: Iterable[StrPath] = (),
        builtins: bool = True,
    ) -> None:
        if isinstance(roots, str | os.PathLike) or isinstance(plugins, str | os.PathLike):
            raise TypeError("roots and plugins are lists of paths; put a single path in a list")
        self._by_name: dict[str, Agent] = {}
        self._shadowed: list[Shadowed] = []
        self._problems: list[Problem] = []
        self._files_read: set[tuple[str, str]] = set()

        labelled = [
            root if isinstance(root, tuple | list) else (printable_path(Path(root)), root) for root in roots
        ]
        self._roots = [_absolute(path) for _, path in labelled]
        for (label, _), root in zip(labelled, self._roots, strict=True):
            self._read(root, source=label)
        self._plugins = [found for path in plugins if (found := read_plugin(_absolute(path), self._complain))]
        for plugin in self._plugins:
            for path in plugin.agent_paths:
                self._read(path, source=plugin.source, prefix=f"{plugin.name}:")
        for agent in BUILTINS if builtins else ():
            self._add(agent)

        self.agents: tuple[Agent, ...] = tuple(self._by_name.values())
        self.shadowed: tuple[Shadowed, ...] = tuple(self._shadowed)
        self.problems: tuple[Problem, ...] = tuple(dict.fromkeys(self._problems))

    @classmethod
    def default(cls, project_root: StrPath = ".", *, plugins: Iterable[StrPath] = ()) -> Self:
        """The project's agents, then the user's, then the built-ins."""
        project = Path(project_root)
        roots = [
            ("project", project / ".retinue/agents"),
            ("project", project / ".claude/agents"),
            ("user", Path("~/.retinue/agents")),
            ("user", Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude") / "agents"),
        ]
        return cls(roots, plugins=plugins)

    def find(self, name: str) -> Agent | None:
        return self._by_name.get(name)

    def resolve_model(
        self,
        agent: Agent,
        *,
        override: str | None = None,
        anthropic: bool,
        agent_models: Mapping[str, str] | None = None,
    ) -> ModelChoice:
        """`override` is the call's `model`; `anthropic`, whether the caller is on Anthropic's own API."""
        return choose_model(override or agent.model, anthropic=anthropic, agent_models=agent_models or {})

    def load_skills(self, agent: Agent) -> tuple[Skill, ...]:
        """Reads the agent's skills from disk. Raises `CatalogError` for one that is unknown or unreadable."""
        return tuple(load_skill(name, agent, self._roots, self._plugins) for name in agent.skills)

    def report(
        self, *, anthropic: bool = False, agent_models: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """The catalog as data that is safe for JSON."""
        return {
            "agents": [
                _describe(agent, self.resolve_model(agent, anthropic=anthropic, agent_models=agent_models))
                for agent in self.agents
            ],
            "shadowed": [
                {"name": lost.name, "source": lost.source, "file": _file(lost.file), "by": lost.by}
                for lost in self.shadowed
            ],
            "problems": [
                {"file": _file(problem.file), "reason": problem.reason} for problem in self.problems
            ],
        }

    def _read(self, root: Path, *, source: str, prefix: str = "") -> None:
        for file in markdown_files(root, self._complain):
            # Roots may overlap, as when the project is the home folder. A file does not shadow itself.
            identity = (prefix, os.path.join(os.path.realpath(file.parent), file.name))
            if identity in self._files_read:
                continue
            self._files_read.add(identity)
            try:
                self._add(read_agent(file, source=source, prefix=prefix))
            except CatalogError as error:
                self._complain(file, str(error))

    def _add(self, agent: Agent) -> None:
        keeper = self._by_name.setdefault(agent.name, agent)
        if keeper is not agent:
            self._shadowed.append(
                Shadowed(name=agent.name, source=agent.source, file=agent.file, by=keeper.source)
            )

    def _complain(self, file: Path, reason: str) -> None:
        self._problems.append(Problem(file=file, reason=reason))


def _absolute(path: StrPath) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _file(path: Path | None) -> str | None:
    return None if path is None else printable_path(path)


def _describe(agent: Agent, choice: ModelChoice) -> dict[str, Any]:
    model = {"inherit": True, "reason": choice.reason} if choice.inherit else {"model": choice.model}
    return {
        "name": agent.name,
        "description": agent.description,
        "source": agent.source,
        "file": _file(agent.file),
        "tools": "*" if agent.tools is None else list(agent.tools),
        "disallowed": list(agent.disallowed),
        "model": {"declared": choice.declared, **model},
        "skills": list(agent.skills),
        "isolation": agent.isolation,
        "unknown_tools": list(agent.unknown_tools),
        "ignored_keys": list(agent.ignored_keys),
    }
