"""Noticing that a small parent is going round in a circle, and giving up for it.

When a child fails, such a model hands the failure to the next child as its brief, and so on without end.
"""

import re
from collections.abc import Sequence

from retinue.hosting.small import wording
from retinue.protocol import Message, ToolCall
from retinue.protocol.chat import arguments_of

MAX_ECHOES = 2  # Handing one agent's report to another can be the job.
MAX_ROUNDS = 12  # This ends a circle whose briefs are worded afresh each time.
_ALIKE = 0.6  # of all the words in two texts, the share that are in both
_BRIEFING = ("agent", wording.BACKGROUND, "task", "send_message")


def is_circling(shown: Sequence[Message]) -> bool:
    """Whether the newest calls would go round again. `shown` is the conversation as the model reads it."""
    heard: list[set[str]] = []
    briefs: list[set[str]] = []
    rounds = echoes = 0
    for message in _since_the_request(shown):
        if message.role != "assistant":
            heard.append(_words(message.content))
        elif briefs := [_words(_brief(call)) for call in message.tool_calls if call.name in _BRIEFING]:
            rounds += 1
            echoes += any(_are_alike(brief, news) for brief in briefs for news in heard)
    return bool(briefs) and (echoes > MAX_ECHOES or rounds > MAX_ROUNDS)


def last_words(messages: Sequence[Message]) -> str:
    """Words the answer from the children's reports, since a lost parent would make one up."""
    answers = (
        each for each in _since_the_request(messages) if each.origin and each.origin.kind == "subagent"
    )
    return wording.giving_up(list(dict.fromkeys(each.body.strip() for each in answers)))


def _since_the_request(messages: Sequence[Message]) -> Sequence[Message]:
    requests = (index for index, each in enumerate(messages) if each.role == "user" and not each.origin)
    return messages[max(requests, default=-1) + 1 :]


def _brief(call: ToolCall) -> str:
    arguments = arguments_of(call)
    return str(arguments.get("prompt") or arguments.get("message") or "")


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _are_alike(first: set[str], second: set[str]) -> bool:
    return len(first & second) > _ALIKE * len(first | second)
