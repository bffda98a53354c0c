"""Reading the arguments of the delegation tools."""

from collections.abc import Collection
from typing import Any

import msgspec

from retinue.delegation import wording
from retinue.protocol import ToolCall
from retinue.protocol import messages as m

Control = m.Wait | m.Halt | m.Respond
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class BadCall(Exception):
    """Its message is the call's error result."""


def read_object(call: ToolCall, allowed: Collection[str]) -> dict[str, Any]:
    """Unknown keys are refused first. `reason` is let through, since some hosts add it to every call."""
    try:
        arguments = _decode_object(call.arguments or "{}")
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        raise BadCall(wording.not_an_object(call.name, str(error))) from None
    if unknown := [key for key in arguments if key not in allowed and key != "reason"]:
        raise BadCall(wording.unknown_keys(call.name, unknown, allowed))
    return arguments


def required_text(call: ToolCall, arguments: dict[str, Any], key: str) -> str:
    value = arguments.get(key)
    if not isinstance(value, str) or not value or value.isspace():
        raise BadCall(wording.bad_value(call.name, key, "text that is not blank"))
    return value


def optional_text(call: ToolCall, arguments: dict[str, Any], key: str) -> str | None:
    value = arguments.get(key)
    if value is None:
        return None
    if not isinstance(value, str):
        raise BadCall(wording.bad_value(call.name, key, "text"))
    return value if value.strip() else None


def read_control(call: ToolCall) -> Control:
    """A call of `task_wait`, `task_stop` or `task_answer`."""
    if call.name == "task_answer":
        return _read_answer(call)
    agent_id = required_text(call, read_object(call, ("agent-id",)), "agent-id").strip()
    return m.Wait(call.id, agent_id) if call.name == "task_wait" else m.Halt(call.id, agent_id)


def _read_answer(call: ToolCall) -> m.Respond:
    arguments = read_object(call, ("agent-id", "answer", "fields", "decline", "reason"))
    agent_id = required_text(call, arguments, "agent-id").strip()
    answer, fields, decline = (
        optional_text(call, arguments, "answer"),
        arguments.get("fields"),
        arguments.get("decline"),
    )
    if not isinstance(fields, dict | None):
        raise BadCall(wording.bad_value(call.name, "fields", "a JSON object"))
    if not isinstance(decline, bool | None):
        raise BadCall(wording.bad_value(call.name, "decline", "true or false"))
    # Some models fill in every key, so an empty value beside a real one does not count.
    if answer and not (fields or decline):
        return m.Respond(call.id, agent_id, "answer", answer)
    if decline and not (answer or fields):
        return m.Respond(call.id, agent_id, "decline", required_text(call, arguments, "reason"))
    if fields is not None and not (answer or decline):
        return m.Respond(call.id, agent_id, "fields", msgspec.json.encode(fields).decode())
    raise BadCall(wording.ONE_FORM)
