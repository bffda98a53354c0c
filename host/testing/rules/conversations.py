"""Checkers of what a model was shown. They need a scenario that hands over its conversations."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from retinue.protocol import Message
from retinue.testing.rules.facts import is_stand_in

Problem = tuple[str, str]  # the rule, and what is wrong

_QUESTION_END = re.compile(r"the end of question \d+\.")


def long_question(number: int) -> str:
    """Too long for one line, so that its end is seen only where it is shown in full."""
    return f"Question {number}: {'which way? ' * 20}That is the end of question {number}."


def problems_in(messages: Sequence[Message]) -> Iterator[Problem]:
    yield from each_call_has_one_result(messages)
    yield from _each_question_is_whole_once(messages)
    yield from _each_answer_is_said_once(messages)


def each_call_has_one_result(messages: Sequence[Message]) -> Iterator[Problem]:
    calls = [call.id for message in messages for call in message.tool_calls]
    results = [message.tool_call_id for message in messages if message.role == "tool"]
    if calls != results:
        yield "loop.well-formed", f"the calls {calls} have the results {results}"


def _each_question_is_whole_once(messages: Sequence[Message]) -> Iterator[Problem]:
    ends = Counter(end for message in messages for end in _QUESTION_END.findall(message.content))
    for end, count in ends.items():
        if count > 1:
            yield "question.once", f"the model read {end[:-1]} {count} times"


def _each_answer_is_said_once(messages: Sequence[Message]) -> Iterator[Problem]:
    said: set[tuple[str | None, bool]] = set()
    words: dict[str | None, str] = {}
    for message in messages:
        if (origin := message.origin) is None or origin.kind != "subagent":
            continue
        key = origin.call_id, is_stand_in(message.content)
        if message.role == "user" and key in said:
            yield "background.said-once", f"a turn repeats the answer of {origin.agent_id}"
        if message.role == "tool" and words.setdefault(origin.call_id, message.content) != message.content:
            yield "question.wait", f"two calls gave the answer of {origin.agent_id} in different words"
        said.add(key)
