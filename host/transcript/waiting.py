"""What a tree of agents waits for, read off its histories alone."""

from collections.abc import Iterator

from retinue.protocol.names import ASK_PARENT, ASK_USER, TASK_WAIT
from retinue.protocol.status import Wait
from retinue.transcript.children import Delegated
from retinue.transcript.history import History
from retinue.transcript.run_state import OpenCall
from retinue.transcript.transcript import Transcript


def at_work(
    transcript: Transcript, child: Delegated | None = None
) -> Iterator[tuple[Delegated | None, Transcript]]:
    """Yields each agent of the tree whose run is open, with its parent's record of it, if it has a parent."""
    if transcript.history.open_run:
        yield child, transcript
        for below in transcript.history.children.unsettled():
            if not below.halted and (own := transcript.of_unsettled(below)):
                yield from at_work(own, below)


def waits_in(root: Transcript) -> Iterator[Wait]:
    for child, own in at_work(root):
        yield from _own_waits(own.history, child.agent_id if child else None)
        for below in own.history.children.unsettled():
            yield Wait(child.agent_id if child else None, "child", below.agent_id, below.task, below.since)
            if below.is_queued:
                yield Wait(below.agent_id, "slot", below.agent_id, below.task, below.since)
            elif (asked := below.asked) and not asked.answer:
                yield Wait(
                    below.agent_id, "parent", asked.question.token, asked.question.message, asked.since
                )


def _own_waits(history: History, agent_id: str | None) -> Iterator[Wait]:
    for prompt in history.open_prompts():
        yield Wait(agent_id, "person", prompt.opened.id, prompt.opened.tool, prompt.since)
    for call in history.open_calls():
        if (deferred := call.deferred) and not call.settled:
            yield Wait(agent_id, "result", call.key, call.call.name, call.since, deferred.until)
    for opened in history.operations.values():
        yield Wait(agent_id, "operation", opened.operation.id, opened.operation.label, opened.at)
    if pause := history.pause:
        yield Wait(agent_id, "clock", "", pause.reason, pause.since, pause.until)


def only_waits(transcript: Transcript, max_live: float = 0) -> bool:
    """Whether nothing in its tree can go on until something comes from outside.

    With `max_live`, a queued child for which a slot has come free counts as working.
    """
    histories = [own.history for _, own in at_work(transcript)]
    if any(child.is_queued for history in histories for child in history.children.unsettled()):
        holders = sum(not history.children.unsettled() for history in histories[1:])
        if holders < max_live:
            return False
    return _only_waits(transcript, parent_is_held_up=False)


def _only_waits(transcript: Transcript, parent_is_held_up: bool) -> bool:
    history = transcript.history
    aside = history.side_calls.values()
    if not history.open_run or not all(_call_waits(history, call, parent_is_held_up) for call in aside):
        return False
    passes_a_question_on = any(call.by and call.call.name in (ASK_PARENT, ASK_USER) for call in aside)
    is_held_up = history.pause is not None or any(map(history.is_waiting, history.calls.values()))
    running = history.children.unsettled()
    for child in running:
        own = transcript.of_unsettled(child)
        if child.halted or not (
            child.is_queued or (own and _only_waits(own, is_held_up or passes_a_question_on))
        ):
            return False
    if history.pause or history.calls_within(""):
        return True
    if not history.calls:
        has_spoken = history.window.messages and history.window.messages[-1].role == "assistant"
        has_news = history.inbox or history.queued or history.owed()
        return bool(has_spoken and not has_news and (running or history.side_calls or history.operations))
    if any(posted.urgent for posted in history.inbox.values()):
        return False
    if next(iter(history.calls.values())).call.name == ASK_PARENT:
        return parent_is_held_up
    return any(_call_waits(history, call, False) for call in history.calls.values())


def _call_waits(history: History, call: OpenCall, parent_is_held_up: bool) -> bool:
    if history.is_waiting(call):
        return True
    if call.call.name == ASK_PARENT:
        return parent_is_held_up
    if child := history.children.by_key.get(call.child or ""):
        return not child.settled and not (child.order and child.order.background)
    if call.runs_code:  # one that has `started` is not safe to repeat, so only its process can end it
        return not call.started and bool(history.calls_within(call.call.id))
    return call.call.name == TASK_WAIT and any(
        f'"{child.agent_id}"' in call.call.arguments for child in history.children.unsettled()
    )


def can_sleep(root: Transcript, max_live: int) -> bool:
    """Whether it only waits, and for nothing that its process holds, such as a callback's return."""
    for child, own in at_work(root):
        is_asking_now = not all(prompt.is_left for prompt in own.history.open_prompts())
        if is_asking_now or own.history.operations or (child and child.terms is None):
            return False
    return only_waits(root, max_live)
