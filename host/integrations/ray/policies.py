"""A policy across processes: its rules travel to the worker, and its grants and prompts stay behind."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.protocol.records import PromptOpened
from retinue.runs.core import CURRENT, current_core
from retinue.runs.ending import stand_in
from retinue.runs.hooks import Deny
from retinue.tools.approvals import Answer, Approvals, Approve, PermissionRequest
from retinue.tools.base import Provider
from retinue.tools.policy import Guard
from retinue.tools.rules import Folder, Rules


class Terms(NamedTuple):
    """As much of a policy as can travel. Without `prompts`, it has nobody to ask."""

    rules: Rules
    root: Folder | None
    prompts: bool


class SharedPolicy(NamedTuple):
    """A policy as a worker has it.

    `grants` and `permit` lead to the process that has the policy. The current run is the one that asks.
    """

    terms: Terms
    grants: Callable[[], Awaitable[set[str]]]
    permit: Callable[[PermissionRequest], Awaitable[Answer]]


def share(guard: Guard, conversations: Approvals | None) -> SharedPolicy:
    """Shares a policy of this process. In a host's conversation, the prompts and grants are that one's."""
    approvals = conversations or guard.own_approvals

    def granted() -> set[str]:
        return approvals.grants | guard.own_approvals.grants

    async def grants() -> set[str]:
        return granted()

    async def permit(request: PermissionRequest) -> Answer:
        def is_granted() -> bool:
            return bool(request.rules) and granted().issuperset(request.rules)

        if is_granted():
            return "once"
        asker = current_core()
        assert asker is not None and guard.prompt is not None
        if asker.link:  # the worker reports the wait, so the proxy's stream must not do so too
            CURRENT.set(stand_in(asker.link))
        asked = PromptOpened(
            id="",
            call_id=request.call_id,
            tool=request.tool,
            arguments=request.arguments,
            rules=request.rules,
        )
        _, answer = await approvals.ask(guard.prompt, asked, is_granted)
        if answer.reply not in ("once", "always"):
            return Deny(answer.text)
        return answer.reply if answer.arguments is None else Approve(answer.arguments)

    return SharedPolicy(Terms(guard.rules, guard.root, guard.prompt is not None), grants, permit)


@dataclass(frozen=True)
class Inherited:
    """The `guard` of a tree on a worker. A pool that is opened there passes its `policies` on."""

    policies: Sequence[SharedPolicy]

    def __call__(self, provider: Provider) -> Provider:
        root = getattr(provider, "root", None)
        for policy in reversed(self.policies):
            provider = _Judged(provider, policy, root)
        return provider


class _Judged:
    """Rules are applied on the worker, where the links in a path can be followed."""

    def __init__(self, inner: Provider, policy: SharedPolicy, root: Folder | None) -> None:
        terms, self._grants = policy.terms, policy.grants
        prompt = policy.permit if terms.prompts else None
        self._guard = Guard(inner, terms.rules, terms.root or root, prompt, Approvals(_NoQueue()))

    async def tools_for_llm(self) -> list[ToolSpec]:
        return await self._guard.tools_for_llm()

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        self._guard.own_approvals.grants.update(await self._grants())
        return await self._guard.execute_tool_calls(calls)


class _NoQueue:
    """A queue that lets every prompt through, since prompts take their turns in the parent's queue."""

    def turn(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()
