"""Command hooks as `Hooks`. A command sees tools and arguments under Claude Code's names."""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from retinue.protocol import RunResult, ToolCall, ToolResult
from retinue.protocol.chat import arguments_of
from retinue.protocol.names import AGENT, STARTING, TASK
from retinue.runs.cancel_scope import Stop
from retinue.runs.context import current_run
from retinue.runs.hooks import Ask, Deny, Hooks
from retinue.runs.run import Run
from retinue.settings import wording
from retinue.settings.hook_entries import CommandHook
from retinue.settings.hook_process import Reply, run_hook
from retinue.system.handle import core_of
from retinue.tools.rules_syntax import CLAUDE_CODE_NAMES, EDITING
from retinue.tools.sandbox import Shell
from retinue.transcript.transcript import Transcript

FolderOf = Callable[[Run | None], Path]

_THEIR_KEYS = {tool: {"path": "file_path"} for tool in ("read_file", *EDITING)} | {
    TASK: {"agent-type": "subagent_type", "label": "description"}
}
_RUNS_REMEMBERED = 10_000


@dataclass(slots=True)
class _OfRun:
    """What is kept for one run. `context` is what hooks have said since its last request."""

    sent_back: bool = False
    context: list[str] = field(default_factory=list)


class CommandHooks:
    """Runs command hooks. `of_agents` has further hooks by agent type, and under "" for the root.

    An agent's hooks about calls also bind its descendants.
    """

    def __init__(
        self,
        common: Sequence[CommandHook],
        of_agents: Mapping[str, Sequence[CommandHook]],
        folder_of: FolderOf,
        shell: Shell,
    ) -> None:
        self._common, self._of_agents, self._folder_of, self._shell = common, of_agents, folder_of, shell
        self._of_run = lru_cache(_RUNS_REMEMBERED)(lambda run_id: _OfRun())
        self._greeted: WeakKeyDictionary[Transcript, int] = WeakKeyDictionary()  # where its window then began

    def as_hooks(self) -> Hooks | None:
        every = [*self._common, *(hook for hooks in self._of_agents.values() for hook in hooks)]
        events = {hook.event for hook in every}
        if not events:
            return None
        gives_context = events & {"SessionStart", "SubagentStart", "PreToolUse"}
        return Hooks(
            before_prompt=self._before_prompt if "UserPromptSubmit" in events else None,
            add_context=self._add_context if gives_context else None,
            before_answer=self._before_answer if "Stop" in events else None,
            before_tool=self._before_tool if "PreToolUse" in events else None,
            after_tool=self._after_tool if events & {"PostToolUse", "PostToolUseFailure"} else None,
            child_started=self._child_started if "SubagentStart" in events else None,
            child_ended=self._before_end if "SubagentStop" in events else None,
            timeout=sum(hook.timeout + 5 for hook in every),  # each command has its own
        )

    async def _add_context(self) -> str | None:
        run = current_run()
        assert run is not None
        core, context = core_of(run), self._of_run(run.id).context
        transcript, history = core.transcript, core.transcript.history
        if core.link and core.link.greeting:  # `SubagentStart` may still be running
            await asyncio.wait([core.link.greeting])
        elif not core.link and self._greeted.get(transcript, -1) < history.window.base:
            has_replied = history.runs > 1 or (history.run and history.run.replied)
            source = "compact" if transcript in self._greeted else "resume" if has_replied else "startup"
            for hook in self._for_agent("SessionStart", run, source):
                await self._collect(hook, run, {"source": source})
            self._greeted[transcript] = history.window.base
        said, context[:] = _as_context(context), []
        return said or None

    async def _before_prompt(self, prompt: str) -> str | Deny | None:
        run, context = current_run(), []
        for hook in self._for_agent("UserPromptSubmit", run):
            reply = await self._run(hook, run, {"prompt": prompt})
            if refusal := _refusal(reply):
                return refusal
            context += [reply.context] if reply.context else []
        return _as_context(context) or None

    async def _before_tool(self, call: ToolCall) -> ToolCall | Deny | None:
        run, original, doubt = current_run(), call, None
        for hook in self._for_call("PreToolUse", call, run):
            if hook.absent:
                doubt = doubt or wording.ABSENT.format(hook.absent)
                continue
            reply = await self._collect(hook, run, _call_input(call, self._folder_of(run)))
            _halt_if_told(reply, run)
            if refusal := _refusal(reply):
                return refusal
            doubt = doubt or reply.asks
            if reply.arguments is not None:
                call = _rewritten(call, reply.arguments)
        if doubt:
            return Ask(doubt, call)
        return None if call is original else call

    async def _after_tool(self, call: ToolCall, result: ToolResult) -> str | None:
        run, content, feedback = current_run(), result.content, []
        key = "error" if result.is_error else "tool_response"
        for hook in self._for_call("PostToolUseFailure" if result.is_error else "PostToolUse", call, run):
            reply = await self._run(hook, run, _call_input(call, self._folder_of(run)) | {key: content})
            _halt_if_told(reply, run)
            content = content if reply.result is None else reply.result
            feedback += [said for said in (reply.blocks, reply.context) if said]
        content = f"{content}\n\n{_as_context(feedback)}" if feedback else content
        return None if content is result.content else content

    async def _child_started(self, child: Run) -> None:
        for hook in self._for_agent("SubagentStart", child, child.agent_type or ""):
            await self._collect(hook, child, {})

    async def _before_answer(self, result: RunResult) -> Deny | None:
        run = current_run()
        assert run is not None
        return await self._before_end(run, result, "Stop")

    async def _before_end(self, run: Run, result: RunResult, event: str = "SubagentStop") -> Deny | None:
        known, reasons = self._of_run(run.id), []
        given = {"stop_hook_active": known.sent_back, "last_assistant_message": result.text}
        hooks = self._for_agent(event, run, run.agent_type or "")
        replies = [await self._run(hook, run, given) for hook in hooks]
        if not any(reply.halts for reply in replies):
            reasons = [said for reply in replies for said in (reply.blocks, reply.context) if said]
        known.sent_back = bool(reasons)
        return Deny("\n\n".join(reasons)) if reasons else None

    async def _run(self, hook: CommandHook, run: Run | None, given: dict[str, Any]) -> Reply:
        return await run_hook(hook, _about(run) | given, self._folder_of(run), self._shell)

    async def _collect(self, hook: CommandHook, run: Run | None, given: dict[str, Any]) -> Reply:
        """Runs a hook whose context is kept for the run's next request."""
        reply = await self._run(hook, run, given)
        if run and reply.context:
            self._of_run(run.id).context.append(reply.context)
        return reply

    def _for_call(self, event: str, call: ToolCall, run: Run | None) -> Iterator[CommandHook]:
        types = dict.fromkeys(each.agent_type or "" for each in _lineage(run))
        for hook in (*self._common, *(hook for name in types for hook in self._of_agents.get(name, ()))):
            if hook.event != event or not hook.matches(call.name, *_their_names(call.name)):
                continue
            if hook.calls is None or hook.calls.judge(call, root=self._folder_of(run)).verdict != "allow":
                yield hook

    def _for_agent(self, event: str, run: Run | None, matched: str = "") -> list[CommandHook]:
        hooks = (*self._common, *self._of_agents.get((run and run.agent_type) or "", ()))
        return [hook for hook in hooks if hook.event == event and hook.matches(matched)]


