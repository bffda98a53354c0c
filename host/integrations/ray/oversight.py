"""The parent's hooks and policies, as runs on a worker meet them. Their functions stay with the parent."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

from msgspec.structs import replace

from retinue.integrations.ray import wire
from retinue.integrations.ray.line import Line
from retinue.protocol import RunResult, ToolCall, ToolResult, ToolSpec
from retinue.protocol.records import PromptOpened
from retinue.runs.core import CURRENT, RunCore, current_core
from retinue.runs.ending import stand_in
from retinue.runs.hooks import Deny, Hooks
from retinue.runs.run import Run
from retinue.system.handle import core_of
from retinue.tools.approvals import Answer, Approvals, Approve, PermissionRequest
from retinue.tools.base import Provider
from retinue.tools.policy import Guard
from retinue.tools.rules import Folder


def far_hooks(line: Line, index: int, names: Sequence[str]) -> Hooks:
    """The parent keeps the time."""
    hooks: dict[str, Any] = {name: functools.partial(_call_hook, line, index, name) for name in names}
    return Hooks(**hooks, timeout=math.inf)


async def _call_hook(line: Line, index: int, name: str, *given: Any) -> Any:
    run = current_core()
    if isinstance(given[0], Run):
        run, given = core_of(given[0]), given[1:]
    # A typed answer's class may not be known by name in the other process.
    arguments = tuple(replace(each, output=None) if isinstance(each, RunResult) else each for each in given)
    return await line.call(wire.Hook(_who(run), index, name, arguments))


def _who(run: RunCore | None) -> wire.Who:
    assert run is not None and run.link is not None
    link, above = run.link, _who(run.parent) if run.parent and run.parent.link else None
    return wire.Who(
        run.stream.run_id, link.agent_id, link.agent_type, link.label, link.call_id, run.ledger.spent, above
    )


class Authority(Protocol):
    """The part of a policy that stays where the person is: its grants and its prompts."""

    terms: wire.Terms

    async def grants(self) -> set[str]: ...
    async def permit(self, request: PermissionRequest) -> Answer: ...


class NearAuthority:
    """For a policy of this process. In a host's conversation, the prompts and grants are that one's."""

    def __init__(self, guard: Guard, conversation_approvals: Approvals | None) -> None:
        self._guard, self._approvals = guard, conversation_approvals or guard.own_approvals
        self.terms = wire.Terms(guard.rules, guard.root, guard.prompt is not None)

    async def grants(self) -> set[str]:
        return self._granted()

    def _granted(self) -> set[str]:
        return self._approvals.grants | self._guard.own_approvals.grants

    async def permit(self, request: PermissionRequest) -> Answer:
        """The current run stands for the one that asks."""

        def is_granted() -> bool:
            return bool(request.rules) and self._granted().issuperset(request.rules)

        if is_granted():
            return "once"
        asker = current_core()
        assert asker is not None and self._guard.prompt is not None
        if asker.link:  # the worker reports the wait, so the proxy's stream must not do so too
            CURRENT.set(stand_in(asker.link))
        asked = PromptOpened(
            id="",
            call_id=request.call_id,
            tool=request.tool,
            arguments=request.arguments,
            rules=request.rules,
        )
        _, answer = await self._approvals.ask(self._guard.prompt, asked, is_granted)
        if answer.reply not in ("once", "always"):
            return Deny(answer.text)
        return answer.reply if answer.arguments is None else Approve(answer.arguments)


class FarAuthority:
    def __init__(self, line: Line, index: int, terms: wire.Terms) -> None:
        self._line, self._index, self.terms = line, index, terms

    async def grants(self) -> set[str]:
        return set(await self._line.call(wire.Grants(self._index)))

    async def permit(self, request: PermissionRequest) -> Answer:
        answer: Answer = await self._line.call(wire.Permit(self._index, _who(current_core()), request))
        return answer


class FarPolicies:
    """A tree's `guard`. A pool that is opened on a worker passes its `authorities` on."""

    def __init__(self, authorities: Sequence[Authority]) -> None:
        self.authorities = tuple(authorities)

    def __call__(self, provider: Provider) -> Provider:
        root = getattr(provider, "root", None)
        for authority in reversed(self.authorities):
            provider = _Judged(provider, authority, root)
        return provider


class _Judged:
    """Rules are applied on the worker, where the links in a path can be followed."""

    def __init__(self, inner: Provider, authority: Authority, root: Folder | None) -> None:
        self._authority, terms = authority, authority.terms
        prompt = authority.permit if terms.prompts else None
        self._guard = Guard(inner, terms.rules, terms.root or root, prompt, Approvals(_NoQueue()))

    async def tools_for_llm(self) -> list[ToolSpec]:
        return await self._guard.tools_for_llm()

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        self._guard.own_approvals.grants.update(await self._authority.grants())
        return await self._guard.execute_tool_calls(calls)


class _NoQueue:
    """Prompts take their turns in the parent's queue."""

    def turn(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()
