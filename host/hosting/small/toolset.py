"""`toolset="small"`: an agent's tools cut down to what a model of a few billion parameters can use.

A short call is expanded into the full one first, so rules and hooks see the real call.
"""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from retinue.catalog import DEFAULT_AGENT, Agent
from retinue.hosting.small import wording
from retinue.hosting.small.circles import is_circling, last_words
from retinue.hosting.small.view import shorten
from retinue.hosting.small.wording import BACKGROUND
from retinue.protocol import Message, ToolCall, ToolResult, ToolSpec
from retinue.protocol.names import AGENT, TYPE_KEYS
from retinue.protocol.text import json_object, one_line
from retinue.tools import Provider
from retinue.tools.base import expanded
from retinue.tools.repair import match_name

# In first place, `ask_parent` is called for everything.
_FOR_WORK = ("read_file", "grep", "write_file", "edit_file", "bash", "ask_parent")
_FOR_AGENTS = ("agent", "send_message", BACKGROUND)
_FOR_TASKS = ("task", "task_answer", "task_wait")
_REPLACED = {*wording.TOOLS, "list_files", "glob", "multi_edit", "task_stop", "ask_user", "skill"}
_TYPE_KEYS = {**TYPE_KEYS, BACKGROUND: TYPE_KEYS[AGENT]}
_PLACEHOLDER_FOLDER = re.compile(r"\A/path/to(/(your|the|my))?(/project)?(?=/|\Z)")
_LABEL_CHARACTERS = 60
_DEEPEST_PATH = 32
_CONTEXT_LINES = 2
_DESCRIPTION_CHARACTERS = 80


class SmallTools:
    """Lets a parent only delegate and a child only work, since such a model muddles the two.

    A parent chooses between `agents`, of whose built-ins it is shown only the default. The tools of
    `theirs`, the application's providers, pass through as they are, whatever their names.
    """

    def __init__(
        self,
        inner: Provider,
        *,
        is_child: bool,
        root: Path,
        agents: Sequence[Agent] = (),
        theirs: Sequence[Provider] = (),
    ) -> None:
        self._inner, self._is_child, self._root = inner, is_child, root
        shown = (each for each in agents if not each.builtin or each.name == DEFAULT_AGENT)
        self._agents = {each.name: each.description for each in shown} or {DEFAULT_AGENT: ""}
        self._theirs, self._their_names = theirs, set[str]()
        self._has_jobs = self._has_agent_tool = False

    async def tools_for_llm(self) -> list[ToolSpec]:
        tools = await self._inner.tools_for_llm()
        self._their_names = {tool.name for each in self._theirs for tool in await each.tools_for_llm()}
        ours = {tool.name: tool for tool in tools if tool.name not in self._their_names}
        self._has_jobs = self._is_child and "read_file" in ours
        self._has_agent_tool = "agent" in ours
        if self._is_child or not ours.keys() & _TYPE_KEYS.keys():
            names: tuple[str, ...] = _FOR_WORK
        elif "agent" in ours:
            # A tool of its own, because such a model sets an optional flag at random.
            names, ours[BACKGROUND] = _FOR_AGENTS, replace(ours["agent"], name=BACKGROUND)
        else:
            names = _FOR_TASKS
        others = [tool for tool in tools if tool.name in self._their_names or tool.name not in _REPLACED]
        return [*others, *(self._short(ours[name]) for name in names if name in ours)]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> Sequence[ToolResult]:
        """Takes calls that have been expanded."""
        return await self._inner.execute_tool_calls(calls)

    def expand(self, call: ToolCall) -> ToolCall:
        return expanded(self._inner, self._in_full(call))

    def _in_full(self, call: ToolCall) -> ToolCall:
        """Gives the full call that a short one stands for. A malformed one is left for its tool to refuse."""
        given = json_object(call.arguments) if call.name in wording.TOOLS else None
        if given is None or call.name in self._their_names:
            return call
        name, arguments = call.name, dict(given)
        if name == BACKGROUND:
            name, arguments["run_in_background"] = "agent", True
        if name in _TYPE_KEYS and isinstance(prompt := arguments.get("prompt"), str):
            default = DEFAULT_AGENT if DEFAULT_AGENT in self._agents else next(iter(self._agents))
            arguments.setdefault(_TYPE_KEYS[name], default)
            arguments.setdefault(
                "description" if name == "agent" else "label", one_line(prompt, _LABEL_CHARACTERS)
            )
        for key in {"to", "agent-id"} & arguments.keys():
            arguments[key] = self._agent_id(str(arguments[key]))
        if isinstance(path := arguments.get("path"), str):
            arguments["path"] = path = self._from_root(path, exists=name != "write_file")
            if name == "read_file" and os.path.isdir(self._root / path):
                name, arguments = "list_files", {"path": path}
            elif name == "grep" and os.path.isfile(self._root / path):
                arguments.setdefault("context", _CONTEXT_LINES)  # or the model stops at the matching line
        if (name, arguments) == (call.name, given):
            return call
        return replace(call, name=name, arguments=json.dumps(arguments, ensure_ascii=False))

    def shorten(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        """Gives the conversation as the small model reads it."""
        return shorten(
            messages, self._their_names, has_jobs=self._has_jobs, has_agent_tool=self._has_agent_tool
        )

    def giving_up(self, messages: Sequence[Message]) -> str | None:
        """Gives the last words of a parent whose newest calls would only go round in a circle."""
        return last_words(messages) if is_circling(self.shorten(messages)) else None

    def _agent_id(self, written: str) -> str:
        """Mends an id. For `general-purpose-1` such a model writes `agent_general_purpose_1`, or `1`."""
        stem = written.strip().rstrip("0123456789")
        number, stem = written.strip()[len(stem) :], stem.rstrip("-_ ")
        stem = stem if match_name(stem, self._agents) else re.sub(r"(?i)^agent[-_ ]*", "", stem)
        only = next(iter(self._agents)) if len(self._agents) == 1 and not stem else None
        kind = match_name(stem, self._agents) or only
        return f"{kind}-{number}" if kind and number else written

    def _from_root(self, path: str, *, exists: bool) -> str:
        """Mends a path. For `src/a.py` such a model writes `/src/a.py`, or `/home/me/src/a.py`."""
        if not path.startswith("/") or Path(path).is_relative_to(self._root):
            return path
        parts = Path(_PLACEHOLDER_FOLDER.sub("", path)).parts[1:]
        if len(parts) > _DEEPEST_PATH:
            return path
        # A real file elsewhere, such as a long result that was put aside, is meant as it is written.
        if os.path.isfile(path):
            return path
        endings = ("/".join(parts[start:]) for start in range(len(parts) if exists else 0))
        return next((each for each in endings if os.path.exists(self._root / each)), "/".join(parts) or ".")

    def _short(self, tool: ToolSpec) -> ToolSpec:
        description, keys = wording.TOOLS[tool.name]
        properties: dict[str, Any] = {key: {"type": "string"} for key in keys}
        if tool.name in _TYPE_KEYS and len(self._agents) > 1:
            listing = (
                f"{name}: {one_line(text, _DESCRIPTION_CHARACTERS)}" for name, text in self._agents.items()
            )
            description = "\n".join([description, *listing])
            properties[_TYPE_KEYS[tool.name]] = {"type": "string", "enum": list(self._agents)}
        parameters = {"type": "object", "properties": properties, "required": list(keys)}
        return replace(tool, description=description, parameters=parameters)
