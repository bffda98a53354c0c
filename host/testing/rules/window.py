"""Checkers of what a request still shows, once its conversation has had to be shortened."""

import re
from collections.abc import Callable, Iterator, Sequence

from retinue.protocol import Message
from retinue.testing.rules.conversations import Problem
from retinue.testing.rules.facts import ChildFacts

AGENT_ID = re.compile(r"\b(?:worker|general-purpose)-\d+")
_POINTER = re.compile(r"result-[0-9a-f]{16}\.txt")
_LEFT_OUT = re.compile(r"^- and \d+ more$", re.MULTILINE)
_HEAD = 100


def split_at_unread(messages: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    replies = (index + 1 for index, message in enumerate(messages) if message.role == "assistant")
    first = max(replies, default=0)
    return messages[:first], messages[first:]


class Shown:
    """One request. `recorded` are all the conversation's messages as they entered it, and `fetch` follows a
    pointer.
    """

    def __init__(
        self, request: Sequence[Message], recorded: Sequence[Message], fetch: Callable[[str], bytes | None]
    ) -> None:
        self._request, self._recorded, self._fetch = request, recorded, fetch
        self._read, self._unread = split_at_unread(recorded)
        self._head = "".join(
            each.content for each in request if each.origin and each.origin.kind == "summary"
        )
        self._text = "\n".join(each.content for each in request)

    def problems_with_unread(self) -> Iterator[Problem]:
        for message in self._unread:
            if not (message in self._request or self._is_excerpted(message) or self._is_set_aside(message)):
                yield "context.unread", f"the model never gets to read {message.content[:_HEAD]!r}"

    def _is_excerpted(self, message: Message) -> bool:
        is_answer = message.origin and message.origin.kind == "subagent"
        return any(
            (each.origin, each.tool_call_id) == (message.origin, message.tool_call_id)
            and each.body.startswith(message.body[:_HEAD])
            and not (is_answer and message.origin and str(message.origin.agent_id) not in each.content)
            and self._leads_to(each.content, message.body)
            for each in self._request
        )

    def _is_set_aside(self, message: Message) -> bool:
        return self._leads_to(self._head, message.body)

    def _leads_to(self, text: str, whole: str) -> bool:
        """What entered as an excerpt already is kept by its own pointer."""
        if any(each in text for each in (whole, "\n> ".join(whole.splitlines()), *_POINTER.findall(whole))):
            return True
        files = (self._fetch(name) or b"" for name in _POINTER.findall(text))
        return any(self._leads_to(file.decode(), whole) for file in files)

    def problems_with_open_work(
        self, children: Sequence[ChildFacts], questions: Sequence[str]
    ) -> Iterator[Problem]:
        """`children` are running or can be continued, and `questions` are open."""
        prompts = [each.content for each in self._recorded if each.role == "user" and not each.origin]
        if prompts and prompts[-1] not in self._text:
            yield "context.open-work", f"the model no longer sees its request, {prompts[-1]!r}"
        if _LEFT_OUT.search(self._head):
            return
        before = "\n".join(each.content for each in self._read if each.role != "assistant")
        gone = set(AGENT_ID.findall(before)) - set(AGENT_ID.findall(self._text))
        for child in children:
            if child.agent_id in gone:
                yield "context.open-work", f"the model no longer sees its agent {child.agent_id}"
        for question in questions:
            if question in before and question not in self._text:
                yield "context.open-work", f"the model no longer sees the open {question[:12]}"
