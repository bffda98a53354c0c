"""Which tool calls may run, and asking the person about the rest."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable, MutableSet, Sequence
from functools import partial
from typing import Literal

from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.text import describe
from retinue.protocol.value import Value
from retinue.runs.context import current_run, in_thread, waiting
from retinue.tools import wording
from retinue.tools.base import Provider
from retinue.tools.registry import JointGrants, execute_unrefused

Verdict = Literal["allow", "ask", "deny"]
Answer = Literal["once", "always", "deny"] | bool

READING = frozenset({"read_file", "list_files", "glob", "grep"})
DELEGATING = frozenset(
    {"task", "task_answer", "task_wait", "task_stop", "agent", "send_message", "ask_parent"}
)


class PermissionRequest(Value, frozen=True):
    """`arguments` is JSON text, as the model wrote it. The root run has no agent id or type."""

    tool: str
    arguments: str
    agent_id: str | None = None
    agent_type: str | None = None


Prompt = Callable[[PermissionRequest], Answer | Awaitable[Answer]]


class _PromptQueue:
    """An asyncio lock belongs to one event loop, and a policy may outlive several."""

    _loop: asyncio.AbstractEventLoop | None = None

    def turn(self) -> asyncio.Lock:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._lock = loop, asyncio.Lock()
        return self._lock


class Policy:
    """Lets calls through to `inner` by rules, each a tool's name or a `prefix*`.

    `deny` beats everything. Between `allow` and `ask` the more specific rule wins, and `ask` wins a tie.
    A tool that no rule names gets `default`; without one, reading and delegating run and the rest ask.
    """

    def __init__(
        self,
        inner: Provider,
        *,
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
        ask: Iterable[str] = (),
        default: Verdict | None = None,
        on_permission: Prompt | None = None,
    ) -> None:
        if default not in (None, "allow", "ask", "deny"):
            raise ValueError(f"default must be 'allow', 'ask' or 'deny', not {default!r}.")
        if on_permission is not None and not callable(on_permission):
            raise TypeError(f"on_permission must be a function, not {on_permission!r}.")
        self._allow, self._deny, self._ask = _rules("allow", allow), _rules("deny", deny), _rules("ask", ask)
        self._default = default
        self._prompt = on_permission
        self._queue = _PromptQueue()
        self._wrap(inner, set())

    def over(self, inner: Provider, *, share_grants: bool = True) -> "Policy":
        """The same rules, prompt queue and grants around another provider.

        Without `share_grants` it starts with no grants and keeps its own, as a new conversation should.
        """
        policy = copy.copy(self)
        policy._wrap(inner, self._granted if share_grants else set())
        return policy

    def _wrap(self, inner: Provider, granted: set[str]) -> None:
        self._inner = inner
        self._granted = granted
        below = getattr(inner, "grants", granted)
        self.grants: MutableSet[str] = granted if below is granted else JointGrants([granted, below])

    async def tools_for_llm(self) -> list[ToolSpec]:
        return [spec for spec in await self._inner.tools_for_llm() if self._verdict(spec.name) != "deny"]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        return await execute_unrefused(self._inner, calls, [await self._refusal(call) for call in calls])

    def _verdict(self, tool: str) -> Verdict:
        if _specificity(tool, self._deny):
            return "deny"
        allowing, asking = _specificity(tool, self._allow), _specificity(tool, self._ask)
        if allowing or asking:
            return "allow" if allowing > asking else "ask"
        return self._default or ("allow" if tool in READING or tool in DELEGATING else "ask")

    async def _refusal(self, call: ToolCall) -> str | None:
        verdict = self._verdict(call.name)
        if verdict == "deny":
            return wording.denied_by_rule(call.name)
        if verdict == "allow" or call.name in self._granted:
            return None
        try:
            known = [spec.name for spec in await self.tools_for_llm()]
            if call.name not in known:  # nobody is asked about a tool that a model made up
                return wording.unknown_tool(call.name, known)
            if self._prompt is None:
                return wording.nobody_to_ask(call.name)
            return None if await self._permitted(call, self._prompt) else wording.denied_by_user(call.name)
        except Exception as error:
            return wording.nobody_to_ask(call.name, describe(error))

    async def _permitted(self, call: ToolCall, prompt: Prompt) -> bool:
        run = current_run()
        asker = (run.agent_id, run.agent_type) if run is not None else ()
        request = PermissionRequest(call.name, call.arguments, *asker)
        with waiting():
            async with self._queue.turn():
                if call.name in self._granted:
                    return True
                answer = await _answer(prompt, request)
                if answer == "always":
                    self._granted.add(call.name)
        return answer in ("once", "always", True)


async def _answer(prompt: Prompt, request: PermissionRequest) -> Answer:
    given = (
        prompt(request) if inspect.iscoroutinefunction(prompt) else await in_thread(partial(prompt, request))
    )
    answer: Answer = await given if inspect.isawaitable(given) else given
    if not isinstance(answer, bool) and answer not in ("once", "always", "deny"):
        raise ValueError(f"the prompt answered {answer!r}, not 'once', 'always' or 'deny'")
    return answer


def _rules(option: str, rules: Iterable[str]) -> tuple[str, ...]:
    listed = (rules,) if isinstance(rules, str) else tuple(rules)
    for rule in listed:
        # A rule that can match nothing would silently leave open what it was meant to close.
        if not isinstance(rule, str) or not rule or "*" in rule[:-1] or any(c in rule for c in " ,()"):
            raise ValueError(f"{option} takes tool names and prefixes such as 'mcp__*', not {rule!r}.")
    return listed


def _specificity(tool: str, rules: Iterable[str]) -> int:
    """Zero if no rule matches. A longer prefix scores more, and the whole name most."""
    best = 0
    for rule in rules:
        if rule == tool:
            return len(tool) + 2
        if rule.endswith("*") and tool.startswith(rule[:-1]):
            best = max(best, len(rule))
    return best
