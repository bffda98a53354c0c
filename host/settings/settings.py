"""`Settings`: all the settings that hold in one folder."""

import json
import os
from collections.abc import Iterable
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

from retinue.catalog.agent import Agent, needs_trust
from retinue.catalog.files import real_path
from retinue.catalog.places import project_folders, user_folders
from retinue.runs.hooks import Hooks
from retinue.settings.command_hooks import CommandHooks, FolderOf
from retinue.settings.files import SettingsError, SettingsFile, read_file, read_object
from retinue.settings.hook_entries import CommandHook, read_hooks
from retinue.settings.permissions import agent_limit
from retinue.settings.trust import Trust, Wish, trust_folder
from retinue.tools.rules import Rules

_NAMES = ("settings.json", "settings.local.json")


class _AgentTerms(NamedTuple):
    """`refusal` says why the agent cannot be started."""

    limit: Rules | None = None
    hooks: tuple[CommandHook, ...] = ()
    warnings: tuple[str, ...] = ()
    refusal: str | None = None


class Settings:
    """Reads the user's and the project's files once, and raises `SettingsError` for a broken one.

    What the project restricts always binds. What it grants or runs counts only with `trust`, or if
    the user has trusted exactly that before.
    """

    def __init__(
        self, root: str | os.PathLike[str], agents: Iterable[Agent] = (), *, trust: bool = False
    ) -> None:
        self.root = real_path(Path(root))
        folders = project_folders(self.root)
        self.project = folders[-1]
        users = [folder / name for folder in user_folders() for name in _NAMES]
        homes = set(map(real_path, user_folders()))
        projects = {
            folder / kind / name: folder
            for folder in reversed(folders)
            for kind in (".claude", ".retinue")
            for name in _NAMES
            if folder / kind not in homes
        }
        self.private_paths = (*users, *projects, trust_folder())
        self._users = [read_file(path, self.root, self.project) for path in users]
        self._projects = [read_file(path, self.root, folder) for path, folder in projects.items()]
        self._agents = {agent.name: (agent, self._terms_of(agent)) for agent in agents}
        self._warnings = [warning for file in self._users + self._projects for warning in file.warnings]
        self._servers = self._read_servers()
        wishes = self._wishes()
        self._trust = Trust(self.project, wishes)
        self.trusted = trust or not wishes or self._trust.is_remembered()

    def question(self) -> str | None:
        """What to show a person before asking for their trust, if it is wanted."""
        return None if self.trusted else self._trust.summary()

    def remember_trust(self) -> None:
        """Trusts the project, now and until what it grants or runs changes."""
        self.trusted = True
        self._trust.remember()

    def warnings(self) -> list[str]:
        untrusted = (
            f"The project in {self.project} is not trusted, so its allow rules, hooks and MCP servers "
            "are off. Pass --trust, or trust=True, if you trust it."
        )
        return self._warnings + ([] if self.trusted else [untrusted])

    def rules(self) -> Rules:
        # Apart from the grants, so that an `ask` rule beats an `allow` rule, as in Claude Code.
        layers = [file.restrictions for file in self._users + self._projects]
        layers += [Rules(file.allow, root=self.root, project=file.project) for file in self._counted()]
        return reduce(or_, layers)

    def hooks(self, folder_of: FolderOf | None = None, main: str = "") -> Hooks | None:
        """For a whole tree, whose root is the agent `main`. `folder_of(run)` is where an agent works."""
        if any(file.disables_hooks for file in self._users):
            return None
        files = self._users if any(file.disables_hooks for file in self._projects) else self._counted()
        common = {str(hook): hook for file in files for hook in file.hooks}
        of_agents = {name: terms.hooks for name, (agent, terms) in self._agents.items() if self.trusts(agent)}
        of_agents[""] = of_agents.get(main, ())  # a root's run has no agent type
        return CommandHooks([*common.values()], of_agents, folder_of or (lambda _: self.root)).as_hooks()

    def mcp_servers(self) -> dict[str, Any]:
        """The entries of the project's `.mcp.json`, if it is trusted."""
        return self._servers if self.trusted else {}

    def trusts(self, agent: Agent) -> bool:
        """Whether the hooks and MCP servers in the agent's file may run."""
        return self.trusted or not needs_trust(agent, self.root)

    def limit(self, agent: Agent) -> Rules | None:
        """For `Rules.narrowed`. Raises `SettingsError` if what the file restricts cannot be read."""
        terms = self._known_terms(agent)
        if terms.refusal:
            raise SettingsError(terms.refusal)
        return terms.limit

    def warnings_of(self, agent: Agent) -> tuple[str, ...]:
        return self._known_terms(agent).warnings

    def _known_terms(self, agent: Agent) -> _AgentTerms:
        known, terms = self._agents.get(agent.name, (None, _AgentTerms()))
        return terms if known is agent else self._terms_of(agent)

    def _counted(self) -> list[SettingsFile]:
        return self._users + self._projects if self.trusted else self._users

    def _terms_of(self, agent: Agent) -> _AgentTerms:
        setup, where = agent.setup, agent.file or agent.name
        warnings: list[str] = []
        try:
            limit = agent_limit(setup, self.root, self.project, warnings.append)
            hooks = read_hooks(setup.hooks, self.project, warnings.append, setup.plugin_root, "SubagentStop")
        except ValueError as error:
            return _AgentTerms(refusal=f"{where}: {error}")
        return _AgentTerms(limit, tuple(hooks), tuple(f"{where}: {warning}." for warning in warnings))

    def _read_servers(self) -> dict[str, Any]:
        try:
            servers = read_object(self.project / ".mcp.json").get("mcpServers")
        except SettingsError as error:  # it restricts nothing, so the run can go on
            self._warnings.append(f"{error}. Its servers are left out.")
            return {}
        off = {name for file in self._users + self._projects for name in file.disabled_servers}
        return (
            {name: servers[name] for name in servers if name not in off} if isinstance(servers, dict) else {}
        )

    def _wishes(self) -> list[Wish]:
        wishes, folders = [], (self.root, self.project)
        for file in self._projects:
            wishes += [Wish(file.path, f"allows {rule}") for rule in file.allow]
            wishes += [Wish(file.path, str(hook), (*folders, file.project)) for hook in file.hooks]
        for name, entry in self._servers.items():
            wishes.append(Wish(self.project / ".mcp.json", _starts({name: entry}), folders))
        for agent, terms in self._agents.values():
            setup = agent.setup
            if (terms.hooks or setup.mcp_servers) and agent.file and needs_trust(agent, self.root):
                texts = [*map(str, terms.hooks), *([_starts(setup.mcp_servers)] if setup.mcp_servers else ())]
                wishes += [
                    Wish(agent.file, text, (*folders, setup.plugin_root or self.root)) for text in texts
                ]
        return wishes


def _starts(servers: object) -> str:
    return f"starts MCP servers: {json.dumps(servers, sort_keys=True, ensure_ascii=False)}"
