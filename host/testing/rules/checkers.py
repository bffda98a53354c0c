"""The checkers, each under the name of its rule. One yields what is wrong.

A checker sees a message or an event before the facts have learned of it. A scope is *at rest* when
nothing is left to run or deliver, and *at its end* when the scenario has ended and all has drained.
A scope that has failed is past these rules: its host side ends it without the actors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from retinue.protocol import AnyEvent, RequestStarted, Subagent
from retinue.protocol import messages as m
from retinue.testing.rules.facts import ChildFacts, Facts, RunFacts, ScopeFacts, operation_in

Problems = Iterator[str]
Checker = Callable[..., Problems]

AT_REST, AT_END, ANY_EVENT = "at rest", "at the end", "any event"
CHECKERS: dict[Any, list[tuple[str, Checker]]] = defaultdict(list)


def checks(rule: str, *occasions: object) -> Callable[[Checker], Checker]:
    def register(checker: Checker) -> Checker:
        for occasion in occasions:
            CHECKERS[occasion].append((rule, checker))
        return checker

    return register


# Every call is answered once


@checks("provider.batch", m.BatchDone)
def one_result_for_each_call(facts: Facts, done: m.BatchDone) -> Problems:
    batch = facts.scopes[done.scope].open_batches.get(done.batch)
    if batch and batch.done:
        yield f"batch {done.batch} was answered twice"
    if batch and len(done.verdicts) != len(batch.call_ids):
        yield f"batch {done.batch} has {len(batch.call_ids)} calls, and got {len(done.verdicts)} results"


# Slots and ends


@checks("guard.max-live", m.Admitted, m.Dequeued)
def never_over_max_live(facts: Facts, message: m.Admitted | m.Dequeued) -> Problems:
    pool, lender = facts.scopes[message.scope].pool, facts.scopes[message.scope].parent
    if (isinstance(message, m.Admitted) and message.queued) or facts.children[message.child].end:
        return
    if facts.children[message.child].delegation.earlier and not pool.queues:
        return  # it was admitted before a restart, and to refuse it now would lose its work
    if lender and lender.delegation.wedged:
        return  # the slot was lent before the supervisor heard of that, and the child will never start

    def is_over(*seated: int) -> bool:
        before, after = facts.holders(pool.id, *seated), facts.holders(pool.id, *seated, message.child)
        return len(after) > max(pool.max_live, len(before))

    # Until the supervisor hears that a lender is wedged, that one still passes on its own parent's slot.
    if is_over() and is_over(*facts.wedged_lenders(pool.id)):
        holders = ", ".join(child.agent_id for child in facts.holders(pool.id))
        yield f"a child got a slot beside {holders}, and max_live is {pool.max_live}"


@checks("guard.queue", AT_REST)
def nobody_queues_beside_a_free_slot(facts: Facts, scope: ScopeFacts) -> Problems:
    if (child := _first_queued(facts, scope)) and len(facts.holders(scope.pool.id)) < scope.pool.max_live:
        yield f"{child.agent_id} is queued, and a slot is free"


@checks("guard.lend", AT_REST)
def a_parent_lends_its_slot(facts: Facts, scope: ScopeFacts) -> Problems:
    if (child := _first_queued(facts, scope)) and scope.parent in facts.holders(scope.pool.id):
        yield f"{child.agent_id} is queued, and its parent holds a slot"


def _first_queued(facts: Facts, scope: ScopeFacts) -> ChildFacts | None:
    """Gives None once any scope has failed, since the slots of its children are not followed."""
    child = next((child for child in scope.unended.values() if child.queued and not child.told_to_stop), None)
    return None if child and any(each.failed for each in facts.scopes.values()) else child


@checks("life.slot", m.Ended, m.Drained)
def slot_is_held_until_drained(facts: Facts, message: m.Ended | m.Drained) -> Problems:
    child = facts.children[message.child]
    gives_up_slot = isinstance(message, m.Drained) or message.drained
    if gives_up_slot and child.run and child.run.is_working:
        yield f"{child.agent_id} gave up its slot while it was still working"


@checks("life.settle-once", m.Ended)
def ends_at_most_once(facts: Facts, ended: m.Ended) -> Problems:
    if (child := facts.children[ended.child]).end:
        yield f"the end of {child.agent_id} was reported twice"


@checks("life.settle-once", AT_END)
def ends_at_least_once(facts: Facts, scope: ScopeFacts) -> Problems:
    for child in scope.unended.values():
        yield f"the end of {child.agent_id} was never reported"


# Stop means stop


@checks("cancel.cascade", AT_REST)
def stop_reaches_every_child(facts: Facts, scope: ScopeFacts) -> Problems:
    for child in scope.unended.values() if scope.stopped else ():
        if not child.told_to_stop:
            yield f"{child.agent_id} was not stopped with its parent"


@checks("cancel.window", AT_REST)
def a_stop_takes_effect(facts: Facts, scope: ScopeFacts) -> Problems:
    for child in scope.unended.values():
        if (child.halted or child.told_to_stop) and child.run and not child.run.cancel_scope.cause:
            yield f"{child.agent_id} was to be stopped, and its run was never cancelled"


@checks("cancel.cascade", RequestStarted)
def no_request_in_a_stopped_run(facts: Facts, run: RunFacts, event: RequestStarted) -> Problems:
    above = run.run.parent
    while above:
        if above.cancel_scope.cause:
            own, stopped = run.run.stream.run_id, above.stream.run_id
            yield f"{own} began a model request after {stopped}, above it, had stopped"
        above = above.parent


# Questions


@checks("question.swept", AT_REST)
def no_question_outlives_its_child(facts: Facts, scope: ScopeFacts) -> Problems:
    for question in scope.open_questions.values():
        # A fault in the bus can lose the sweep's news, and the host then lets the asker go by itself.
        is_lost = question.outcome.done() and any(fault.scope == scope.bus for fault in facts.faults)
        if (question.child.end or question.child.told_to_stop) and not is_lost:
            yield f"{question.child.agent_id} has ended or been stopped, and its question is still open"


@checks("question.blunt", AT_REST)
def nobody_waits_while_owing_an_answer(facts: Facts, scope: ScopeFacts) -> Problems:
    if scope.open_questions and not all(each.done or each.by_code for each in scope.open_batches.values()):
        asker = next(iter(scope.open_questions.values())).child
        yield f"a call is parked while {asker.agent_id} waits for an answer"


@checks("question.answer", m.BatchDone)
def interim_needs_an_open_question(facts: Facts, done: m.BatchDone) -> Problems:
    batch = facts.scopes[done.scope].open_batches.get(done.batch)
    interim = any(verdict.origin and verdict.origin.kind == "interim" for verdict in done.verdicts)
    if batch and interim and not (batch.questions or batch.hurried):
        yield f"batch {done.batch} came back interim, though it left no question unanswered"


@checks("question.once", m.Taken, m.Turns)
def shown_in_full_once(facts: Facts, message: m.Taken | m.Turns) -> Problems:
    if isinstance(message, m.Taken):
        done = facts.scopes[message.scope].open_batches[message.batch].done
        shown = [facts.questions[question.token] for question, _ in done.carried] if done else []
    else:
        shown = [q for turn in message.value if turn.kind == "question" and (q := facts.question_in(turn))]
    for question in shown:
        if question.shown or shown.count(question) > 1:
            yield f"the question of {question.child.agent_id} was shown in full twice"


@checks("background.question", m.Turns)
def no_turn_for_a_closed_question(facts: Facts, drained: m.Turns) -> Problems:
    answered = set(facts.said) if drained.value else set()
    for turn in drained.value:
        answered.add(operation_in(turn) or "")
        question = facts.question_in(turn)
        if question is None or question.child.scope.failed:
            continue
        if question.resolved_at and question.resolved_at <= facts.drains[drained.ticket]:
            yield f"the question of {question.child.agent_id} was drained after it had been closed"
        if question.child.operation in answered:
            yield f"the question of {question.child.agent_id} was drained after its answer"


# Answers


@checks("background.said-once", m.Turns)
def no_turn_repeats_an_answer(facts: Facts, drained: m.Turns) -> Problems:
    operations = [operation for turn in drained.value if (operation := operation_in(turn))]
    if facts.faults or facts.deaths:
        return  # a withdrawal may be lost, and then the history leaves the turn out
    for operation in operations:
        # A call cannot withdraw a turn that was put back, or is on the bus of its agent's earlier generation.
        out_of_reach = operation in facts.put_back or facts.withdrawn_from.get(operation) != drained.scope
        if out_of_reach and facts.said.get(operation) == "a call":
            continue
        if operation in facts.said or operations.count(operation) > 1:
            first = facts.said.get(operation, "a turn")
            yield f"the answer of {operation} was drained as a turn, after {first} had carried it"


# Events


@checks("event.stream", ANY_EVENT)
def gapless_and_nothing_after_the_terminal(facts: Facts, run: RunFacts, event: AnyEvent) -> Problems:
    if run.ended:
        yield f"{run.run.stream.run_id} has a {event.type} event after its terminal one"
    if event.run_id != run.run.stream.run_id or (run.seq is not None and event.seq != run.seq + 1):
        yield f"event {run.seq} of {run.run.stream.run_id} is followed by event {event.seq} of {event.run_id}"


@checks("event.bound", Subagent)
def events_land_on_the_spawning_run(facts: Facts, run: RunFacts, event: Subagent) -> Problems:
    if (run.run, event.call_id) not in facts.starting_calls:
        yield f"an event of {event.agent_id} landed on {run.run.stream.run_id}, which did not start it"


# Supervision


@checks("system.supervision", m.Purge)
def a_fault_fails_only_its_own_scope(facts: Facts, purge: m.Purge) -> Problems:
    scope = facts.scopes.get(purge.scope)
    if scope is None or facts.deaths or facts.host_errors:
        return
    if not any(fault.scope in (scope.id, scope.pool.id, scope.bus) for fault in facts.faults):
        yield f"scope {scope.id} was failed for a fault that was not its own"
