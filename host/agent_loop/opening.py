"""How a run of an agent loop begins: as a new run, or as the one that a restart left unfinished."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.recovery import start_afresh, take_up
from retinue.protocol import Log, Message, RunResult
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.budget import Budget
from retinue.runs.cancel_scope import BLOCKED, Stop
from retinue.runs.core import RunCore
from retinue.runs.parts import Delegator
from retinue.runs.results import NO_PROMPT
from retinue.system.shortage import patiently_on_loop
from retinue.transcript.children import Delegated
from retinue.transcript.run_state import RunState

OUTPUT_RETRIES = 2
Mode = Literal["new", "resume", "reply", "compact"]
FindDelegators = Callable[[], Awaitable[Sequence[Delegator]]]


class Plan(NamedTuple):
    """This is what a run is to do. With nothing unfinished, `reply` starts a run, and `resume` only for mail.

    `budget` is for this run alone. `admit` opens the transcript, and may amend the plan or end the run.
    `dialect`, `main_agent` and `background` are a host's, and are only recorded.
    """

    mode: Mode
    messages: Sequence[Message] = ()
    answer_format: AnswerFormat | None = None
    budget: Budget | None = None
    dialect: str | None = None
    main_agent: str | None = None
    background: bool | None = None
    admit: "Callable[[RunCore], Awaitable[Plan | RunResult]] | None" = None


class Opening(msgspec.Struct):
    """This is how a run began. The ends of the `owed` are on record, but no bus has brought them yet."""

    resumed: bool
    answer_format: AnswerFormat | None
    owed: Sequence[Delegated] = ()


async def begin(
    conversation: LoopConversation, plan: Plan, find_delegators: FindDelegators
) -> Opening | RunResult:
    """Opens a new run or resumes the old one. It gives a result if there is nothing to go on with."""
    run, memory, history = conversation.run, conversation.memory, conversation.history
    if memory.runs.active or memory.runs.draining:
        await _wait_for_earlier_runs(conversation)
    memory.runs.active = run
    if plan.admit:
        if isinstance(admitted := await plan.admit(run), RunResult):
            return admitted
        plan, conversation.settings = admitted, memory.settings
    elif not run.transcript.loaded:
        await run.transcript.open()
    if run.bus:
        run.bus.catch_up()
    state = history.open_run if plan.mode in ("resume", "reply") else None
    if plan.mode == "resume" and not history.unfinished:
        state = history.run
        if state is None and (history.runs or history.has_had_mail):  # rewound, or cancelled before it began
            return NO_PROMPT
    if state:
        run.stream.run_id, run.is_catching_up = state.opened.run_id, True
    run.stream.begin(again=state is not None)
    if state and state.closed:
        return _result_on_record(run, state, state.closed, plan)
    has_past = bool(history.length or history.children.by_key)
    must_recover = has_past and (not memory.recovered or _has_loose_ends(conversation))
    delegators = await _prepare_recovery(conversation, find_delegators) if must_recover else ()
    if state and run.transcript.unreadable and history.children.unsettled():
        run.turn_back(Stop(BLOCKED, run.transcript.unreadable))
    memory.recovered = state is None  # a resumed run may be stopped before it has heard what it is owed
    if state:
        opening = await _resume(conversation, state, plan, delegators)
    else:
        if must_recover:
            await start_afresh(conversation, delegators)
        # These ended as the last run did, or after it. A bus has only the answers from the background.
        for child in history.owed() if has_past else ():
            if child.terms or ((end := child.settled) and end.outcome == "completed" and not end.turn):
                conversation.add_answer(child)
        facts = None
        if conversation.settings.facts and (plan.messages or history.inbox or history.facts is None):
            facts = await patiently_on_loop(conversation.settings.facts)
        opening = _open(conversation, plan, facts)
    return opening


async def _wait_for_earlier_runs(conversation: LoopConversation) -> None:
    runs, last = conversation.memory.runs, conversation.memory.runs.active
    if last and not last.drained.done():
        with conversation.run.clock, contextlib.suppress(TimeoutError):
            await last.result
            async with asyncio.timeout_at(last.ended_at + conversation.settings.limits.drain_grace):
                await last.drained
        if runs.active and not runs.active.cancel_scope.suspension:  # a suspended run records no more
            runs.draining += (runs.active.drained,)
    runs.draining = tuple(drained for drained in runs.draining if not drained.done())


def _has_loose_ends(conversation: LoopConversation) -> bool:
    """Whether there are calls or children that nothing works on, as after a cancelled resume."""
    history = conversation.history
    has_orphans = history.children.unsettled() and not conversation.memory.runs.draining
    return bool(history.open_run or history.calls or history.side_calls or has_orphans)


async def _prepare_recovery(conversation: LoopConversation, find: FindDelegators) -> Sequence[Delegator]:
    run, history = conversation.run, conversation.history
    if not conversation.memory.recovered:
        for warning in run.transcript.warnings:
            run.publish(Log("warning", warning))
        if (grants := getattr(conversation.settings.provider, "grants", None)) is not None:
            grants.update(history.grants)
    if not history.children.unsettled():
        return ()
    if (writer := run.transcript.writer) and not run.transcript.is_as_opened:
        await writer.read(run.transcript.read_unsettled)
    return await find()


def _result_on_record(run: RunCore, state: RunState, closed: r.RunClosed, plan: Plan) -> RunResult:
    run.ledger.carry_over(closed.spent, None, 0)
    run.denials, run.reported, run.repeats_result = state.denials, None if run.link else state.reported, True
    if run.link:
        run.link.reviewed = closed.reviewed
    result = RunResult(closed.outcome, state.answer, closed.reason, None, closed.detail, state.tool_uses)
    form = None if run.link else _on_stored_terms(run, plan, state.opened).answer_format
    return form.check(result) if form else result


async def _resume(
    conversation: LoopConversation, state: RunState, plan: Plan, delegators: Sequence[Delegator]
) -> Opening:
    run, history = conversation.run, conversation.history
    run.record(r.RunResumed(run_id=state.opened.run_id))
    plan = _on_stored_terms(run, plan, state.opened)
    run.denials, run.reported = state.denials, None if run.link else state.reported
    below = run.transcript.spent_below()
    run.ledger.carry_over(add_spent(state.total, below), add_spent(history.budgeted, below), state.agents)
    run.start_clock(state.worked)
    if not run.link:
        await run.save()  # the try must be on record even if this run kills its process
    owed = await take_up(conversation, delegators)
    return Opening(True, run.link.answer_format if run.link else plan.answer_format, owed if run.bus else [])


def postpone(conversation: LoopConversation, plan: Plan) -> bool:
    """Leaves a prompt at its place in the inbox. Gives False unless it is the user's plain text."""
    if any(each != Message("user", each.content, attachments=each.attachments) for each in plan.messages):
        return False
    for each in plan.messages:
        conversation.post(
            each.content, attachments=each.attachments, before=conversation.first_heard, **_terms(plan)
        )
    return True


