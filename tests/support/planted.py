"""Faults planted in the production code, each with the rule that must catch it."""

import asyncio

from msgspec.structs import replace

from retinue.actors.broker import QuestionBroker
from retinue.actors.bus import CompletionBus
from retinue.actors.composer import Composer
from retinue.actors.supervisor import ChildSupervisor
from retinue.agent_loop import head, opening, rounds
from retinue.agent_loop import wording as loop_wording
from retinue.agent_loop.compaction import Compactor
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.long_texts import LongTexts
from retinue.delegation import task_tools
from retinue.delegation.batch import PendingBatch
from retinue.delegation.child import Delegation
from retinue.delegation.questions import Questions
from retinue.delegation.run_children import RunChildren
from retinue.hosting.agents.assignment import Assignment
from retinue.hosting.agents.dialects import Dialect
from retinue.protocol import Log, Message, Origin
from retinue.protocol import messages as m
from retinue.protocol.records import PromptAnswered, SubagentSettled
from retinue.runs.budget import Ledger
from retinue.runs.calls import current_batch
from retinue.runs.cancel_scope import CancelScope
from retinue.runs.core import RunCore
from retinue.runs.stream import Stream
from retinue.system.port import Port
from retinue.testing.simulator.sabotage import InjectedFault
from retinue.transcript.transcript import Transcript

PLANTED = {}


def caught_by(rule):
    def register(plant):
        PLANTED[plant.__name__] = plant, rule
        return plant

    return register


