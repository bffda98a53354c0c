"""The question broker: who carries a question, whether an answer fits, and sweeping.

A question is pending until a batch of calls or a turn on the bus carries it, and is open until it
is answered, swept, or ignored twice. A prompt is a question for the person: it never reaches a model,
and waits in its conversation's queue until those before it have left.
"""

from dataclasses import dataclass

import msgspec

from retinue.actors import wording
from retinue.actors.logic import Logic
from retinue.protocol import messages as m
from retinue.protocol.outcomes import PendingQuestion
from retinue.protocol.schemas import misfit
from retinue.protocol.text import one_line

BY_TURN = -1


@dataclass(slots=True, eq=False)
class OpenQuestion:
    scope: int
    question: m.Question
    bus: int
    operation: str | None
    carrier: int | None = None  # a batch, or BY_TURN
    reminded: bool = False


class QuestionBroker(Logic):
    address = "broker"

    def __init__(self) -> None:
        super().__init__()
        self.scopes: dict[int, dict[int, OpenQuestion]] = {}
        self.prompts: dict[int, dict[int, None]] = {}

    def is_empty(self) -> bool:
        return not (self.scopes or self.prompts)

    def open_in(self, scope: int) -> dict[int, OpenQuestion]:
        """Gives a scope's open questions, by child."""
        return self.scopes.get(scope, {})

    def on_ask(self, message: m.Ask) -> None:
        question = message.question
        opened = OpenQuestion(message.scope, question, message.bus, message.operation)
        if question.shown:
            opened.carrier, opened.reminded = BY_TURN, question.shown > 1
        self.scopes.setdefault(message.scope, {})[question.child] = opened
        self.tell("composer", m.QuestionOpened(message.scope, question.child))

    # Carrying

    def on_carry(self, message: m.Carry) -> None:
        fresh, known = [], []
        for entry in self.open_in(message.scope).values():
            if entry.carrier is None:
                entry.carrier = message.batch
                fresh.append(entry.question)
            else:
                known.append(entry.question)
        self.tell("composer", m.Carried(message.scope, message.batch, tuple(fresh), tuple(known)))

    def on_uncarry(self, message: m.Uncarry) -> None:
        for entry in self.open_in(message.scope).values():
            if entry.carrier == message.batch:
                entry.carrier = None

    def on_announce(self, message: m.Announce) -> None:
        for entry in self.open_in(message.scope).values():
            if entry.carrier is None:
                entry.carrier = BY_TURN
                self.tell("bus", m.Push(entry.bus, wording.question_turn(entry.question), entry.operation))

    # Closing

    def on_offer(self, message: m.Offer) -> None:
        response = message.response
        entry = self.open_in(message.scope).get(message.child)
        if entry is None:
            asking = [other.question.agent_id for other in self.open_in(message.scope).values()]
            self.reject(message, wording.no_open_question(response.agent_id, asking))
        elif response.seen not in (0, entry.question.token):
            self.reject(message, wording.stale_answer(response.agent_id))
        elif problem := _problem(entry.question, response):
            self.reject(message, wording.misfit(entry.question, problem))
        else:
            verdict = wording.answered(response.agent_id, response.form == "decline", bool(entry.bus))
            resolved = _resolution(message.scope, entry.question.token, response)
            self.close(
                entry, "composer", m.Judged(message.scope, message.batch, message.index, verdict, resolved)
            )

    def reject(self, offer: m.Offer, text: str) -> None:
        self.tell("composer", m.Judged(offer.scope, offer.batch, offer.index, m.Verdict(text, True)))

    def on_ignored(self, message: m.Ignored) -> None:
        entry = self.open_in(message.scope).get(message.child)
        if entry is None or entry.question.token != message.token:
            return
        if entry.reminded:
            self.cancel(entry, wording.LEFT_UNANSWERED)
        else:
            entry.reminded = True
            self.tell("bus", m.Push(entry.bus, wording.reminder_turn(entry.question), entry.operation))

    def on_sweep(self, message: m.Sweep) -> None:
        if entry := self.open_in(message.scope).get(message.child):
            self.cancel(entry, message.reason)

    def on_purge(self, message: m.Purge) -> None:
        self.scopes.pop(message.scope, None)
        self.prompts.pop(message.scope, None)

    def cancel(self, entry: OpenQuestion, reason: str) -> None:
        self.close(entry, "host", m.Resolved(entry.scope, entry.question.token, "cancel", reason=reason))

    def close(self, entry: OpenQuestion, receiver: m.Address, news: m.Resolved | m.Judged) -> None:
        questions = self.scopes[entry.scope]
        del questions[entry.question.child]
        if not questions:
            del self.scopes[entry.scope]
        self.tell("composer", m.QuestionClosed(entry.scope, entry.question.child, entry.question.token))
        if entry.operation and (entry.carrier == BY_TURN or entry.reminded):
            # Nobody may learn that the question is gone while its turn can still be drained.
            self.tell("bus", m.Withdraw(entry.bus, entry.operation))
            self.tell("bus", m.Relay(entry.bus, receiver, news))
        else:
            self.tell(receiver, news)

    def on_list_questions(self, message: m.ListQuestions) -> None:
        entries = [entry for scope in message.scopes for entry in self.open_in(scope).values()]
        listed = tuple(
            PendingQuestion(
                entry.question.agent_id,
                str(entry.question.token),
                one_line(entry.question.message, wording.QUESTION_LINE_LIMIT),
                "pending" if entry.carrier is None else "delivered",
                entry.question.asked_at,
            )
            for entry in sorted(entries, key=lambda entry: entry.question.token)
        )
        self.tell("host", m.Questions(message.scope, message.ticket, listed))

    # Prompts

    def on_queue_prompt(self, message: m.QueuePrompt) -> None:
        queue = self.prompts.setdefault(message.scope, {})
        queue[message.ticket] = None
        if len(queue) == 1:
            self.tell("host", m.Flag(message.scope, message.ticket, True))

    def on_unqueue_prompt(self, message: m.UnqueuePrompt) -> None:
        queue = self.prompts.pop(message.scope, {})
        was_first = next(iter(queue), None) == message.ticket
        queue.pop(message.ticket, None)
        if not was_first:
            self.tell("host", m.Flag(message.scope, message.ticket, False))
        if queue:
            self.prompts[message.scope] = queue
            if was_first:
                self.tell("host", m.Flag(message.scope, next(iter(queue)), True))


def _problem(question: m.Question, response: m.Answer) -> str | None:
    if response.form == "decline":
        return None
    if question.schema is None:
        return None if response.form == "answer" else wording.NEEDS_PROSE
    if response.form == "answer":
        return wording.NEEDS_FIELDS
    return misfit(msgspec.json.decode(response.text), msgspec.json.decode(question.schema))


def _resolution(scope: int, token: int, response: m.Answer) -> m.Resolved:
    if response.form == "decline":
        return m.Resolved(scope, token, "decline", reason=response.text or None, call_id=response.call_id)
    content = (
        response.text
        if response.form == "fields"
        else msgspec.json.encode({"answer": response.text}).decode()
    )
    return m.Resolved(scope, token, "accept", content, call_id=response.call_id)
