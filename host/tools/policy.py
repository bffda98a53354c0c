"""Which tool calls may run, and asking the person about the rest."""

import copy
import hashlib
import os
from collections.abc import Callable, Iterable, MutableSet, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from retinue.protocol import Denial, Log, ToolCall, ToolResult, ToolSpec
from retinue.protocol import records as r
from retinue.protocol.names import READING
from retinue.protocol.outcomes import NOBODY_TO_ASK
from retinue.protocol.text import describe, excerpt
from retinue.runs import hooks
from retinue.runs.calls import current_batch, halt_if_call_is_stopped
from retinue.runs.core import current_core
from retinue.system.handle import Handle
from retinue.tools import wording
from retinue.tools.approvals import Approvals, LoopQueue, PermissionHandler, leave_for_later
from retinue.tools.base import Provider
from retinue.tools.registry import JointGrants, execute_unrefused
from retinue.tools.rules import Folder, Judgement, Rules, Verdict
from retinue.tools.rules_syntax import EDITING
from retinue.tools.safeguards import safeguarded
from retinue.tools.sandbox import Shell

_ARGUMENTS_LISTED = 2048
_WORK_IN_ROOT = (*READING, *EDITING, "bash")
_ASKING = Rules(default="ask")


@dataclass(frozen=True, slots=True)
class Guard:
    """Takes a call from the rules on: judges it, asks the person, stores that it starts, and runs it.

    A tool that `is_impostor` only has the name of one that runs by default, so it asks like any other.
    `latest_rules` takes the place of `rules` where those can change while a call waits.
    """

    inner: Provider
    rules: Rules
    root: Folder | None
    prompt: PermissionHandler | None
    own_approvals: Approvals
    is_impostor: Callable[[str], bool] | None = None
    shell: Shell | None = None
    latest_rules: Callable[[], Rules] | None = None
    expand: Callable[[ToolCall], ToolCall] | None = None  # see `expanded`

    @property
    def instructions(self) -> str:
        return getattr(self.inner, "instructions", "")

    async def tools_for_llm(self) -> list[ToolSpec]:
        rules = self._own_rules()
        return [spec for spec in await self.inner.tools_for_llm() if not rules.hides(spec.name)]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        rulings = [await self._clear(call) for call in calls]
        refusals = [each if isinstance(each, str) else None for each in rulings]
        calls = [call if isinstance(each, str) else each for call, each in zip(calls, rulings, strict=True)]
        passed = [call for call, refusal in zip(calls, refusals, strict=True) if not refusal]
        await halt_if_call_is_stopped()
        if batch := current_batch():
            await batch.starting(passed)
        commands = (call for call in passed if call.name == "bash")
        approved = [call for call in commands if self._judge(call, self._approvals()).verdict == "ask"]
        with self._rules_now().in_force(approved):
            return await execute_unrefused(self.inner, calls, refusals)

    def _approvals(self) -> Approvals:
        """Gives the conversation's approvals in a host, so that no grant reaches another conversation."""
        run = current_core()
        return (run and run.shared.approvals) or self.own_approvals

    def _own_rules(self) -> Rules:
        return self.latest_rules() if self.latest_rules else self.rules

    def _rules_now(self) -> Rules:
        """Gives the rules, as a skill may have narrowed them for this run or for one above it."""
        run = current_core()
        states = (each.transcript.history.run for each in run.lineage()) if run else ()
        deny = [rule for state in states if state for rule in state.narrowed]
        return self._own_rules().narrowed(Rules(deny=deny, default="allow") if deny else None)

    @property
    def _root(self) -> Folder:
        root = self.root or getattr(self.inner, "root", None)
        return root if isinstance(root, str | Path) else "."

    def _judge(self, call: ToolCall, approvals: Approvals) -> Judgement:
        grants = approvals.grants | self.own_approvals.grants
        rules = self._rules_now()
        rules = rules | _ASKING if self.is_impostor and self.is_impostor(call.name) else rules
        shell = self.shell or getattr(self.inner, "shell", None)
        shell = shell if isinstance(shell, Shell) else None
        return safeguarded(rules, shell, call, grants, self._root)

    async def _clear(self, call: ToolCall) -> ToolCall | str:
        """Gives the call as it may run, or the words of its refusal.

        Days may lie between a prompt and its answer, so an approved call meets the hooks and rules again.
        """
        approvals, batch = self._approvals(), current_batch()
        approved: ToolCall | None = None
        while True:
            verdict, rules, why = self._judge(call, approvals)
            answers = [each.answer for each in approvals.on_record(call) if each.answer]
            if refused := next((each for each in answers if each.reply in ("deny", "withdrawn")), None):
                return _refused(call, refused.text)  # whatever has been granted since
            if verdict == "deny":
                named = call.name if self._own_rules().hides(call.name) else f"this call to {call.name}"
                return denied(call, "a rule denies it", wording.denied_by_rule(named))
            doubt = (batch and batch.doubted.get(call.id)) or why or None
            if call != approved and (verdict == "ask" or doubt or (batch and call.id in batch.doubted)):
                if isinstance(outcome := await self._ask(approvals, call, rules, doubt), str):
                    return outcome
                call = approved = outcome
            elif batch and (unhooked := batch.unhooked.pop(call.id, None)):
                ruling = await hooks.before_tool(batch.run, call)
                rewritten = ruling.call if isinstance(ruling, hooks.Ask) else ruling
                if isinstance(rewritten, ToolCall) and rewritten != call != unhooked:
                    # The hooks have now rewritten it twice, so they start again from the original.
                    ruling = await hooks.before_tool(batch.run, unhooked)
                if isinstance(ruling, hooks.Ask):
                    batch.doubted[call.id], ruling = ruling.reason, ruling.call or call
                if isinstance(ruling, hooks.Deny):
                    return denied_by_hook(call, ruling)
                # A hook that now rewrites it otherwise has the person asked again, but not for ever.
                if len(answers) > 1 or any(each.arguments for each in answers):
                    approved = ruling
                call = ruling
            else:
                return call

    async def _ask(
        self, approvals: Approvals, call: ToolCall, rules: tuple[str, ...], doubt: str | None
    ) -> ToolCall | str:
        """Asks the person, and gives the call as they have approved it, or the words of the refusal."""
        batch, prompt = current_batch(), self.prompt
        is_doubted = doubt is not None or (batch is not None and call.id in batch.doubted)

        def is_granted() -> bool:
            return not is_doubted and self._judge(call, approvals).verdict == "allow"

        try:
            tools = {spec.name: spec for spec in await self.tools_for_llm()}
            if call.name not in tools:  # nobody is asked about a tool that a model made up
                return wording.unknown_tool(call.name, list(tools))
            if prompt is None and self.own_approvals.can_be_answered_later and approvals.on_record(call):
                prompt = leave_for_later  # an earlier process had someone to ask
            if prompt is None or not self._own_rules().may_prompt():
                if batch and (why := self._judge(call, approvals).why):
                    # No `--allow` would help, so the warning says what would.
                    batch.run.publish(Log("warning", why))
                text = wording.UNCONFIRMED.format(doubt) if doubt else wording.nobody_to_ask(call.name, rules)
                return denied(call, NOBODY_TO_ASK, text)
            asked = r.PromptOpened(
                id="",
                call_id=call.id,
                tool=call.name,
                arguments=call.arguments,
                rules=() if is_doubted else rules,  # no grant answers for the person
                schema=_digest(tools[call.name], self._root),
                doubt=doubt or "" if is_doubted else None,
            )
            while True:
                opened, answer = await approvals.ask(prompt, asked, is_granted)
                if answer.reply not in ("once", "always"):
                    return _refused(call, answer.text)
                if opened.tool != call.name or opened.schema not in ("", asked.schema):
                    continue
                if answer.arguments is not None:
                    call = ToolCall(call.id, call.name, answer.arguments)
                    if batch:
                        batch.unhooked[call.id] = call
                    return call
                if opened.arguments == call.arguments:
                    return call
        except Exception as error:
            cause = describe(error)
            return denied(call, f"asking failed: {cause}", wording.nobody_to_ask(call.name, rules, cause))