def around(patch, owner, name, wrapper):
    """`wrapper(real, self, ...)` takes the place of a method."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **named: wrapper(real, *args, **named))


def around_handler(patch, actor, kind, wrapper):
    real = actor.handlers[kind]
    patch.setitem(actor.handlers, kind, lambda self, message: wrapper(real, self, message))


def nothing(*_):
    pass


@caught_by("question.swept")
def no_sweep(patch):
    patch.setattr(Composer, "sweep", lambda _, scope, child, reason: scope.asking.pop(child.key, None))


@caught_by("background.said-once")
def unconfirmed_withdrawal(patch):
    """The composer withdraws the turn, and the host drains without waiting for that."""

    def send(real, port, receiver, message):
        if not (isinstance(message, m.Settle) and message.collected):
            real(port, receiver, message)

    def finish(real, composer, scope, batch, *more):
        real(composer, scope, batch, *more)
        for verdict in batch.verdicts.values():
            if verdict.origin and verdict.origin.operation:
                composer.tell("bus", m.Settle(scope.bus, verdict.origin.operation, collected=True))

    around(patch, Port, "send", send)
    around(patch, Composer, "finish", finish)


@caught_by("guard.max-live")
def slot_freed_at_result(patch):
    around_handler(patch, Composer, m.Ended, lambda real, it, ended: real(it, replace(ended, drained=True)))


@caught_by("guard.queue")
def queue_never_served(patch):
    patch.setattr(ChildSupervisor, "serve", nothing)


@caught_by("guard.lend")
def slot_never_lent(patch):
    around_handler(
        patch, ChildSupervisor, m.OpenScope, lambda real, it, got: real(it, replace(got, parent=0))
    )


@caught_by("life.slot")
def drained_reported_at_result(patch):
    patch.setattr(Delegation, "is_busy", property(lambda child: child._spawning is not None))


@caught_by("provider.batch")
def batch_returns_with_a_call_unready(patch):
    def advance(real, composer, scope, batch):
        if batch.unready and len(batch.verdicts) == 1 and 0 in batch.verdicts:
            composer.finish(scope, batch)
        real(composer, scope, batch)

    around(patch, Composer, "advance", advance)


@caught_by("loop.well-formed")
def calls_that_never_ran_get_no_result(patch):
    patch.setattr(LoopConversation, "close_calls", lambda *_: [])


@caught_by("life.settle-once")
def end_recorded_twice(patch):
    around(patch, Delegation, "_record_end", lambda real, *args: real(*args) and real(*args))


@caught_by("life.settle-once")
def end_recorded_late(patch):
    def record(real, run, payload):
        if isinstance(payload, SubagentSettled):
            run.loop.call_later(0.01, real, run, payload)
        else:
            real(run, payload)

    around(patch, RunCore, "record", record)


@caught_by("spend.subtree")
def billed_again_at_settle(patch):
    def record_end(real, child, *args):
        if child.run and child.run.ledger.spent:
            child.parent.ledger.charge(child.run.ledger.spent)
        return real(child, *args)

    around(patch, Delegation, "_record_end", record_end)


@caught_by("spend.subtree")
def parent_billed_late(patch):
    def charge(real, ledger, spent):
        parent, ledger.parent = ledger.parent, None
        real(ledger, spent)
        ledger.parent = parent
        if parent:
            asyncio.get_running_loop().call_later(0.01, parent.charge, spent)

    around(patch, Ledger, "charge", charge)


@caught_by("cancel.cascade")
def stop_does_not_cascade(patch):
    patch.setattr(ChildSupervisor, "stop_scope", nothing)


@caught_by("cancel.cascade")
def request_starts_while_a_stop_is_on_its_way(patch):
    patch.setattr(CancelScope, "stopped", property(lambda scope: scope.cause is not None))


@caught_by("cancel.window")
def task_stop_does_nothing(patch):
    patch.setattr(Composer, "stop_child", nothing)


@caught_by("system.no-deadlock")
def stop_overtakes_admission(patch):
    def send(real, port, receiver, message):
        real(port, "supervisor" if isinstance(message, m.Stop | m.CloseScope) else receiver, message)

    around(patch, Port, "send", send)


@caught_by("question.swept")
def question_bypasses_the_composer(patch):
    def send(real, port, receiver, message):
        if isinstance(message, m.Ask):
            real(port, "broker", message)
        real(port, receiver, message)

    def tell(real, actor, receiver, message):
        if not isinstance(message, m.Ask):
            real(actor, receiver, message)

    around(patch, Port, "send", send)
    around(patch, Composer, "tell", tell)


@caught_by("question.blunt")
def question_releases_no_parked_call(patch):
    patch.setattr(Composer, "offer_question", nothing)


@caught_by("question.answer")
def wait_is_ruled_on_before_its_batchs_answer(patch):
    def wait(real, composer, scope, call):
        if scope.asking and call.child.key in scope.asking:
            call.batch.verdicts[call.index] = m.Verdict("STATUS: interim", origin=Origin(kind="interim"))
        else:
            real(composer, scope, call)

    around(patch, Composer, "wait", wait)


@caught_by("question.once")
def carrier_is_forgotten(patch):
    def on_carry(real, broker, message):
        real(broker, message)
        broker.on_uncarry(message)

    around_handler(patch, QuestionBroker, m.Carry, on_carry)


@caught_by("question.refusal")
def answer_goes_to_the_wrong_child(patch):
    def on_offer(real, broker, message):
        real(
            broker,
            replace(
                message,
                child=next(iter(broker.open_in(message.scope)), message.child),
                response=replace(message.response, seen=0),
            ),
        )

    around_handler(patch, QuestionBroker, m.Offer, on_offer)


@caught_by("question.wait")
def collected_answer_is_reworded(patch):
    def on_ended(real, composer, message):
        child = composer.scopes[message.scope].running[message.child]
        real(composer, message)
        child.verdict = replace(message.verdict, text="It has ended.")

    around_handler(patch, Composer, m.Ended, on_ended)


@caught_by("background.question")
def question_turn_outlives_its_question(patch):
    around_handler(patch, CompletionBus, m.Push, lambda real, bus, push: real(bus, replace(push, about=None)))


@caught_by("background.said-once")
def turn_is_dropped(patch):
    around_handler(
        patch, CompletionBus, m.Settle, lambda real, bus, it: real(bus, replace(it, deliverable=None))
    )


@caught_by("background.said-once")
def history_takes_a_turn_that_it_has_had(patch):
    """Only a fault in an actor can lose a withdrawal, so here the bus loses them all and then raises."""

    def on_settle(real, bus, settle):
        if settle.collected:
            raise InjectedFault("the withdrawal is lost")
        real(bus, replace(settle, held=False))

    def add_turn(conversation, turn):
        conversation.add(Message("user", turn.body, origin=turn.origin or Origin(kind=turn.kind)))

    around_handler(patch, CompletionBus, m.Settle, on_settle)
    patch.setattr(LoopConversation, "add_turn", add_turn)


@caught_by("background.closed")
def cancelled_run_leaves_its_operations_open(patch):
    patch.setattr(RunCore, "_leave_bus", nothing)
    around_handler(
        patch,
        CompletionBus,
        m.Settle,
        lambda real, bus, it: (it.deliverable or it.collected) and real(bus, it),
    )


@caught_by("question.park-hooks")
def abandoned_batch_never_unparks(patch):
    patch.setattr(PendingBatch, "unpark_all", nothing)


@caught_by("event.stream")
def event_after_the_terminal(patch):
    def close(stream, terminal, again=False):
        stream.last = stream.publish(terminal, again)
        stream.publish(Log("info", "one more"))

    patch.setattr(Stream, "close", close)


@caught_by("event.bound")
def events_go_to_the_pools_newest_run(patch):
    def attach(real, run, link):
        real(run, link)
        run.stream.parent = next(reversed(link.home.pool.scopes), link.parent).stream

    around(patch, RunCore, "attach", attach)


@caught_by("agent.send")
def message_to_a_running_agent_is_dropped(patch):
    patch.setattr(Assignment, "tell", lambda assignment, message: not assignment.ending)


@caught_by("system.no-leftovers")
def pool_is_never_forgotten(patch):
    patch.setitem(ChildSupervisor.handlers, m.ClosePool, nothing)


@caught_by("system.supervision")
def fault_fails_every_scope(patch):
    patch.setattr(RunChildren, "depends_on", lambda scope, failed: True)


# Small windows


@caught_by("context.unread")
def unread_results_become_pointers_with_no_file(patch):
    patch.setattr(LongTexts, "keep", lambda *_: "nowhere")


@caught_by("context.unread")
def unread_messages_are_summarised_with_no_pointer(patch):
    patch.setattr(loop_wording, "set_aside", lambda place, is_summarised: "")
    patch.setattr(Compactor, "_first_unread", lambda room: len(room._conversation.history.window.messages))


@caught_by("context.open-work")
def summary_names_no_agent(patch):
    patch.setattr(head, "_open_work", lambda *_, **__: [])


@caught_by("context.open-work")
def summary_drops_an_open_question(patch):
    patch.setattr(loop_wording, "asking", lambda agent_id, question: f"- {agent_id}")


@caught_by("context.open-work")
def summary_drops_the_request(patch):
    patch.setattr(loop_wording, "current_request", lambda texts: "")


@caught_by("context.endless")
def failed_summary_cuts_nothing(patch):
    def record(real, room, step, payload):
        if step != "cut":
            real(room, step, payload)

    around(patch, Compactor, "_record", record)


# Crashes


@caught_by("durable.effects")
def started_call_is_repeated(patch):
    patch.setattr(rounds, "may_have_started", lambda history: set())


@caught_by("durable.effects")
def tool_runs_before_its_start_is_stored(patch):
    around(patch, RunCore, "save", lambda real, run: asyncio.sleep(0) if current_batch() else real(run))


@caught_by("durable.paid-once")
def request_does_not_wait_for_the_store(patch):
    around(patch, RunCore, "save", lambda real, run: real(run) if current_batch() else asyncio.sleep(0))


@caught_by("durable.paid-once")
def resumed_child_gets_its_brief_again(patch):
    def start(real, assignment, *args):
        earlier, assignment.earlier = assignment.earlier, None
        try:
            return real(assignment, *args)
        finally:
            assignment.earlier = earlier

    around(patch, Assignment, "_start", start)


@caught_by("durable.spend")
def unsettled_childrens_spend_is_forgotten(patch):
    patch.setattr(Transcript, "spent_below", nothing)


@caught_by("durable.spend")
def resumed_child_bills_its_parent_again(patch):
    def carry_over(real, ledger, spent, *more):
        real(ledger, spent, *more)
        if spent and ledger.parent:
            ledger.parent.charge(spent)

    around(patch, Ledger, "carry_over", carry_over)


@caught_by("durable.same")
def answer_on_record_is_never_told(patch):
    patch.setattr(LoopConversation, "add_answer", nothing)


@caught_by("durable.same")
def stored_message_is_read_again(patch):
    def resume(real, conversation, *more):
        for message in conversation.history.view():
            if message.content.endswith("_read") and message.role == "user":
                conversation.run.post(message.content)
        return real(conversation, *more)

    around(patch, opening, "_resume", resume)


@caught_by("durable.resume")
def children_are_not_resumed(patch):
    patch.setattr(task_tools, "child_of", lambda run, call_id: None)
    patch.setattr(Dialect, "can_resume", lambda *_: False)


@caught_by("durable.resume")
def question_is_not_reopened(patch):
    patch.setattr(Questions, "reopen", nothing)


@caught_by("durable.prompt")
def open_prompt_passes_for_approved(patch):
    def resume(real, conversation, *more):
        for prompt in conversation.history.prompts.values():
            prompt.answer = PromptAnswered(id=prompt.opened.id, reply="once")
        return real(conversation, *more)

    around(patch, opening, "_resume", resume)
