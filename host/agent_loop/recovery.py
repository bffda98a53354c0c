"""Going on from a transcript, wherever a crash or a suspend cut it off."""

from collections.abc import Sequence
from pathlib import Path

from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.wording import NEVER_RAN
from retinue.protocol import AgentChanged, RunResult, Spent
from retinue.protocol import records as r
from retinue.runs.core import RunCore
from retinue.runs.ending import review
from retinue.runs.hooks import watching_children
from retinue.runs.link import Link
from retinue.runs.parts import Delegator
from retinue.system.future import start_task
from retinue.transcript import wording
from retinue.transcript.children import Delegated
from retinue.transcript.history import History
from retinue.transcript.transcript import Transcript


async def start_afresh(conversation: LoopConversation, delegators: Sequence[Delegator]) -> None:
    """Prepares a new run: settles the old children, closes the old calls, and says what is owed."""
    history, bus = conversation.history, conversation.run.bus
    if not conversation.memory.runs.draining:  # a run that still drains settles its own
        for child in history.children.unsettled():
            await _settle(conversation.run, child, _delegator_of(child, delegators))
    conversation.close_calls(may_have_started(history), wording.OUTCOME_UNKNOWN, NEVER_RAN)
    conversation.close_side_calls()
    for id in list(history.operations) if history.open_run else ():
        if bus is None or bus.is_inherited(id):  # or it is for the new run
            conversation.run.record(r.OperationClosed(id=id))
    if bus:
        bus.catch_up()
    for child in history.owed():
        conversation.add_answer(child)


async def take_up(conversation: LoopConversation, delegators: Sequence[Delegator]) -> list[Delegated]:
    """Resumes the same run's children, except those whose call is still open, which that call resumes.

    Gives the children whose ends are on record, and have yet to be heard.
    """
    history = conversation.history
    resumed: dict[Delegator, list[Delegated]] = {}
    for child in history.children.unsettled():
        delegator = _delegator_of(child, delegators)
        is_at_work = child.run == history.runs and not child.halted
        if not (is_at_work and delegator and delegator.can_resume(child)):
            await _settle(conversation.run, child, delegator)
        elif history.open_call(child.call_id) is None:
            resumed.setdefault(delegator, []).append(child)
    owed = history.owed()
    for delegator, children in resumed.items():
        await delegator.resume(children)
    return owed


async def settle_left_behind(run: RunCore) -> None:
    """Settles the children that code started before a restart, and did not ask for again afterwards."""
    for child in run.transcript.history.children.unsettled():
        is_given_up = child.by_code and child.halted
        if is_given_up and not any(scope.has_entered(child.agent_id) for scope in run.scopes):
            await _settle(run, child, None)


def may_have_started(history: History) -> set[str]:
    return {call.call.id for call in history.open_calls() if call.may_have_started}


def _delegator_of(child: Delegated, delegators: Sequence[Delegator]) -> Delegator | None:
    return next((delegator for delegator in delegators if delegator.knows(child)), None)


async def _settle(run: RunCore, child: Delegated, delegator: Delegator | None) -> None:
    own = run.transcript.of_unsettled(child)
    state = own.history.run if own else None
    spent = run.transcript.spent_by(child)
    answer = _final_answer(own.history) if own else None
    is_stopped = run.transcript.history.is_stopped(child)
    last_words = state.text if state and is_stopped and not state.closed else ""
    result = (
        RunResult("cancelled", last_words, "interrupted")
        if answer is None
        else RunResult("completed", answer)
    )
    if delegator and (answer_format := delegator.answer_format(child)):
        result = answer_format.check(result)
    if run.hooks and not (state and state.closed and state.closed.reviewed):
        order = child.order
        link = Link(
            run, order.agent_type if order else "", order.label if order else None, child.call_id or ""
        )
        link.agent_id, link.hooks = child.agent_id, watching_children(run.hooks)
        result = await start_task(review(link, result))
    answers_the_model = not child.by_code and run.transcript.history.open_call(child.call_id)
    footer = delegator.footer(child) if delegator and answers_the_model else ""
    end = _report(run.transcript, child, result, spent, footer)
    run.record(end)
    if child.order and _is_of(run, child):
        kind, label = child.order.agent_type, child.order.label
        run.publish(AgentChanged(child.agent_id, kind, label, child.call_id or "", "done", end.outcome))


def _is_of(run: RunCore, child: Delegated) -> bool:
    """Whether this very run started the child, and so has its events."""
    history = run.transcript.history
    state = history.open_run
    return state is not None and state.opened.run_id == run.stream.run_id and child.run == history.runs


def _report(
    parent: Transcript, child: Delegated, result: RunResult, spent: Spent | None, footer: str
) -> r.SubagentSettled:
    outcome: str = result.outcome
    if result.outcome == "completed":
        text = result.text or wording.said_nothing(child.agent_id)
    elif result.outcome == "failed":
        text = wording.not_accepted(child.agent_id, f"{result.reason}: {result.detail}")
    elif parent.history.is_stopped(child):
        text = result.text if child.by_code else wording.stopped(child.agent_id, result.text)
    else:
        outcome, text = "unknown", wording.interrupted(child.agent_id, parent.kept_for(child) is not None)
    if kept := kept_worktree(child):
        footer += f"\n\n{kept}"
    return r.SubagentSettled(
        agent_id=child.agent_id,
        generation=child.generation,
        call_id=child.call_id,
        outcome=outcome,
        result=text + footer,
        footer=len(footer),
        spent=spent,
    )


def kept_worktree(child: Delegated) -> str | None:
    worktree = child.terms.worktree if child.terms else None
    if worktree and Path(worktree["path"]).is_dir():
        return wording.worktree_kept(worktree["path"], worktree["branch"])
    return None


def _final_answer(history: History) -> str | None:
    """Finds the answer of a child that finished just before its parent, or it, could record that."""
    run, messages = history.run, history.window.messages
    assert run is not None
    if run.closed and run.closed.outcome != "cancelled":
        return run.answer if run.closed.outcome == "completed" else None
    last = messages[-1] if run.replied and messages else None
    has_spoken = (
        last and last.role == "assistant" and last.content.strip() and not (last.tool_calls or last.origin)
    )
    waits = history.inbox or any(
        c.run == history.runs and not c.delivered for c in history.children.by_key.values()
    )
    return run.text if has_spoken and not waits else None