def _refusal(reply: Reply) -> Deny | None:
    """Refuses if the hook did, and also if it gave no verdict, since it has not passed what it guards."""
    reason = reply.halts or reply.blocks or (reply.failure and wording.FAILED.format(reply.failure))
    return Deny(reason) if reason else None


def _halt_if_told(reply: Reply, run: Run | None) -> None:
    if reply.halts and run:
        core_of([*_lineage(run)][-1]).stop(Stop("denied", reply.halts))


def _as_context(texts: Sequence[str]) -> str:
    return "\n\n".join(map(wording.SAID.format, texts))


def _lineage(run: Run | None) -> Iterator[Run]:
    while run is not None:
        yield run
        run = run.parent


def _about(run: Run | None) -> dict[str, Any]:
    given = {"session_id": (run and run.conversation_id) or "", "permission_mode": "default"}
    return given | ({"agent_id": run.agent_id, "agent_type": run.agent_type} if run and run.agent_id else {})


def _their_names(tool: str) -> list[str]:
    ours = AGENT if tool in STARTING else tool
    return sorted(theirs for theirs, name in CLAUDE_CODE_NAMES.items() if name == ours)


def _call_input(call: ToolCall, folder: Path) -> dict[str, Any]:
    arguments, renamed = arguments_of(call), _THEIR_KEYS.get(call.name, {})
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
    return msgspec.structs.replace(call, arguments=msgspec.json.encode(arguments_of(call) | changes).decode())
