"""A conversation with a model, in a form that belongs to no provider."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from retinue.protocol.attachments import Attachment
from retinue.protocol.spend import Spent
from retinue.protocol.text import json_object
from retinue.protocol.value import Value


class ToolSpec(Value, frozen=True):
    """A tool as it is declared to a model. `parameters` is a JSON Schema.

    With `safe_to_repeat`, a call that a crash cut short is run again. Such a call is stored first, so
    that it keeps its `call_key`. A `keyless` tool gives that key to nobody, and so need not wait.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    safe_to_repeat: bool = False
    keyless: bool = False


class ToolCall(Value, frozen=True, gc=False):
    """A model's request to run a tool. `arguments` is JSON text, as the model wrote it."""

    id: str
    name: str
    arguments: str = "{}"


class ToolResult(Value, frozen=True, gc=False):
    call_id: str
    content: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()


class ProviderData(Value, frozen=True, gc=False):
    """What a provider needs sent back with a message, such as signed thinking. Others ignore it."""

    provider: str
    json: str


class Origin(Value, frozen=True, kw_only=True, gc=False):
    """Where a message came from, when it is an automated turn or news of a child.

    `questions` pairs each agent that asks with its words. Of a child's answer, `remarks` are what we add
    about its work, and `footer` is all that follows its own words in a call's result.
    """

    kind: str
    operation: str | None = None
    call_id: str | None = None
    agent_id: str | None = None
    generation: int = 1
    question: int | None = None
    extras: tuple[tuple[str, str], ...] = ()
    key: str | None = None
    questions: tuple[tuple[str, str], ...] = ()
    remarks: tuple[str, ...] = ()
    footer: str = ""


class Excerpt(Value, frozen=True, gc=False):
    """Only the first `head` and the last `tail` of `length` characters are shown. All are kept at `place`."""

    place: str
    length: int
    head: int
    tail: int


class Message(Value, frozen=True, gc=False):
    """One message of a conversation.

    `envelope` counts our own characters before and after its body. `excerpt` says how that was cut.
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    provider_data: ProviderData | None = None
    origin: Origin | None = None
    attachments: tuple[Attachment, ...] = ()
    envelope: tuple[int, int] = (0, 0)
    excerpt: Excerpt | None = None

    @property
    def body(self) -> str:
        """Gives the content without our envelope, such as a child's own words."""
        before, after = self.envelope
        return self.content[before : len(self.content) - after]


class Request(Value, frozen=True):
    """What a backend is asked. The instructions, if any, are a first message with the role `system`."""

    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()


class Reply(Value, frozen=True, gc=False):
    """A model's whole turn. With `truncated`, the output cap ended it."""

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    spent: Spent | None = None
    truncated: bool = False
    provider_data: ProviderData | None = None


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Gives a call's arguments, or nothing if they are no JSON object."""
    return json_object(call.arguments) or {}


def named_in(brief: str, messages: Iterable[Message]) -> tuple[Attachment, ...]:
    """Finds the attachments that a brief names. A name means the latest message that has one so named."""
    found: dict[str, tuple[Attachment, ...]] = {}
    for message in messages:
        for one in message.attachments:
            if re.search(rf"(?<![\w./-])(\./)?{re.escape(one.name)}(?![\w/-]|\.\w)", brief):
                found[one.name] = tuple(each for each in message.attachments if each.name == one.name)
    return sum(found.values(), ())
