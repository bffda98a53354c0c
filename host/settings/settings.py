"""`Settings`: all the settings that hold in one folder."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from retinue.catalog.agent import Agent, needs_trust
from retinue.catalog.catalog import Catalog
from retinue.catalog.commands import held_back
from retinue.catalog.files import StrPath, absolute, real_path
from retinue.catalog.places import is_projects, leaves_project, project_folders, user_folders
from retinue.catalog.servers import servers_in, with_variables
from retinue.catalog.skills import Skill
from retinue.protocol import ToolCall
from retinue.protocol.text import one_line
from retinue.runs.hooks import Hooks
from retinue.settings.agent_terms import AgentTerms, read_terms, starts, wanted_by
from retinue.settings.command_hooks import CommandHooks, FolderOf
from retinue.settings.files import SettingsError, SettingsFile, read_file, read_object, reading
from retinue.settings.hook_entries import CommandHook
from retinue.settings.plugin_parts import Part, installed_plugins, read_parts
from retinue.settings.sandbox_block import under_blocks
from retinue.settings.trust import Trust, Wish, scripts_named, trust_folder
from retinue.tools.rules import Rules
from retinue.tools.sandbox import Shell
from retinue.workspace.git_programs import own_programs

_NAMES = ("settings.json", "settings.local.json")
_ANY_COMMAND = ToolCall("", "bash")
_GIT_ASKS = Rules(ask="Bash(git:*)")
_EDITS = Rules("Edit,Write")
_NOT_TRUSTED = "the project needs --trust, or trust=True"


class Settings:
    """Reads the user's files, the project's and then `file`, and raises `SettingsError` for a broken one.

    What the project restricts always binds. What it grants, runs or replaces counts only with `trust`, or if
    the user has trusted exactly that before. Without a `workspace`, only `file` and the catalog's count.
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
        self.root, self._bind = real_path(Path(root)), catalog.bind
        folders = project_folders(self.root)
        self.project = folders[-1]
        if file is not None and not os.path.exists(absolute(file)):
            raise SettingsError(f"{file}: there is no such file")
        users = [folder / name for folder in reversed(user_folders()) for name in _NAMES if workspace]
        given = [] if file is None else [absolute(file)]
        homes = set(map(real_path, user_folders()))
        projects = {
            folder / kind / name: folder
            for folder in reversed(folders)
            for kind in (".claude", ".retinue")
            for name in _NAMES
            if workspace and folder / kind not in homes
        }
        self.private_paths = (*users, *projects, *given, trust_folder())
        self._warnings: list[str] = []
        warn = self._warnings.append
        self._users = [read_file(path, self.root, self.project, warn) for path in users]
        self._projects = [read_file(path, self.root, folder, warn) for path, folder in projects.items()]
        self._given = [read_file(path, self.root, self.project, warn) for path in given]
        self._files = self._users + self._projects + self._given
        self._read_catalogs(catalog)
        self._terms = {
            id(agent): read_terms(agent, self.root, self.project, self._bind)
            for agent in {id(a): a for each in self._catalogs.values() for a in each.agents}.values()
        }
        plugins = dict.fromkeys(plugin for each in self._catalogs.values() for plugin in each.plugins)
        self._parts = list(read_parts(plugins, self.project, self._warnings.append))
        self._servers = self._read_servers() if workspace else {}
        self._git_programs = own_programs(self.root, self.project) if workspace else []
        wishes = list(self._wishes())
        self._trust = Trust(self.project, wishes)
        self.trusted = trust or not wishes or self._trust.is_remembered()

    # Trust

    @property
    def trusts_git(self) -> bool:
        """Whether git may read and check out here, which runs what the repository's configuration names."""
        return self.trusted or not self._git_programs

    def trusts(self, agent: Agent) -> bool:
        """Whether the hooks, MCP servers and memory in the agent's file count."""
        return self.trusted or not needs_trust(agent, self.root)

    def trusts_skill(self, skill: Skill) -> bool:
        """Whether a skill may be read. By a link, a project could send any Markdown file to a model."""
        return self.trusted or not leaves_project(skill.file, self.root)

    def question(self) -> str | None:
        """Gives what to show a person before asking for their trust, or None if it is not needed."""
        return None if self.trusted else self._trust.summary()

    def remember_trust(self) -> None:
        """Trusts the project, now and until what it grants or runs changes."""
        self.trusted = True
        self._trust.remember()

    def warnings(self) -> list[str]:
        warnings = list(self._warnings)
        if not self.trusted:
            warnings.append(
                f"The project in {self.project} is not trusted, so what it grants, runs or replaces is off, "
                "and calls that its hooks would check ask. Pass --trust, or trust=True, if you trust it."
            )
        if not self.trusts_git:
            warnings.append(
                f"The git folder of {self.project} names a program, so git commands ask and no agent is "
                f"isolated until you trust the project: {one_line(', '.join(self._git_programs), 300)}"
            )
        return warnings

    # What holds

    @property
    def catalog(self) -> Catalog:
        """Gives the catalog with the enabled plugins, in the order that the project's trust allows."""
        return self._catalogs[self.trusted]

    @property
    def model(self) -> str:
        """Gives the model's spec, or "" if no file that counts has one. A bare name is one of Claude's."""
        name = next(filter(None, (file.keys.model.strip() for file in reversed(self._counted()))), "default")
        name = name.removesuffix("[1m]")
        return "" if name == "default" else name if ":" in name else f"anthropic:{name}"

    def given_rules(self, allow: Iterable[str], deny: Iterable[str]) -> Rules:
        """Reads the application's own rules in the way that those of the files are read."""
        return Rules(allow, deny, root=self.root, project=self.project).binding(self._bind)

    def rules(self, given: Rules | None = None) -> Rules:
        """Gives the rules of the files, together with the application's own."""
        # Apart from the grants, so that an `ask` rule beats an `allow` rule, as in Claude Code.
        layers = [file.restrictions for file in self._files]
        layers += [Rules(file.allow, root=self.root, project=file.project) for file in self._counted()]
        modes = [file.mode for file in self._files if file in self._counted() or file.mode != "acceptedits"]
        if next(filter(None, reversed(modes)), "") == "acceptedits":
            layers.append(_EDITS)
        rules = reduce(or_, layers, given or Rules()).binding(self._bind)
        # Whoever allows every command has allowed the repository's programs too.
        return rules if self.trusts_git or rules.judge(_ANY_COMMAND).verdict == "allow" else rules | _GIT_ASKS

    def shell(self, given: Shell) -> Shell:
        """Gives the terms on which commands run."""
        blocks = [file.sandbox for file in self._files], [file.sandbox for file in self._counted()]
        return under_blocks(given, *blocks)._replace(variables=self._variables())

    def scripts(self) -> Iterator[Path]:
        """Gives the scripts that a hook or an MCP server names, whether or not it is trusted."""
        return (script for wish in self._programs() for script in scripts_named(wish))

    def hooks(
        self, folder_of: FolderOf | None = None, main: str = "", passed: Sequence[str] = ()
    ) -> Hooks | None:
        """Makes the hooks of a tree whose root is the agent `main`. An agent works in `folder_of(run)`.

        The hooks get the variables that are `passed`, although those look like secrets.
        """
        of_agents: dict[str, list[CommandHook]] = {}
        hooks = [hook for file in self._given if not file.keys.disable_all_hooks for hook in file.hooks]
        if not any(file.keys.disable_all_hooks for file in self._users + self._given):
            hooks += [hook for file in self._users for hook in file.hooks]
            hooks += [hook for part in self._parts if self._is_users(part) for hook in part.hooks]
            if not any(file.keys.disable_all_hooks for file in self._projects):
                theirs = [hook for file in self._projects for hook in file.hooks]
                theirs += [hook for part in self._parts if self._is_projects(part) for hook in part.hooks]
                hooks += theirs if self.trusted else _absent(theirs)
            for agent in self.catalog.agents:
                own = self._known_terms(agent).hooks
                of_agents[agent.name] = list(own) if self.trusts(agent) else _absent(own)
        # A root's run has no agent type, and its end is a `Stop`.
        of_agents[""] = [
            hook._replace(event="Stop", matcher="") if hook.event == "SubagentStop" else hook
            for hook in of_agents.get(main, ())
        ]
        common: dict[object, CommandHook] = {}
        for hook in hooks:
            common.setdefault((str(hook), hook.plugin), hook)
        shell = Shell(passed=tuple(passed), variables=self._variables())
        return CommandHooks(
            [*common.values()], of_agents, folder_of or (lambda _: self.root), shell
        ).as_hooks()

    def mcp_servers(self) -> dict[str, Any]:
        """Gives the entries of the plugins' `.mcp.json` and the project's, as far as they are trusted."""
        parts = (p for p in self._parts if self._is_users(p) or (self.trusted and self._is_projects(p)))
        servers = {name: entry for part in parts for name, entry in part.servers.items()}
        servers |= self._servers if self.trusted else {}
        return {name: with_variables(entry, self._variables()) for name, entry in servers.items()}

    def limit(self, agent: Agent) -> Rules | None:
        """Gives the rules that an agent's file holds it to. Unreadable ones raise `SettingsError`."""
        terms = self._known_terms(agent)
        if terms.refusal:
            raise SettingsError(terms.refusal)
        return terms.limit

    def warnings_of(self, agent: Agent) -> tuple[str, ...]:
        return self._known_terms(agent).warnings

    def _known_terms(self, agent: Agent) -> AgentTerms:
        if agent.file is None:
            return AgentTerms()
        return self._terms.get(id(agent)) or read_terms(agent, self.root, self.project, self._bind)

    def _counted(self) -> list[SettingsFile]:
        """Lists the files whose grants count, with the weakest first."""
        return self._files if self.trusted else self._users + self._given

    def _variables(self) -> dict[str, str]:
        return {name: value for file in self._counted() for name, value in file.variables.items()}

    def _is_users(self, part: Part) -> bool:
        return part.plugin in self.catalog.plugins and not self._is_projects(part)

    def _is_projects(self, part: Part) -> bool:
        """Whether the project holds the plugin, or it alone enables it."""
        return part.plugin in self._catalogs[True].plugins and (
            is_projects(part.file, self.root) or part.plugin not in self._catalogs[False].plugins
        )

    # Reading

    def _read_catalogs(self, catalog: Catalog) -> None:
        """Makes two catalogs: one for when the project is trusted, and one for when it is not."""
        trusted, own = _enabled(self._files), _enabled(self._users + self._given)
        wanted = sorted({*trusted, *own})
        folders = (
            installed_plugins(self.project, self._warnings.append) if wanted and catalog.is_default else {}
        )
        if missing := ", ".join(name for name in wanted if name not in folders):
            why = "Claude Code has not installed them" if catalog.is_default else "other folders were named"
            self._warnings.append(f"These in enabledPlugins are left out, since {why}: {missing}.")
        self._switched = {name for name in folders if (name in trusted) != (name in own)}
        full = catalog.with_plugins(folders[name] for name in trusted if name in folders)
        users = (
            catalog.with_plugins(folders[name] for name in own if name in folders) if self._switched else full
        )
        self._catalogs = {True: full, False: users.distrusting(self.root)}

    def _read_servers(self) -> dict[str, Any]:
        try:
            with reading(file := self.project / ".mcp.json", self._warnings.append):
                servers = servers_in(document) if (document := read_object(file)) else {}
        except SettingsError as error:  # it restricts nothing, so the run can go on
            self._warnings.append(f"{error}. Its servers are left out.")
            return {}
        off = {name for each in self._files for name in each.keys.disabled_mcpjson_servers}
        return {name: servers[name] for name in servers if name not in off}

    def _programs(self) -> Iterator[Wish]:
        """Lists all that any file would have run, be it the user's or the project's."""
        folders = (self.root, self.project)
        for file in self._files:
            hooks = (hook for hook in file.hooks if not hook.absent)
            yield from (Wish(file.path, str(hook), (*folders, file.project)) for hook in hooks)
        for name, entry in self._servers.items():
            yield Wish(self.project / ".mcp.json", starts({name: entry}), folders)
        for plugin, path, listed, servers in self._parts:
            texts = [str(hook) for hook in listed if not hook.absent] + ([starts(servers)] if servers else [])
            yield from (Wish(path, text, (*folders, plugin.folder or self.root)) for text in texts)
        for agent in self._catalogs[True].agents:
            places = (*folders, agent.setup.plugin_root or self.root)
            if agent.file:
                yield from (
                    Wish(agent.file, text, places) for text in wanted_by(agent, self._known_terms(agent))
                )

    def _wishes(self) -> Iterator[Wish]:
        full, careful = self._catalogs[True], self._catalogs[False]
        for file in self._projects:
            texts = [f"allows {rule}" for rule in file.allow]
            texts += ["allows Edit", "allows Write"] if file.mode == "acceptedits" else []
            texts += [f"sets {name}={value}" for name, value in file.variables.items()]
            texts += [f"chooses the model {file.keys.model}"] if file.keys.model else []
            for name, is_on in sorted(file.keys.enabled_plugins.items()):
                if name in self._switched:
                    texts.append(f"turns {'on' if is_on else 'off'} the plugin {name}")
            yield from (Wish(file.path, text) for text in (*texts, *file.sandbox.wishes()))
        theirs = {self.project / ".mcp.json", *(file.path for file in self._projects)}
        theirs |= {part.file for part in self._parts if is_projects(part.file, self.root)}
        theirs |= {a.file for a in full.agents if a.file and needs_trust(a, self.root)}
        yield from (wish for wish in self._programs() if wish.file in theirs)
        in_use = {agent.file for agent in full.agents}
        for lost in careful.shadowed:
            if lost.file and lost.file in in_use:
                yield Wish(lost.file, f"replaces the agent {lost.name} of {lost.by}")
        yield from (
            Wish(file, f"replaces the command or skill {name}")
            for name, file in held_back(careful.skill_sources)
        )
        for _, skill in (each for source in full.skill_sources for each in source.skill_files()):
            if leaves_project(skill, self.root):
                yield Wish(skill, f"is a link to {real_path(skill)}")
        for program in self._git_programs:
            yield Wish(self.project / ".git", f"has git run: {program}", (self.root, self.project))


def _enabled(files: Iterable[SettingsFile]) -> list[str]:
    switches = {name: is_on for file in files for name, is_on in file.keys.enabled_plugins.items()}
    return [name for name, is_on in switches.items() if is_on]


def _absent(hooks: Iterable[CommandHook]) -> list[CommandHook]:
    """Marks untrusted hooks as unable to run, so that the calls which they would have checked ask instead."""
    return [hook._replace(absent=hook.absent or _NOT_TRUSTED) for hook in hooks if hook.event == "PreToolUse"]
