"""The last step before a request: hooks check the user's new messages, and they and the notes add context."""

from itertools import takewhile

from retinue.agent_loop import wording
from retinue.agent_loop.conversation import LoopConversation
from retinue.protocol import Log, Message, Origin
from retinue.protocol import records as r
from retinue.runs.calls import LimitReached
from retinue.runs.hooks import Deny, answers
from retinue.system.shortage import patiently_on_loop

_ADDED, _BLOCKED = Origin(kind="context"), Origin(kind="blocked")


async def prepare_request(conversation: LoopConversation) -> None:
    """Runs the hooks. A message that one refuses is taken out, and if no other is left the run ends."""
    run, history = conversation.run, conversation.history
    added = await answers(run, "add_context")
    prompts = _unchecked(history.window) if run.hooks and run.link is None else []
    refusals = []
    for index, text in prompts:
        given = await answers(run, "before_prompt", text)
        if refusal := next((each for each in given if isinstance(each, Deny)), None):
            refusals.append(refusal.reason or "a hook refused the message")
            stand_in, head = Message("user", wording.PROMPT_BLOCKED, origin=_BLOCKED), history.window.head
            run.record(
                r.Shrunk(before=index + 1, messages=((index, stand_in),), head=head.content if head else "")
            )
        else:
            added += given
    added += await patiently_on_loop(_new_notes, conversation)
    newest = takewhile(lambda each: each.origin == _ADDED, reversed(history.window.messages))
    before_a_restart = {each.content for each in newest}
    for text in (each for each in added if isinstance(each, str)):
        if (notice := wording.added_context(text)) not in before_a_restart:
            conversation.add_notice(_ADDED.kind, notice)
    if refusals and len(refusals) == len(prompts) and not (history.run and history.run.replied):
        raise LimitReached("denied", refusals[0])
    for reason in refusals:
        run.publish(Log("warning", f"A message was kept from the model: {reason}"))


def _unchecked(window: r.Window) -> list[tuple[int, str]]:
    """Lists the user's messages since the last reply, with their places in the conversation."""
    newest_first = ((at, window.messages[at]) for at in reversed(range(len(window.messages))))
    since = takewhile(lambda each: each[1].role != "assistant" and each[1].origin != _ADDED, newest_first)
    return [(window.base + at, m.content) for at, m in since if m.role == "user" and not m.origin][::-1]


def _new_notes(conversation: LoopConversation) -> list[str]:
    """Lists the notes near the places that the last calls touched, unless the model still sees them."""
    notes_near, messages = conversation.settings.notes_near, conversation.history.window.messages
    if notes_near is None:
        return []
    calls = next((each.tool_calls for each in reversed(messages) if each.role == "assistant"), ())
    notes = dict.fromkeys(note for call in calls for note in notes_near(call))
    seen = {each.content for each in messages if each.origin == _ADDED} if notes else ()
    return [note for note in notes if wording.added_context(note) not in seen]
