"""Each actor message as a phrase in a story."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from retinue.protocol import Deliverable
from retinue.protocol import messages as m
from retinue.protocol.text import one_line

# `who` is the child that the message is about.
_PHRASES: dict[type, Callable[[Any, str], str]] = {
    m.OpenScope: lambda it, _: f"open scope {it.scope}" + (f", with bus {it.bus}" if it.bus else ""),
    m.Stop: lambda it, _: f"stop the children of scope {it.scope}",
    m.CloseScope: lambda it, _: f"the run of scope {it.scope} has ended",
    m.ScopeClosed: lambda it, _: f"scope {it.scope} is closed",
    m.ClosePool: lambda it, _: f"forget pool {it.scope}",
    m.Fault: lambda it, _: f"a handler failed in scope {it.scope}: {it.error}",
    m.Purge: lambda it, _: f"end the failed scope {it.scope}",
    m.Delegate: lambda it, who: f"admit {who} again?" if it.agent_id else f"admit {who}?",
    m.BatchDone: lambda it, _: f"batch {it.batch} returns {_list(_quote(v.text) for v in it.verdicts)}",
    m.Taken: lambda it, _: f"the results of batch {it.batch} were taken",
    m.Abandoned: lambda it, _: f"batch {it.batch} is abandoned",
    m.Parked: lambda it, _: f"a call of batch {it.batch} parks on {it.agent_id}",
    m.Unparked: lambda it, _: f"a call of batch {it.batch} unparks as {it.outcome}",
    m.NotAdmitted: lambda it, who: f"{who} is refused: {_quote(it.text)}",
    m.Admitted: lambda it, who: f"{who} is {'queued' if it.queued else 'admitted'}",
    m.Dequeued: lambda _, who: f"{who} has its slot",
    m.Started: lambda _, who: f"{who} has started",
    m.StopChild: lambda _, who: f"stop {who}",
    m.StopSignal: lambda _, who: f"{who} is to stop now",
    m.Ended: lambda it, who: (
        f"{who} has ended{' and drained' if it.drained else ''}: {_quote(it.verdict.text)}"
    ),
    m.Drained: lambda _, who: f"{who} has drained",
    m.Wedged: lambda _, who: f"{who} is wedged",
    m.Ask: lambda it, _: (
        f"{it.question.agent_id} asks question {it.question.token}: {_quote(it.question.message)}"
    ),
    m.Sweep: lambda it, who: f"cancel any question of {who}: {it.reason}",
    m.QuestionOpened: lambda _, who: f"{who} has a question open",
    m.QuestionClosed: lambda _, who: f"the question of {who} is closed",
    m.Carry: lambda it, _: f"which questions is batch {it.batch} to carry?",
    m.Carried: lambda it, _: (
        f"batch {it.batch} carries {_list(f'question {question.token}' for question in it.fresh)} in full"
    ),
    m.Uncarry: lambda it, _: f"batch {it.batch} did not deliver its questions",
    m.Announce: lambda it, _: f"make turns of the pending questions of scope {it.scope}",
    m.Offer: lambda it, who: f"an answer for {who}: {_quote(it.response.text)}",
    m.Resolved: lambda it, _: f"question {it.token} resolves as {it.action}",
    m.Judged: lambda it, _: f"the answer in batch {it.batch} is {'taken' if it.resolved else 'refused'}",
    m.Ignored: lambda _, who: f"the model ended its turn without answering {who}",
    m.OpenOperation: lambda it, _: f"open {it.operation.id} on bus {it.scope}",
    m.OperationOpened: lambda it, _: f"{it.operation} is {'refused' if it.refusal else 'open'}",
    m.Settle: lambda it, _: f"settle {it.operation}{_manner(it)}",
    m.Unhold: lambda it, _: f"queue the held turn of {it.operation}",
    m.Push: lambda it, _: f"queue {_turns([it.deliverable])}",
    m.Withdraw: lambda it, _: f"withdraw the news about {it.about}",
    m.Restore: lambda it, _: f"put back {_turns(it.deliverables)}",
    m.CloseAll: lambda it, _: f"stop waiting for what is open on bus {it.scope}",
    m.Clear: lambda it, _: f"forget bus {it.scope}",
    m.Ping: lambda it, _: f"reply once pool {it.scope} has caught up",
    m.ListQuestions: lambda it, _: f"list the questions of pool {it.scope}",
    m.Survey: lambda it, _: f"how does bus {it.scope} stand?",
    m.AwaitNews: lambda it, _: f"wake me for bus {it.scope}",
    m.Disown: lambda it, _: f"close what the failed scope {it.owner} has on bus {it.scope}",
    m.Hurry: lambda it, _: f"the person has spoken: release the calls of scope {it.scope}",
    m.QueuePrompt: lambda it, _: f"prompt {it.ticket} waits for its turn",
    m.UnqueuePrompt: lambda it, _: f"prompt {it.ticket} leaves the queue",
    m.TakeTurns: lambda it, _: f"drain bus {it.scope}",
    m.Turns: lambda it, _: f"bus {it.scope} gives {_turns(it.value)}",
}


def tell(message: m.ActorMessage, names: Mapping[int, str]) -> str:
    """`names` has the agent id of each child that was admitted."""
    if isinstance(message, m.Relay):
        return f"pass on to the {message.to}: {tell(message.message, names)}"
    if isinstance(message, m.Batch):
        return (
            f"batch {message.batch} of scope {message.scope}: {_list(_call(c, names) for c in message.calls)}"
        )
    if phrase := _PHRASES.get(type(message)):
        return phrase(message, _who(getattr(message, "child", 0), names))
    return f"the reply is {message.value}" if isinstance(message, m.QueryResult) else repr(message)


def _call(call: m.Delegate | m.Wait | m.Halt | m.Answer, names: Mapping[int, str]) -> str:
    if isinstance(call, m.Delegate):
        return f"{'continue' if call.agent_id else 'start'} {_who(call.child, names)}"
    verb = "wait for" if isinstance(call, m.Wait) else "stop" if isinstance(call, m.Halt) else "answer"
    return f"{verb} {call.agent_id}"


def _who(child: int, names: Mapping[int, str]) -> str:
    return names.get(child, f"child {child}")


def _manner(settle: m.Settle) -> str:
    if settle.collected:
        return ", which a call has carried"
    if settle.deliverable is None:
        return ", with no turn"
    return ", and hold its turn" if settle.held else ", and queue its turn"


def _turns(turns: Iterable[Deliverable]) -> str:
    return _list(f"a {turn.kind} turn of {dict(turn.extras).get('agent-id', 'the host')}" for turn in turns)


def _list(parts: Iterable[str]) -> str:
    return ", ".join(parts) or "nothing"


def _quote(text: str) -> str:
    return f"'{one_line(text, 44)}'"
