"""Checkers of what a model was shown. They need a scenario that hands over its conversations.

`recorded` are all of a conversation's messages as they entered it, whatever has been shortened since.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from retinue.actors.wording import unknown_agent
from retinue.protocol import Message
from retinue.testing.rules.facts import is_stand_in
from retinue.testing.simulator.loop import report

Fetch = Callable[[str], bytes | None]  # it follows a pointer

_QUESTION_END = re.compile(r"the end of question \d+\.")
_POINTER = re.compile(r"result-[0-9a-f]{16}\.txt")
_LEFT_OUT = re.compile(r"^- and \d+ more$", re.MULTILINE)
_HEAD = 100


def long_question(number: int) -> str:
    """Makes a question too long for one line, so that its end is seen only where it is shown in full."""
    return f"Question {number}: {'which way? ' * 20}That is the end of question {number}."


def split_at_unread(messages: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    replies = (index + 1 for index, message in enumerate(messages) if message.role == "assistant")
    first = max(replies, default=0)
    return messages[:first], messages[first:]


def check_conversation(recorded: Sequence[Message]) -> None:
    _check_calls(recorded)
    for end, count in Counter(
        end for each in recorded for end in _QUESTION_END.findall(each.content)
    ).items():
        if count > 1:
            report("question.once", f"the model read {end[:-1]} {count} times")
    said: set[tuple[str | None, bool]] = set()
    words: dict[str | None, str] = {}
    for message in recorded:
        if (origin := message.origin) is None or origin.kind != "subagent":
            continue
        key = origin.call_id, is_stand_in(message.content)
        if message.role == "user" and key in said:  # a wait may ask for an answer again
            report("background.said-once", f"a turn repeats the answer of {origin.agent_id}")
        if message.role == "tool" and words.setdefault(origin.call_id, message.content) != message.content:
            report("question.wait", f"two calls gave the answer of {origin.agent_id} in different words")
        said.add(key)


def check_request(
    request: Sequence[Message], recorded: Sequence[Message], fetch: Fetch, open_work: Sequence[str] = ()
) -> None:
    """`open_work` has the open questions, and the ids of the agents that run or can be continued."""
    _check_calls(request)
    read, unread = split_at_unread(recorded)
    summary = "".join(each.content for each in request if each.origin and each.origin.kind == "summary")
    for message in unread:
        is_shown = message in request or any(_is_excerpt(each, message, fetch) for each in request)
        if not (is_shown or _leads_to(summary, message.body, fetch)):
            report("context.unread", f"the model never gets to read {message.content[:_HEAD]!r}")
    shown = "\n".join(each.content for each in request)
    prompts = [each.content for each in recorded if each.role == "user" and not each.origin]
    if prompts and prompts[-1] not in shown:
        report("context.open-work", f"the model no longer sees its request, {prompts[-1]!r}")
    before = "\n".join(each.content for each in read if each.role != "assistant")
    for work in () if _LEFT_OUT.search(summary) else open_work:
        # A model may guess an id before any agent has it, and the refusal tells it of no agent.
        if work not in shown and work in before.replace(unknown_agent(work), ""):
            report("context.open-work", f"the model no longer sees {work[:20]}")


def _check_calls(messages: Sequence[Message]) -> None:
    calls = [call.id for message in messages for call in message.tool_calls]
    results = [message.tool_call_id for message in messages if message.role == "tool"]
    if calls != results:
        report("loop.well-formed", f"the calls {calls} have the results {results}")


def _is_excerpt(shown: Message, whole: Message, fetch: Fetch) -> bool:
    origin = whole.origin
    return (
        (shown.origin, shown.tool_call_id) == (origin, whole.tool_call_id)
        and shown.body.startswith(whole.body[:_HEAD])
        and not (origin and origin.kind == "subagent" and str(origin.agent_id) not in shown.content)
        and _leads_to(shown.content, whole.body, fetch)
    )


def _leads_to(text: str, whole: str, fetch: Fetch) -> bool:
    """Whether the text has the whole, or pointers that lead to it. An excerpt has its own pointer."""
    if any(each in text for each in (whole, "\n> ".join(whole.splitlines()), *_POINTER.findall(whole))):
        return True
    return any(_leads_to((fetch(name) or b"").decode(), whole, fetch) for name in _POINTER.findall(text))
