"""The delegation tools' arguments. A struct gives a tool both its schema and its parser."""

import functools
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from retinue.delegation import wording
from retinue.protocol import ToolCall, ToolSpec
from retinue.protocol import messages as m
from retinue.protocol.names import TASK_ANSWER, TASK_WAIT
from retinue.protocol.text import decode_object

Text = Annotated[str, Meta(pattern=r"\S")]
A = TypeVar("A", bound=msgspec.Struct)


_KEY_IN_ERROR = re.compile(r"`\$\.([\w-]+)|required field `([\w-]+)`")


class BadCall(Exception):
    """A call is refused. The message is its error result."""


class TaskArguments(msgspec.Struct, rename="kebab"):
    agent_type: str
    prompt: Annotated[Text, Meta(description=wording.BRIEF)]
    label: Annotated[str, Meta(description=wording.LABEL)] = ""


class AgentIdArguments(msgspec.Struct, rename="kebab"):
    agent_id: Annotated[Text, Meta(description=wording.AGENT_ID)]


class AnswerArguments(AgentIdArguments):
    answer: Annotated[str, Meta(description=wording.PROSE)] = ""
    fields: Annotated[dict[str, Any], Meta(description=wording.FIELDS)] | msgspec.UnsetType = msgspec.UNSET
    decline: Annotated[bool, Meta(description=wording.DECLINE)] = False
    reason: Annotated[str, Meta(description=wording.REASON)] = ""


@functools.cache
def _schema_of(kind: type) -> dict[str, Any]:
    """Derives a struct's schema, without the keywords that only add tokens."""
    derived = msgspec.json.schema(kind)["$defs"][kind.__name__]
    properties = {
        key: {"type": "string"}
        | {word: value for word, value in schema.items() if word not in ("pattern", "default", "anyOf")}
        for key, schema in derived["properties"].items()
    }
    return {
        "type": "object",
        "properties": properties,
        "required": derived["required"],
        "additionalProperties": False,
    }


def declare(name: str, description: str, kind: type, changes: dict[str, Any] | None = None) -> ToolSpec:
    """Declares a tool. `changes` add to an argument's schema, or with `None` leave it out."""
    schema, changes = _schema_of(kind), changes or {}
    kept = {
        key: each | changes.get(key, {})
        for key, each in schema["properties"].items()
        if changes.get(key, 0) is not None
    }
    return ToolSpec(name, description, schema | {"properties": kept}, safe_to_repeat=True, keyless=True)


def read(call: ToolCall, kind: type[A]) -> A:
    """Reads a call's arguments. It refuses unknown keys but `reason`, which some hosts add to every call."""
    properties = _schema_of(kind)["properties"]
    try:
        arguments = decode_object(call.arguments or "{}")
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        raise BadCall(wording.not_an_object(call.name, str(error))) from None
    if unknown := arguments.keys() - properties.keys() - {"reason"}:
        raise BadCall(wording.unknown_keys(call.name, unknown, properties))
    try:  # some models fill in every key
        return msgspec.convert(
            {key: value for key, value in arguments.items() if value not in (None, "")}, kind
        )
    except msgspec.ValidationError as error:
        found = _KEY_IN_ERROR.search(str(error))
        key = found[1] or found[2] if found else next(iter(properties))
        raise BadCall(wording.bad_value(call.name, key, properties[key])) from None


def unless_blank(text: str) -> str | None:
    return text if text.strip() else None


def read_control(call: ToolCall) -> m.Control:
    """Reads a call of `task_wait`, `task_stop` or `task_answer`."""
    if call.name != TASK_ANSWER:
        agent_id = read(call, AgentIdArguments).agent_id.strip()
        return m.Wait(call.id, agent_id) if call.name == TASK_WAIT else m.Halt(call.id, agent_id)
    given = read(call, AnswerArguments)
    agent_id, answer = given.agent_id.strip(), unless_blank(given.answer)
    if answer and not (given.fields or given.decline):
        return m.Answer(call.id, agent_id, "answer", answer)
    if given.decline and not (answer or given.fields):
        return m.Answer(call.id, agent_id, "decline", unless_blank(given.reason) or "")
    if given.fields is not msgspec.UNSET and not (answer or given.decline):
        return m.Answer(call.id, agent_id, "fields", msgspec.json.encode(given.fields).decode())
    raise BadCall(wording.ONE_FORM)
