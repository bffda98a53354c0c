"""What a host takes from the folder that it works in: notes, skills and file tools."""

import platform
from collections.abc import Callable, Iterable
from pathlib import Path

from retinue.catalog import Agent, Catalog
from retinue.catalog.agent import offers
from retinue.catalog.notes import notes_below, read_notes
from retinue.catalog.skill_tool import skill_tool
from retinue.catalog.todo_tool import todo_write
from retinue.hosting.agents import wording
from retinue.protocol import ToolCall
from retinue.protocol.names import SKILL
from retinue.settings import Settings
from retinue.tools import Provider, Tools
from retinue.tools.rules import Rules
from retinue.tools.sandbox import Shell
from retinue.web import WebFetch
from retinue.workspace import Workspace
from retinue.workspace.git import current_branch
from retinue.workspace.private import private_paths
from retinue.workspace.workspace import protecting

# An agent has these only if its file names them, or an allow rule does.
ON_REQUEST = ("web_fetch", "todo_write")


def asks_for(agent: Agent | None, tool: str) -> bool:
    return agent is not None and agent.tools is not None and offers(agent, tool)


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
        self._web = WebFetch(allow_private=allow_private)

    def may_read(self, rules: Rules, root: Path | None = None) -> Callable[[Path], bool]:
        root = root or self.root
        return lambda path: (
            not (rules.denies_path(path, root) or rules.asks_path(path, root) or self._hidden(path))
        )

    def facts(self, rules: Rules) -> tuple[dict[str, str], Iterable[str]]:
        """Gives the platform and the project's notes, and what is wrong with the notes."""
        notes, problems = read_notes(self.root, self.may_read(rules))
        facts = {"platform": wording.platform(platform.system(), current_branch(self.root))}
        return facts | ({"notes": wording.notes(notes)} if notes else {}), problems

    def notes_near(self, root: Path, rules: Rules) -> Callable[[ToolCall], Iterable[str]]:
        return lambda call: notes_below(root, call, self.may_read(rules, root))

    def workspace(self, root: Path, readable: Iterable[Path]) -> Provider:
        return Workspace(root, readable=readable, hidden=self._hidden, sandbox=self.shell)

    def skills(self, rules: Rules) -> list[Provider]:
        tool = skill_tool(self._skills, may_read=self.may_read(rules)) if self._skills else None
        return [Tools(tool, safe_to_repeat=[SKILL])] if tool else []

    def on_request(self, name: str) -> Provider:
        return Tools(todo_write, safe_to_repeat=[name]) if name == "todo_write" else self._web
