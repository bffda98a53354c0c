"""Command hooks as `Hooks`. A command sees tools and arguments under Claude Code's names."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from retinue.protocol import RunResult, ToolCall, ToolResult
from retinue.protocol.names import AGENT, STARTING, TASK
from retinue.runs.context import current_run
from retinue.runs.hooks import Deny, Hooks
from retinue.runs.run import Run
from retinue.settings import wording
from retinue.settings.hook_entries import CommandHook
from retinue.settings.hook_process import run_hook
from retinue.tools.rules_syntax import CLAUDE_CODE_NAMES, EDITING

FolderOf = Callable[[Run | None], Path]

_THEIR_KEYS = {tool: {"path": "file_path"} for tool in ("read_file", *EDITING)} | {
    TASK: {"agent-type": "subagent_type", "label": "description"}
}
_SENT_BACK_REMEMBERED = 10_000


class CommandHooks:
    """`of_agents` has, by agent type, hooks for that agent's end and for its and its descendants' calls."""

    def __init__(
        self,
        common: Sequence[CommandHook],
        of_agents: Mapping[str, Sequence[CommandHook]],
        folder_of: FolderOf,
    ) -> None:
        self._common, self._of_agents, self._folder_of = common, of_agents, folder_of
        self._sent_back: dict[str, None] = {}

    def as_hooks(self) -> Hooks | None:
        every = [*self._common, *(hook for hooks in self._of_agents.values() for hook in hooks)]
        events = {hook.event for hook in every}
        if not events:
            return None
        return Hooks(
            before_tool=self._before_tool if "PreToolUse" in events else None,
            after_tool=self._after_tool if events & {"PostToolUse", "PostToolUseFailure"} else None,
            child_started=self._child_started if "SubagentStart" in events else None,
            child_ended=self._child_ended if "SubagentStop" in events else None,
            timeout=sum(hook.timeout + 5 for hook in every),  # each command has its own
        )

    async def _before_tool(self, call: ToolCall) -> ToolCall | Deny | None:
        run, original = current_run(), call
        for hook in self._for_call("PreToolUse", call, run):
            folder = self._folder_of(run)
            reply = await run_hook(hook, _about(run) | _call_input(call, folder), folder)
            if reply.blocks or reply.failure:
                return Deny(reply.blocks or wording.hook_failed(str(reply.failure)))
            if reply.arguments is not None:
                call = _rewritten(call, reply.arguments)
        return None if call is original else call

    async def _after_tool(self, call: ToolCall, result: ToolResult) -> ToolResult | None:
        run, feedback = current_run(), []
        key = "error" if result.is_error else "tool_response"
        for hook in self._for_call("PostToolUseFailure" if result.is_error else "PostToolUse", call, run):
            folder = self._folder_of(run)
            reply = await run_hook(
                hook, _about(run) | _call_input(call, folder) | {key: result.content}, folder
            )
            feedback += [said for said in (reply.blocks, reply.context) if said]
        if not feedback:
            return None
        return msgspec.structs.replace(result, content=wording.with_feedback(result.content, feedback))

    async def _child_started(self, child: Run) -> None:
        for hook in self._for_child("SubagentStart", child):
            await run_hook(hook, _about(child), self._folder_of(child))

    async def _child_ended(self, child: Run, result: RunResult) -> Deny | None:
        given = {"stop_hook_active": child.id in self._sent_back, "last_assistant_message": result.text}
        self._sent_back.pop(child.id, None)
        for hook in self._for_child("SubagentStop", child):
            reply = await run_hook(hook, _about(child) | given, self._folder_of(child))
            if reply.blocks:
                self._sent_back[child.id] = None
                if len(self._sent_back) > _SENT_BACK_REMEMBERED:
                    del self._sent_back[next(iter(self._sent_back))]
                return Deny(reply.blocks)
        return None

    def _for_call(self, event: str, call: ToolCall, run: Run | None) -> Iterator[CommandHook]:
        types = dict.fromkeys(each.agent_type or "" for each in _lineage(run))
        for hook in (*self._common, *(hook for name in types for hook in self._of_agents.get(name, ()))):
            if hook.event != event or not hook.matches(call.name, *_their_names(call.name)):
                continue
            if hook.calls is None or hook.calls.judge(call, root=self._folder_of(run)).verdict != "allow":
                yield hook

    def _for_child(self, event: str, child: Run) -> list[CommandHook]:
        name = child.agent_type or ""
        hooks = (*self._common, *self._of_agents.get(name, ()))
        return [hook for hook in hooks if hook.event == event and hook.matches(name)]


def _lineage(run: Run | None) -> Iterator[Run]:
    while run is not None:
        yield run
        run = run.parent


def _about(run: Run | None) -> dict[str, Any]:
    given = {"session_id": [*_lineage(run)][-1].id if run else "", "permission_mode": "default"}
    return given | ({"agent_id": run.agent_id, "agent_type": run.agent_type} if run and run.agent_id else {})


def _their_names(tool: str) -> list[str]:
    ours = AGENT if tool in STARTING else tool
    return sorted(theirs for theirs, name in CLAUDE_CODE_NAMES.items() if name == ours)


def _arguments(call: ToolCall) -> dict[str, Any]:
    try:
        return msgspec.json.decode(call.arguments or "{}", type=dict[str, Any])
    except (ValueError, RecursionError):  # the tool will refuse it
        return {}


def _call_input(call: ToolCall, folder: Path) -> dict[str, Any]:
    arguments, renamed = _arguments(call), _THEIR_KEYS.get(call.name, {})
    arguments |= {theirs: arguments.pop(ours) for ours, theirs in renamed.items() if ours in arguments}
    if "path" in renamed and isinstance(path := arguments.get("file_path"), str) and "\0" not in path:
        arguments["file_path"] = os.path.realpath(folder / path)
    name = next(iter(_their_names(call.name)), call.name)
    if call.name == "bash" and isinstance(arguments.get("timeout"), int | float):
        arguments["timeout"] *= 1000
    return {"tool_name": name, "tool_input": arguments, "tool_use_id": call.id}


def _rewritten(call: ToolCall, changes: dict[str, Any]) -> ToolCall:
    ours = {theirs: key for key, theirs in _THEIR_KEYS.get(call.name, {}).items()}
    changes = {ours.get(key, key): value for key, value in changes.items()}
    if call.name == "bash" and isinstance(changes.get("timeout"), int | float):
        changes["timeout"] /= 1000
    return msgspec.structs.replace(call, arguments=msgspec.json.encode(_arguments(call) | changes).decode())
