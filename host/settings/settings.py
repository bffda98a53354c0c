"""`Settings`: all the settings that hold in one folder."""

import os
from collections.abc import Iterable
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from retinue.catalog.agent import Agent, needs_trust
from retinue.catalog.catalog import Catalog
from retinue.catalog.files import StrPath, absolute, real_path
from retinue.catalog.places import in_project, leaves_project, project_folders, user_folders
from retinue.catalog.skills import Skill
from retinue.protocol import ToolCall
from retinue.protocol.text import one_line
from retinue.runs.hooks import Hooks
from retinue.settings.agent_terms import AgentTerms, read_terms, starts, wanted_by
from retinue.settings.command_hooks import CommandHooks, FolderOf
from retinue.settings.files import SettingsError, SettingsFile, read_file, read_object
from retinue.settings.plugin_hooks import read_plugin_hooks
from retinue.settings.trust import Trust, Wish, trust_folder
from retinue.tools.rules import Rules
from retinue.workspace.git_programs import own_programs

_NAMES = ("settings.json", "settings.local.json")
_ANY_COMMAND = ToolCall("", "bash")
_GIT_ASKS = Rules(ask="Bash(git:*)")


class Settings:
    """Reads the user's and the project's files once, and raises `SettingsError` for a broken one.

    What the project restricts always binds. What it grants or runs counts only with `trust`, or if
    the user has trusted exactly that before. Without a `workspace`, only the catalog's files count.
    """

    def __init__(
        self,
        root: StrPath,
        catalog: Catalog,
        *,
        trust: bool = False,
        workspace: bool = True,
        file: StrPath | None = None,
    ) -> None:
        self.catalog = catalog
        self.root, self._bind = real_path(Path(root)), catalog.bind
        folders = project_folders(self.root)
        self.project = folders[-1]
        users = [folder / name for folder in user_folders() for name in _NAMES if workspace]
        if file is not None:
            if not os.path.exists(file):
                raise SettingsError(f"{file}: there is no such file")
            users.append(absolute(file))
        homes = set(map(real_path, user_folders()))
        projects = {
            folder / kind / name: folder
            for folder in reversed(folders)
            for kind in (".claude", ".retinue")
            for name in _NAMES
            if workspace and folder / kind not in homes
        }
        self.private_paths = (*users, *projects, trust_folder())
        self._users = [read_file(path, self.root, self.project) for path in users]
        self._projects = [read_file(path, self.root, folder) for path, folder in projects.items()]
        self._agents = {
            agent.name: (agent, read_terms(agent, self.root, self.project, self._bind))
            for agent in catalog.agents
        }
        self._warnings = [warning for file in self._users + self._projects for warning in file.warnings]
        self._plugin_hooks = read_plugin_hooks(catalog.plugins, self.project, self._warnings.append)
        self._servers = self._read_servers() if workspace else {}
        self._git_programs = own_programs(self.project) if workspace else []
        skills = (file for shelf in catalog.shelves for _, file in shelf.skill_files())
        self._linked_skills = [file for file in skills if leaves_project(file, self.root)]
        wishes = self._wishes()
        self._trust = Trust(self.project, wishes)
        self.trusted = trust or not wishes or self._trust.is_remembered()

    @property
    def trusts_git(self) -> bool:
        """Whether git may read and check out here, which runs what the repository's configuration names."""
        return self.trusted or not self._git_programs

    def question(self) -> str | None:
        """What to show a person before asking for their trust, if it is wanted."""
        return None if self.trusted else self._trust.summary()

    def remember_trust(self) -> None:
        """Trusts the project, now and until what it grants or runs changes."""
        self.trusted = True
        self._trust.remember()

    def warnings(self) -> list[str]:
        untrusted = (
            f"The project in {self.project} is not trusted, so its allow rules, hooks, MCP servers, "
            "memories and linked skills are off. Pass --trust, or trust=True, if you trust it."
        )
        git = (
            f"The git folder of {self.project} names a program, so git commands ask and no agent is "
            f"isolated until you trust the project: {one_line(', '.join(self._git_programs), 300)}"
        )
        return self._warnings + [untrusted] * (not self.trusted) + [git] * (not self.trusts_git)

    def given_rules(self, allow: Iterable[str], deny: Iterable[str]) -> Rules:
        """The application's own, read as those of the files are."""
        return Rules(allow, deny, root=self.root, project=self.project).binding(self._bind)

    def rules(self, given: Rules | None = None) -> Rules:
        """Those of the files, together with the application's own."""
        # Apart from the grants, so that an `ask` rule beats an `allow` rule, as in Claude Code.
        layers = [file.restrictions for file in self._users + self._projects]
        layers += [Rules(file.allow, root=self.root, project=file.project) for file in self._counted()]
        rules = reduce(or_, layers, given or Rules()).binding(self._bind)
        # Whoever allows every command has allowed the repository's programs too.
        return rules if self.trusts_git or rules.judge(_ANY_COMMAND).verdict == "allow" else rules | _GIT_ASKS

    def hooks(self, folder_of: FolderOf | None = None, main: str = "") -> Hooks | None:
        """For a whole tree, whose root is the agent `main`. `folder_of(run)` is where an agent works."""
        if any(file.disables_hooks for file in self._users):
            return None
        own_too = self.trusted and not any(file.disables_hooks for file in self._projects)
        files = self._users + self._projects * own_too
        hooks = [hook for file in files for hook in file.hooks]
        hooks += [hook for file, hook in self._plugin_hooks if own_too or not in_project(file, self.root)]
        common = {(str(hook), hook.plugin): hook for hook in hooks}
        of_agents = {name: terms.hooks for name, (agent, terms) in self._agents.items() if self.trusts(agent)}
        of_agents[""] = of_agents.get(main, ())  # a root's run has no agent type
        return CommandHooks([*common.values()], of_agents, folder_of or (lambda _: self.root)).as_hooks()

    def mcp_servers(self) -> dict[str, Any]:
        """The entries of the project's `.mcp.json`, if it is trusted."""
        return self._servers if self.trusted else {}

    def trusts(self, agent: Agent) -> bool:
        """Whether the hooks, MCP servers and memory in the agent's file count."""
        return self.trusted or not needs_trust(agent, self.root)

    def trusts_skill(self, skill: Skill) -> bool:
        """By a link, a project could have any Markdown file of the user's sent to a model."""
        return self.trusted or not leaves_project(skill.file, self.root)

    def limit(self, agent: Agent) -> Rules | None:
        """For `Rules.narrowed`. Raises `SettingsError` if what the file restricts cannot be read."""
        terms = self._known_terms(agent)
        if terms.refusal:
            raise SettingsError(terms.refusal)
        return terms.limit

    def warnings_of(self, agent: Agent) -> tuple[str, ...]:
        return self._known_terms(agent).warnings

    def _known_terms(self, agent: Agent) -> AgentTerms:
        if agent.file is None:
            return AgentTerms()
        known, terms = self._agents.get(agent.name, (None, AgentTerms()))
        return terms if known is agent else read_terms(agent, self.root, self.project, self._bind)

    def _counted(self) -> list[SettingsFile]:
        return self._users + self._projects if self.trusted else self._users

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
            wishes.append(Wish(self.project / ".mcp.json", starts({name: entry}), folders))
        for path, hook in self._plugin_hooks:
            if in_project(path, self.root):
                wishes.append(Wish(path, str(hook), (*folders, hook.plugin or self.root)))
        for agent, terms in self._agents.values():
            if (wanted := list(wanted_by(agent, terms))) and agent.file and needs_trust(agent, self.root):
                places = (*folders, agent.setup.plugin_root or self.root)
                wishes += [Wish(agent.file, text, places) for text in wanted]
        wishes += [Wish(file, f"is a link to {real_path(file)}") for file in self._linked_skills]
        git_folder = self.project / ".git"
        return wishes + [Wish(git_folder, f"has git run: {each}", folders) for each in self._git_programs]
