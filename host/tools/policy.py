"""Which tool calls may run, and asking the person about the rest."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable, MutableSet, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.text import describe
from retinue.protocol.value import Value
from retinue.runs.context import current_run, in_thread, waiting
from retinue.tools import wording
from retinue.tools.base import Provider
from retinue.tools.registry import JointGrants, execute_unrefused
from retinue.tools.rules import Folder, Judgement, Rules, Verdict

Answer = Literal["once", "always", "deny"] | bool


class PermissionRequest(Value, frozen=True):
    """`arguments` is JSON text, as the model wrote it. The root run has no agent id or type.

    `rules` are what the answer "always" would grant. With none, it counts as "once".
    """

    tool: str
    arguments: str
    agent_id: str | None = None
    agent_type: str | None = None
    rules: tuple[str, ...] = ()


Prompt = Callable[[PermissionRequest], Answer | Awaitable[Answer]]


class _PromptQueue:
    """An asyncio lock belongs to one event loop, and a policy may outlive several."""

    _loop: asyncio.AbstractEventLoop | None = None

    def turn(self) -> asyncio.Lock:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._lock = loop, asyncio.Lock()
        return self._lock


class Policy:
    """Lets calls through to `inner` by rules, such as `bash`, `mcp__*` or `Bash(git diff:*)`.

    Paths in rules start at `root`: by default that of `inner` if it is a `Workspace`, or the current folder.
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
        root: Folder | None = None,
    ) -> None:
        if on_permission is not None and not callable(on_permission):
            raise TypeError(f"on_permission must be a function, not {on_permission!r}.")
        self._rules = Rules(allow, deny, ask, default)
        self._root = None if root is None else Path(root)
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
        return [spec for spec in await self._inner.tools_for_llm() if not self._rules.hides(spec.name)]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        refusals = [await self._refusal(call) for call in calls]
        with self._rules.in_force():
            return await execute_unrefused(self._inner, calls, refusals)

    def _judge(self, call: ToolCall) -> Judgement:
        root = self._root or getattr(self._inner, "root", None)
        return self._rules.judge(
            call, grants=self._granted, root=root if isinstance(root, str | Path) else "."
        )

    async def _refusal(self, call: ToolCall) -> str | None:
        verdict = self._judge(call).verdict
        if verdict == "deny":
            hidden = self._rules.hides(call.name)
            return wording.denied_by_rule(call.name if hidden else f"this call to {call.name}")
        if verdict == "allow":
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
        asker = (run.agent_id, run.agent_type) if run is not None else (None, None)
        with waiting():
            async with self._queue.turn():
                verdict, rules = self._judge(call)  # an earlier prompt may have granted it meanwhile
                if verdict != "ask":
                    return verdict == "allow"
                answer = await _answer(prompt, PermissionRequest(call.name, call.arguments, *asker, rules))
                if answer == "always":
                    self._granted.update(rules)
        return answer in ("once", "always", True)


async def _answer(prompt: Prompt, request: PermissionRequest) -> Answer:
    given = (
        prompt(request) if inspect.iscoroutinefunction(prompt) else await in_thread(partial(prompt, request))
    )
    answer: Answer = await given if inspect.isawaitable(given) else given
    if not isinstance(answer, bool) and answer not in ("once", "always", "deny"):
        raise ValueError(f"the prompt answered {answer!r}, not 'once', 'always' or 'deny'")
    return answer