def _terms(plan: Plan) -> dict[str, Any]:
    """Gives the run's budget and type of answer, as they are stored."""
    form = plan.answer_format
    terms = {"budget": dataclasses.asdict(plan.budget)} if plan.budget else {}
    return {"output": form.schema, "validates": form.validates, **terms} if form else terms


def _on_stored_terms(run: RunCore, plan: Plan, stored: r.RunOpened | r.Posted) -> Plan:
    """Holds the run to the stored budget and type of answer, unless the plan has its own."""
    if stored.budget and plan.budget is None:
        plan = plan._replace(budget=Budget(**stored.budget))
        run.ledger.limit_to(plan.budget)
        run.start_clock()
    if stored.output is not None and plan.answer_format is None:
        plan = plan._replace(answer_format=AnswerFormat(stored.output, OUTPUT_RETRIES))
    return plan


def _open(conversation: LoopConversation, plan: Plan, facts: dict[str, str] | None) -> Opening:
    run, history = conversation.run, conversation.history
    if history.cancelled:
        conversation.read_inbox(most=len(history.cancelled))
    if history.inbox and not plan.messages:
        plan = _on_stored_terms(run, plan, next(iter(history.inbox.values())))
    form, call_id = plan.answer_format, run.link.call_id if run.link else None
    given = tuple([len(message.tool_calls) for message in plan.messages if message.tool_calls])
    terms: dict[str, Any] = _terms(plan) | {"dialect": plan.dialect, "main_agent": plan.main_agent}
    terms |= {"background": plan.background, "coded": conversation.settings.code is not None}
    if terms["coded"] and history.window.request:
        terms["tries_again"] = not (plan.messages or history.inbox or plan.mode == "compact")
    run.record(r.RunOpened(run_id=run.stream.run_id, call_id=call_id, given_rounds=given, **terms))
    if facts is not None:
        conversation.note_facts(facts)
    if form:  # not in the instructions, which stay the same from run to run
        conversation.add_notice("answer-format", wording.answer_as(form.instructions))
    has_older_mail = not run.link and next(iter(history.inbox), None) not in (None, conversation.first_heard)
    if not (has_older_mail and postpone(conversation, plan)):
        for message in plan.messages:
            conversation.add(message)
    if history.run and (history.run.inherited or history.budgeted):
        is_new_work = bool(plan.messages or history.inbox or run.link or plan.mode == "reply")
        run.ledger.carry_over(history.run.inherited, None if is_new_work else history.budgeted, 0)
    return Opening(False, form or (run.link.answer_format if run.link else None))
