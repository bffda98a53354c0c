"""Which tool calls may run, and asking the person about the rest."""

import copy
from collections.abc import Callable, Iterable, MutableSet, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from retinue.protocol import Denial, Log, ToolCall, ToolResult, ToolSpec
from retinue.protocol.outcomes import NOBODY_TO_ASK
from retinue.protocol.text import describe, excerpt
from retinue.runs.calls import current_batch
from retinue.runs.core import current_core
from retinue.system.handle import Handle
from retinue.tools import wording
from retinue.tools.base import Provider
from retinue.tools.desk import Desk, LoopQueue, Prompt
from retinue.tools.registry import JointGrants, execute_unrefused
from retinue.tools.rules import Folder, Judgement, Rules, Verdict
from retinue.tools.safeguards import safeguarded
from retinue.tools.sandbox import Shell

_ARGUMENTS_LISTED = 2048
_ASKING = Rules(default="ask")


@dataclass(frozen=True, slots=True)
class Guard:
    """The road of a call from the rules on: judge it, ask the person, store that it starts, run it.

    A tool that `is_impostor` only has the name of one that runs by default, so it asks like any other.
    """

    inner: Provider
    rules: Rules
    root: Folder | None
    prompt: Prompt | None
    own_desk: Desk
    is_impostor: Callable[[str], bool] | None = None
    shell: Shell | None = None

    @property
    def instructions(self) -> str:
        return getattr(self.inner, "instructions", "")

    async def tools_for_llm(self) -> list[ToolSpec]:
        return [spec for spec in await self.inner.tools_for_llm() if not self.rules.hides(spec.name)]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        refusals = [await self._refusal(call) for call in calls]
        passed = [call for call, refusal in zip(calls, refusals, strict=True) if not refusal]
        if batch := current_batch():
            await batch.starting(passed)
        commands = (call for call in passed if call.name == "bash")
        approved = [call for call in commands if self._judge(call, self._desk()).verdict == "ask"]
        with self._rules_now().in_force(approved):
            return await execute_unrefused(self.inner, calls, refusals)

    def _desk(self) -> Desk:
        """A host's conversation keeps the grants of every policy in it, so that none reaches another."""
        run = current_core()
        return (run and run.shared.desk) or self.own_desk

    def _rules_now(self) -> Rules:
        """A skill may have narrowed them for this run, or for one above it."""
        run = current_core()
        states = (each.transcript.history.run for each in run.lineage()) if run else ()
        deny = [rule for state in states if state for rule in state.narrowed]
        return self.rules.narrowed(Rules(deny=deny, default="allow") if deny else None)

    def _judge(self, call: ToolCall, desk: Desk) -> Judgement:
        root = self.root or getattr(self.inner, "root", None)
        grants = desk.grants if desk is self.own_desk else desk.grants | self.own_desk.grants
        rules = self._rules_now()
        rules = rules | _ASKING if self.is_impostor and self.is_impostor(call.name) else rules
        shell = self.shell or getattr(self.inner, "shell", None)
        shell, root = (
            shell if isinstance(shell, Shell) else None,
            root if isinstance(root, str | Path) else ".",
        )
        return safeguarded(rules, shell, call, grants, root)

    async def _refusal(self, call: ToolCall) -> str | None:
        desk = self._desk()
        verdict, rules, why = self._judge(call, desk)
        given = desk.answers_on_record(call)
        if refused := next((answer for answer in given if answer.reply == "deny"), None):
            return _refused(call, refused.text)  # whatever has been granted since
        batch = current_batch()
        doubt = (batch.doubted.get(call.id) if batch else None) or why or None
        prompts = batch.run.transcript.history.prompts.values() if batch else ()
        if any(p.opened.call_id == call.id and not (p.answer or p.opened.rules) for p in prompts):
            doubt = doubt or ""  # an earlier process put it to the person, and no rule can answer for them
        if verdict == "allow" and doubt is None:
            return None
        if verdict == "deny":
            named = call.name if self.rules.hides(call.name) else f"this call to {call.name}"
            return denied(call, "a rule denies it", wording.denied_by_rule(named))
        try:
            known = [spec.name for spec in await self.tools_for_llm()]
            if call.name not in known:  # nobody is asked about a tool that a model made up
                return wording.unknown_tool(call.name, known)
            if self.prompt is None and given and self.own_desk.can_be_answered_later:
                return None  # it was approved before this process began
            if self.prompt is None or not self.rules.may_prompt():
                if batch and why:  # no `--allow` would help, so the user must hear what would
                    batch.run.publish(Log("warning", why))
                text = wording.unconfirmed(doubt) if doubt else wording.nobody_to_ask(call.name, rules)
                return denied(call, NOBODY_TO_ASK, text)
            if batch and doubt:
                batch.run.publish(Log("warning", doubt))
            if doubt is None:
                answer = await desk.ask(
                    self.prompt, call, rules, lambda: self._judge(call, desk).verdict == "allow"
                )
            else:  # no grant answers for the person
                answer = await desk.ask(self.prompt, call)
        except Exception as error:
            return denied(
                call,
                f"asking failed: {describe(error)}",
                wording.nobody_to_ask(call.name, rules, describe(error)),
            )
        return None if answer.reply in ("once", "always") else _refused(call, answer.text)


def _refused(call: ToolCall, reason: str) -> str:
    return denied(call, reason or "the user refused it", wording.denied_by_user(call.name, reason))


def denied(call: ToolCall, reason: str, text: str) -> str:
    """List the call in the run's result, and give back what the model is told."""
    if run := current_core():
        arguments = excerpt(call.arguments, _ARGUMENTS_LISTED)
        run.note_denial(Denial(call.name, arguments, reason, run.link.agent_id if run.link else None))
    return text


class Policy(Handle[Guard]):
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
        self._use(Guard(inner, Rules(allow, deny, ask, default), root, on_permission, Desk(LoopQueue())))

    def over(self, inner: Provider, *, share_grants: bool = True) -> "Policy":
        """The same rules, prompt queue and grants around another provider.

        Without `share_grants` it starts with no grants and keeps its own, as a new conversation should.
        """
        desk = self._core.own_desk
        policy: Policy = copy.copy(self)
        policy._use(replace(self._core, inner=inner, own_desk=desk if share_grants else Desk(desk.queue)))
        return policy

    def _use(self, guard: Guard) -> None:
        self._core, granted = guard, guard.own_desk.grants
        below = getattr(guard.inner, "grants", granted)
        self.grants: MutableSet[str] = granted if below is granted else JointGrants([granted, below])

    async def tools_for_llm(self) -> list[ToolSpec]:
        return await self._core.tools_for_llm()

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        return await self._core.execute_tool_calls(calls)