def _digest(tool: ToolSpec, root: Folder) -> str:
    """Sums up what gives a call's arguments their meaning, so that an approval holds only for that."""
    place = os.fsencode(os.path.realpath(root)) if tool.name in _WORK_IN_ROOT else b""
    return hashlib.sha256(msgspec.json.encode(tool.parameters, order="sorted") + place).hexdigest()[:16]


def denied_by_hook(call: ToolCall, ruling: hooks.Deny) -> str:
    return denied(call, ruling.reason or "a hook denied it", wording.denied_by_hook(ruling.reason))


def _refused(call: ToolCall, reason: str) -> str:
    return denied(call, reason or "the user refused it", wording.denied_by_user(call.name, reason))


def denied(call: ToolCall, reason: str, text: str) -> str:
    """Lists the call in the run's result, and gives back what the model is told."""
    if run := current_core():
        arguments = excerpt(call.arguments, _ARGUMENTS_LISTED)
        denial = Denial(call.name, arguments, reason, run.link.agent_id if run.link else None)
        run.note_denial(denial, call.id, text)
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
        on_permission: PermissionHandler | None = None,
        root: Folder | None = None,
    ) -> None:
        if on_permission is not None and not callable(on_permission):
            raise TypeError(f"on_permission must be a function, not {on_permission!r}.")
        self._use(Guard(inner, Rules(allow, deny, ask, default), root, on_permission, Approvals(LoopQueue())))

    def over(self, inner: Provider, *, share_grants: bool = True) -> "Policy":
        """Put the same rules, prompt queue and grants around another provider.

        Without `share_grants` it starts with no grants and keeps its own, as a new conversation should.
        """
        shared = self._core.own_approvals
        approvals = shared if share_grants else Approvals(shared.queue)
        policy: Policy = copy.copy(self)
        policy._use(replace(self._core, inner=inner, own_approvals=approvals))
        return policy

    def _use(self, guard: Guard) -> None:
        self._core, granted = guard, guard.own_approvals.grants
        below = getattr(guard.inner, "grants", granted)
        self.grants: MutableSet[str] = granted if below is granted else JointGrants([granted, below])

    async def tools_for_llm(self) -> list[ToolSpec]:
        return await self._core.tools_for_llm()

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        return await self._core.execute_tool_calls(calls)
