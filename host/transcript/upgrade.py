"""Older records as current ones. They are converted as they are read, and nothing else knows of them.

In version 1 a child's end was two records, a whole report and an excerpt of it, and a withdrawn prompt was
a denial. Its checkpoints hold a history of another shape. Its earliest runs did not record a call's start.
"""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from retinue.protocol.records import EXCERPT_LIMIT, FORMAT_VERSION, Record

# Version 1 kept the pointer to unread messages only in the text of a summary's head.
_UNREAD = re.compile(r"^\d+ messages that you have not read did not fit.*", re.MULTILINE)


class Upgrade:
    """Converts one log's older records, in order. Each keeps its id, so ids may then skip or repeat."""

    def __init__(self) -> None:
        self._ended: set[tuple[Any, Any]] = set()
        self._records_starts = True

    def of(self, record: Record) -> Iterator[Record]:
        record, payload = replace(record, v=FORMAT_VERSION), record.payload
        if record.type == "checkpoint":
            return
        if not isinstance(payload, dict):
            yield record
        elif record.type == "subagent-report":
            self._ended.add(_child(payload))
            renamed = {"result" if key == "text" else key: value for key, value in payload.items()}
            yield replace(record, type="subagent-settled", payload=renamed)
        elif record.type == "subagent-settled":
            if _child(payload) in self._ended:
                return
            # A nearly full disk took the excerpt alone. If that is cut, the child's own log has the whole.
            is_whole = len(str(payload.get("result", ""))) < EXCERPT_LIMIT
            yield record if is_whole else replace(record, type="subagent-halted")
        elif record.type == "prompt-answered" and payload.get("text") == "withdrawn":
            yield replace(record, payload={"id": payload.get("id"), "reply": "withdrawn"})
        elif record.type == "summary" and (unread := _UNREAD.search(str(payload.get("head")))):
            yield replace(record, payload=payload | {"aside": {"unread": unread[0]}})
        else:
            if record.type == "run-started":
                self._records_starts = payload.pop("durable", False)
            yield record
            if record.type == "message" and not self._records_starts:
                yield from _starts(record)


def _child(payload: dict[str, Any]) -> tuple[Any, Any]:
    return str(payload.get("agent-id")), str(payload.get("generation", 1))


def _starts(reply: Record) -> Iterator[Record]:
    """Marks each call of a reply as started, since without records of starts any of them may have."""
    match reply.payload:
        case {"message": {"tool-calls": list(calls)}}:
            for call in calls:
                if isinstance(call, dict):
                    yield replace(reply, type="tool-started", payload={"call-id": call.get("id")})
