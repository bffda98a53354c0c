import json
from dataclasses import dataclass

import pytest

from retinue import AgentLoop, Tools
from retinue.backends.request.declarations import Declarations
from retinue.backends.request.schemas import inline_refs
from retinue.protocol import Message, ToolCall, ToolResult, ToolSpec
from retinue.protocol.schemas import misfit

from support.asking import HELLO, all_wires, ask
from support.harness import events_of, of_type
from support.model_server import ModelServer


class Offering:
    def __init__(self, *specs):
        self.specs = specs

    async def tools_for_llm(self):
        return self.specs

    async def execute_tool_calls(self, calls):
        return [ToolResult(call.id, "done") for call in calls]


async def declared(wire, provider):
    """The schemas that the server saw, and the warnings of two runs."""
    with ModelServer() as server:
        loop = AgentLoop([server.backend(wire)], provider=provider)
        events = [*await events_of(loop.run("one")), *await events_of(loop.run("two"))]
    assert not server.rejected
    tools = [tool.get("function", tool) for tool in server.requests[0].body["tools"]]
    schemas = {tool["name"]: tool.get("parameters") or tool["input_schema"] for tool in tools}
    return schemas, [event.message for event in of_type(events, "log")]


@dataclass
class Address:
    street: str
    rest: list


@all_wires
async def test_a_dataclass_argument_is_inlined(wire):
    def ship(to: Address) -> None: ...

    schemas, warnings = await declared(wire, Tools(ship))
    fields = schemas["ship"]["properties"]["to"]["properties"]
    assert fields == {"street": {"type": "string"}, "rest": {"type": "array", "items": {}}}
    assert "$" not in json.dumps(schemas["ship"]) and not warnings


@all_wires
async def test_what_a_provider_would_refuse_is_adapted_or_left_out_with_one_warning(wire):
    def branch(kind, key):
        return {"properties": {"by": {"const": kind}, key: {"type": "string"}}, "required": ["by", key]}

    either = {"anyOf": [{"$ref": "#/$defs/a"}, branch("mail", "address")], "$defs": {"a": branch("id", "id")}}
    tools = [
        ToolSpec("find", "", either),
        ToolSpec("word", "", {"type": "string"}),
        ToolSpec("bad", "", {"anyOf": 1}),
    ]
    schemas, warnings = await declared(wire, Offering(*tools))
    assert not {"word", "bad"} & schemas.keys() and schemas["find"]["required"] == ["by"]
    assert misfit({"by": "id", "id": "7"}, schemas["find"]) is None
    assert misfit({"by": "mail", "address": "a"}, schemas["find"]) is None
    assert misfit({"by": "post"}, schemas["find"])
    assert [tool.name in warning for tool, warning in zip(tools, warnings, strict=True)] == [True] * 3


async def test_chat_completions_get_128_tools_and_keep_the_agents_own():
    names = [*(f"mcp__big__tool{n}" for n in range(130)), "read_file", "task"]
    provider = Offering(*(ToolSpec(name, "", {}) for name in names))
    schemas, [warning] = await declared("openai", provider)
    assert len(schemas) == 128 and {"read_file", "task"} <= schemas.keys()
    assert all((name in schemas) != (f"{name}," in warning[:-1] + ",") for name in names)
    schemas, warnings = await declared("responses", provider)
    assert set(names) <= schemas.keys() and not warnings


@pytest.mark.parametrize("strict", [True, False])
def test_a_name_is_left_out_only_where_it_is_known_to_be_refused(strict):
    assert len(Declarations("there", strict=strict).of([ToolSpec("a.b", "", {})])) == (not strict)


def test_inlining_keeps_recursion_and_values_that_look_like_references():
    node = {"properties": {"next": {"$ref": "#/$defs/node"}}, "default": {"$ref": "#/$defs/node"}}
    schema = {
        "properties": {"head": {"$ref": "#/$defs/node", "description": "First"}},
        "$defs": {"node": node},
    }
    assert inline_refs(schema) == {**schema, "properties": {"head": {**node, "description": "First"}}}


def test_inlining_does_not_double_without_end():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    schema = inline_refs({"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": {**levels, "40": {}}})
    assert len(json.dumps(schema)) < 50_000 and "$defs" in schema


@all_wires
async def test_past_calls_are_valid_in_a_request_with_no_tools(wire):
    turn = Message("assistant", "", (ToolCall("1", "read_file", '{"path": "notes.txt"}'),))
    with ModelServer() as server:
        await ask(server.backend(wire), HELLO, turn, Message("tool", "Buy milk.", (), "1"), HELLO, tools=())
    sent = json.dumps(server.requests[0].body)
    assert "notes.txt" in sent and "Buy milk." in sent and not server.requests[0].tools
