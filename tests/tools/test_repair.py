import json
from dataclasses import dataclass
from typing import Literal

import pytest

from retinue.protocol import ToolCall, ToolSpec
from retinue.tools.repair import match_name, repair_call
from retinue.tools.signature import signature_of


@dataclass
class Span:
    first_line: int
    exact: bool = False


def read_file(
    path: str,
    offset: int = 0,
    ratio: float = 1,
    mode: Literal["Explore", "kit:review"] = "Explore",
    limit: int | None = 9,
    either: int | str = 0,
    spans: list[Span] | None = None,
): ...


def ticket(title: str, body: str | None = None, kind: Literal["bug", "wish"] = "bug"): ...


def spec(name, **schema):
    return ToolSpec(name, "", {"type": "object", **schema})


TOOLS = {
    each.name: each
    for each in [
        signature_of(read_file).spec,
        signature_of(ticket).spec,
        spec("task_wait", properties={"agent-id": {"type": "string"}, "now": {"type": "boolean"}}),
        spec("mcp__git__log", properties={"description": {"type": "string"}}),
        spec("open", properties={"a-b": {}}, additionalProperties=True),
        spec(
            "broken",
            properties={"a": {"type": 5}, "b": {"$ref": "#/$defs/b"}},
            **{"$defs": {"b": {"$ref": "#/$defs/b"}}},
        ),
    ]
}


@pytest.mark.guarantee("model.repair")
@pytest.mark.parametrize(
    ("name", "given", "right"),
    [
        ("read_file", json.dumps({"path": "a"}), {"path": "a"}),
        ("read_file", json.dumps(json.dumps({"offset": "2"})), {"offset": 2}),
        ("read_file", None, {}),
        ("read_file", {"path": 7, "ratio": "0.5"}, {"path": "7", "ratio": 0.5}),
        ("read_file", {"path": "a", "offset": None, "mode": None}, {"path": "a"}),
        ("read_file", {"mode": "explore"}, {"mode": "Explore"}),
        ("read_file", {"mode": " Kit Review"}, {"mode": "kit:review"}),
        ("read_file", {"spans": '[{"first-line": "3"}]'}, {"spans": [{"first_line": 3}]}),
        ("read_file", {"path": "a", "description": "Read it", "junk": 1}, {"path": "a", "junk": 1}),
        ("ticket", {"title": "a", "body": "b", "description": "File it"}, {"title": "a", "body": "b"}),
        ("task_wait", {"agent_id": "x", "now": "True"}, {"agent-id": "x", "now": True}),
        ("task_wait", {"agentId": "x", "now": "false"}, {"agent-id": "x", "now": False}),
    ],
)
def test_arguments_that_can_mean_one_thing_are_mended(name, given, right):
    call = repair_call(ToolCall("c", name, json.dumps(given)), TOOLS)
    assert (call.id, call.name, json.loads(call.arguments)) == ("c", name, right)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("read_file", '{"path": "5", "limit": null, "either": "5", "mode": "Explore", "ratio": 2}'),
        ("read_file", '{"spans": [{"first_line": 1}]}'),
        ("read_file", '{"path": null, "offset": "many", "mode": "other", "junk": null}'),
        ("read_file", '{"offset": "1.5"}'),
        ("read_file", '{"description": "A body\\nof text"}'),
        ("ticket", '{"title": "Login fails", "description": "Only in Safari"}'),
        ("read_file", '{"path": "a'),
        ("read_file", '"words"'),
        ("read_file", ""),
        pytest.param("read_file", "[" * 100_000, id="deep"),
        ("task_wait", '{"agent_id": "x", "agent-id": "y"}'),
        ("mcp__git__log", '{"description": "kept"}'),
        ("open", '{"a_b": 1, "description": "kept"}'),
        ("broken", '{"b": "1", "a": "1"}'),
        ("unknown", '{"offset": "1"}'),
    ],
)
def test_a_call_that_is_right_or_past_mending_is_left_alone(name, arguments):
    call = ToolCall("c", name, arguments)
    assert repair_call(call, TOOLS) is call


@pytest.mark.guarantee("model.repair")
@pytest.mark.parametrize(
    ("given", "choice"),
    [
        ("1.5m", "15m"),
        ("2024-1-12", "2024-11-2"),
        ("-1", "1"),
        (".5", "5"),
        ("-date", "date"),
        ("A-", "A"),
        ("../logs", "logs"),
        ("30", "09:30"),
        ("users", "delete:users"),
    ],
)
def test_a_value_that_means_something_else_is_not_made_into_a_choice(given, choice):
    tools = {"pick": spec("pick", properties={"one": {"type": "string", "enum": [choice]}})}
    call = ToolCall("c", "pick", json.dumps({"one": given}))
    assert repair_call(call, tools) is call


def test_mending_keeps_the_digits_of_other_numbers():
    call = repair_call(ToolCall("c", "ReadFile", '{"offset":"1","ratio":0.10000000000000000001}'), TOOLS)
    assert call == ToolCall("c", "read_file", '{"offset":1,"ratio":0.10000000000000000001}')


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("Glob", "glob"),
        ("functions.glob", "glob"),
        ("code reviewer", "kit:code-reviewer"),
        ("git__log", "mcp__git__log"),
        ("log", "mcp__git__log"),
        ("plan", "Plan"),
        ("a_b", "a_b"),
        ("AB", None),
        ("test", None),
        ("reviewer", None),
        ("_", None),
    ],
)
def test_a_name_matches_only_when_it_can_mean_one(given, meant):
    known = ["glob", "kit:code-reviewer", "mcp__git__log", "Plan", "x:plan", "a_b", "a-b", "x:test", "y:test"]
    assert match_name(given, known) == meant
