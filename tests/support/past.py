"""Records written by hand, for the displays to read."""

import json

import msgspec

from retinue.display.recorded import read_tree
from retinue.protocol import Message, ToolCall
from retinue.protocol.records import FORMAT_VERSION, Record


def records(lines):
    """From `(type, payload)` pairs. They are a second apart, unless a pair has its time in front."""
    return [
        Record(FORMAT_VERSION, n, *(n, *line)[-3:-1], msgspec.to_builtins(line[-1]))
        for n, line in enumerate(lines, 1)
    ]


def tree(live=False, **logs):
    return read_tree(
        lambda lineage: records(logs.get(lineage[-1].agent_id if lineage else "main", ())), live=live
    )


def said(role, content="", **more):
    return "message", {"message": Message(role, content, **more)}


def called(**calls):
    made = tuple(ToolCall(id, tool, json.dumps(arguments)) for id, (tool, arguments) in calls.items())
    return said("assistant", tool_calls=made)


def returned(call_id, content="Done", **more):
    return said("tool", content, tool_call_id=call_id, **more)


def denied(agent_id, tool, arguments):
    denial = {"agent-id": agent_id, "tool": tool, "arguments": json.dumps(arguments), "reason": "a rule"}
    return "denied", {"denial": denial}


def spawned(name, call_id=None):
    order = {"agent-id": name, "agent-type": "w", "prompt": "Work", "call-id": call_id, "child-path": ""}
    return "subagent-spawned", order


def settled(name, call_id=None, outcome="completed"):
    return "subagent-settled", {"agent-id": name, "call-id": call_id, "outcome": outcome, "result": "Fine"}


def turn(*middle, prompt="Work", answer="Fine", outcome="completed", **end):
    start = ("run-started", {"run-id": "r"}), said("user", prompt)
    return [*start, *middle, said("assistant", answer), ("run-ended", {"outcome": outcome, **end})]
