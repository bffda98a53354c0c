"""The words in which the actors answer a model: what happened, and what to do next."""

import html
from collections.abc import Sequence

from retinue.protocol.chat import Origin
from retinue.protocol.messages import Question, Verdict
from retinue.protocol.outcomes import Deliverable
from retinue.protocol.text import one_line

QUESTION_LINE_LIMIT = 200
LISTED_QUESTIONS = 32
AUTOMATED = "[Automated message, not from the user]"

AGENT_ENDED = "the agent has ended"
AGENT_STOPPED = "the agent is being stopped"
AGENT_UNKNOWN = "no running agent has this id"
ALREADY_ASKING = "this agent already has a question open"
LEFT_UNANSWERED = "the parent ended its turn twice without answering"


def too_many_live(live: int, limit: int, has_children: bool) -> str:
    advice = (
        "Call again once one of yours has finished."
        if has_children
        else "None of them is yours, so do this work yourself."
    )
    return f"Not started: {live} agents are already running, and the limit is {limit}. {advice}"


def too_many_identical(agent_type: str, limit: int) -> str:
    return (
        f"Not started: {agent_type} has already had this same prompt {limit} times, which is the limit. "
        "Use the results you have, change the prompt, or do the work yourself."
    )


def duplicate_operation(operation: str) -> str:
    return f"an operation with the id {operation!r} is already open"


def bus_full(outstanding: int, limit: int) -> str:
    return f"{outstanding} background operations are outstanding, and the limit is {limit}"


def not_opened(refusal: str) -> str:
    return f"Not started: {refusal}. Call again once one of them has reported."


def started(agent_id: str, has_bus: bool, queued: bool = False) -> Verdict:
    where = (
        "Its answer will arrive by itself, as an automated message in this conversation. "
        "Go on with other work, or end your turn: that is safe, and you will be woken. "
        "Call task_wait only if you can do nothing without it."
        if has_bus
        else "Its answer will not arrive by itself. Call task_wait with this agent-id to get it."
    )
    if queued:
        where += " It is queued, and begins when another agent has finished."
    return _working(agent_id, f"STATUS: started\nagent-id: {agent_id}\n{where}")


def unknown_agent(agent_id: str) -> str:
    return (
        f"You have no agent with the id {one_line(agent_id, 80)!r}. The id may be mistyped, or belong to "
        "another agent, or the call that should have started it was refused. "
        "Use an id from one of your own results."
    )


def already_ended(agent_id: str) -> str:
    return f"{agent_id} has already ended, and waits for nothing. Call task_wait if you need its result."


def stopping(agent_id: str) -> str:
    return f"{agent_id} has been told to stop. Call task_wait if you need to see how it ends."


def interim(
    agent_id: str, asking: bool, in_full: Sequence[Question], still_open: Sequence[Question], has_bus: bool
) -> Verdict:
    tokens = {question.token for question in in_full}
    others = [each for each in still_open[: LISTED_QUESTIONS + len(in_full)] if each.token not in tokens]
    more = len(still_open) - len(in_full) - len(others)
    state = "is waiting for your answer" if asking else "is still running"
    parts = [f"STATUS: interim\n{agent_id} {state}. This is not its result."]
    parts += [f"{q.agent_id} asks:\n{q.message}\n\n{_how_to_answer(q)}" for q in in_full]
    if others:
        lines = [_line(question) for question in others] + ([f"- and {more} more"] if more else [])
        parts.append("Open questions, each to be answered with task_answer:\n" + "\n".join(lines))
    then = (
        "its result will arrive by itself; task_wait also gives it."
        if has_bus
        else "call task_wait for its result. If you end your turn first, it is stopped."
    )
    if in_full or others:
        parts.append(
            f"No call can wait while a question is open. Once all are answered, as for {agent_id}: {then}"
        )
    else:
        parts.append(f"The user has sent a message, which follows. Attend to it. As for {agent_id}: {then}")
    questions = tuple((question.agent_id, question.message) for question in in_full)
    return Verdict("\n\n".join(parts), origin=Origin(kind="interim", agent_id=agent_id, questions=questions))


def question_turn(question: Question) -> Deliverable:
    head = f"{AUTOMATED} Your agent {question.agent_id} asks, and waits for your answer:"
    return _turn("question", question, head, question.message, _how_to_answer(question))


def reminder_turn(question: Question) -> Deliverable:
    head = f"{AUTOMATED} You ended your turn with a question still open:"
    tail = f"{_how_to_answer(question)} If you end your turn again, it goes on without an answer."
    return _turn("reminder", question, head, _line(question), tail)


def no_open_question(agent_id: str, asking: Sequence[str]) -> str:
    waiting = f" These are waiting for an answer: {', '.join(asking[:LISTED_QUESTIONS])}." if asking else ""
    return (
        f"{agent_id} has no open question: it asked none, or it has been answered already.{waiting} "
        f"Call task_wait for the result of {agent_id}."
    )


def stale_answer(agent_id: str) -> str:
    return (
        f"Not delivered: the question of {agent_id} that you saw is closed, and it has since asked another. "
        "Call task_wait to read that one, then answer it."
    )


def misfit(question: Question, problem: str) -> str:
    return f"Not delivered: {problem}. The question is still open. {_how_to_answer(question)}"


_IF_UNSURE = " If only the user knows, call ask_user first: the question stays open."
NEEDS_FIELDS = "this question has a schema, so prose does not answer it"
NEEDS_PROSE = "this question has no schema, so it takes no fields"


def answered(agent_id: str, declined: bool, has_bus: bool) -> Verdict:
    then = "Its result will arrive by itself." if has_bus else "Call task_wait for its result."
    return _working(
        agent_id, f"{agent_id} has your {'refusal' if declined else 'answer'} and goes on. {then}"
    )


def _working(agent_id: str, text: str) -> Verdict:
    return Verdict(text, origin=Origin(kind="working", agent_id=agent_id))


def _how_to_answer(question: Question) -> str:
    form = f"`fields` that fit this JSON Schema: {question.schema}" if question.schema else "your `answer`"
    unsure = _IF_UNSURE if question.may_ask_user else ""
    return f'Call task_answer with agent-id "{question.agent_id}" and {form}, or with `decline`.{unsure}'


def _turn(kind: str, question: Question, head: str, body: str, tail: str) -> Deliverable:
    extras = (("agent-id", question.agent_id), ("token", str(question.token)))
    body = html.escape(body, quote=False) if question.escape else body
    questions = ((question.agent_id, question.message),)
    origin = Origin(kind=kind, agent_id=question.agent_id, question=question.token, questions=questions)
    return Deliverable(kind, head, body, tail, extras, origin)


def _line(question: Question) -> str:
    return f"- {question.agent_id}: {one_line(question.message, QUESTION_LINE_LIMIT)}"
