"""What a host takes from the folder that it works in: notes, skills and file tools."""

import functools
import platform
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from retinue.catalog import Catalog
from retinue.catalog.notes import notes_below, read_notes
from retinue.catalog.skill_tool import skill_tool
from retinue.catalog.todo_tool import todo_write
from retinue.hosting.agents.roster import Role
from retinue.protocol import ToolCall
from retinue.protocol.names import SKILL
from retinue.settings import Settings
from retinue.tools import Provider, Tools
from retinue.tools.rules import Rules
from retinue.tools.sandbox import Shell
from retinue.web import WebFetch
from retinue.workspace import Workspace
from retinue.workspace.private import private_paths
from retinue.workspace.repository import current_branch
from retinue.workspace.workspace import protecting

# An agent has these only if its file names them, or an allow rule does.
ON_REQUEST = ("web_fetch", "todo_write")


class Project:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        stores: Iterable[Path],
        allow_private: Iterable[str],
        shell: Shell,
    ) -> None:
        self.root = settings.root
        private = (*settings.private_paths, *stores)
        self._hidden = private_paths(*private)
        self.shell = protecting(
            shell._replace(hidden=tuple(map(str, private))), self.root, settings.scripts()
        )
        self._skills = list(filter(settings.trusts_skill, catalog.list_skills()))
        self.skill_names = {skill.name for skill in self._skills}
        checklist = Tools(todo_write, safe_to_repeat=["todo_write"])
        self._on_request: list[Provider] = [WebFetch(allow_private=allow_private), checklist]
        self.tools = functools.lru_cache(maxsize=32)(self._tools)  # they keep no state, so agents share them

    def _may_read(self, rules: Rules, root: Path) -> Callable[[Path], bool]:
        return lambda path: (
            not (rules.denies_path(path, root) or rules.asks_path(path, root) or self._hidden(path))
        )

    def facts(self, rules: Rules) -> tuple[dict[str, str], Iterable[str]]:
        """Gives the platform and the project's notes, and what is wrong with the notes."""
        notes, problems = read_notes(self.root, self._may_read(rules, self.root))
        facts = {"platform": f"The platform is {platform.system()}."}
        if branch := current_branch(self.root):
            facts["platform"] += f" The git branch is {branch}."
        if notes:
            facts["notes"] = f"The project's own notes:\n\n{notes}"
        return facts, problems

    def notes_near(self, root: Path, rules: Rules) -> Callable[[ToolCall], Iterable[str]]:
        return lambda call: notes_below(root, call, self._may_read(rules, root))

    def _tools(self, root: Path, readable: tuple[Path, ...], rules: Rules, role: Role) -> Sequence[Provider]:
        tools: list[Provider] = [Workspace(root, readable=readable, hidden=self._hidden, sandbox=self.shell)]
        if self._skills:
            skill = skill_tool(self._skills, may_read=self._may_read(rules, self.root))
            tools.append(Tools(skill, safe_to_repeat=[SKILL]))
        for name, provider in zip(ON_REQUEST, self._on_request, strict=True):
            if rules.names_in_allow(name) or role.asks_for(name):
                tools.append(provider)
        return tools
