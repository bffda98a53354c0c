import asyncio
import dataclasses
from typing import Literal, TypedDict

import msgspec
import pydantic
import pytest

from retinue import AgentLoop, AgentType, Child, CompletionBus
from retinue.protocol import Reply, Spent

from support.harness import Model, call, everywhere, held, idle_run, on_threads, one, start, subagents, task

GOOD, BAD = '{"score": 3}', '{"score": "high"}'
SCHEMA = {"type": "object", "properties": {"score": {"type": "integer"}}, "required": ["score"]}


class AsStruct(msgspec.Struct):
    score: int

    def __post_init__(self):
        assert self.score >= 0, "too low"


@dataclasses.dataclass
class AsDataclass:
    score: int


class AsTypedDict(TypedDict):
    score: int


class AsPydantic(pydantic.BaseModel):
    score: int

    @pydantic.field_validator("score")
    @classmethod
    def not_negative(cls, score):
        if score < 0:
            raise ValueError("too low")
        return score


def typed(output, **options):
    return [AgentType("worker", "Scores.", output=output, **options)]


async def delegate(system, model, output=SCHEMA, run=None, **options):
    def spawn(spec):
        return Child(AgentLoop([model], instructions="Be fair.").run(spec.prompt))

    return await one(subagents(system, spawn, types=typed(output, **options)), task(), run=run)


@pytest.mark.parametrize("output", [SCHEMA, AsStruct, AsDataclass, AsTypedDict, AsPydantic])
@everywhere
async def test_the_child_is_told_the_shape_and_then_what_is_wrong(system, output):
    model = Model(BAD, "{}", GOOD)
    result = await delegate(system, model, output)
    assert (result.content, result.is_error) == (GOOD, False)
    instructions = model.requests[0].messages[0].content
    assert instructions.startswith("Be fair.") and '"score"' in instructions
    _, mistyped, missing = (message.content.partition("JSON Schema")[0] for message in model.seen("user"))
    assert "score" in mistyped and "int" in mistyped
    assert "score" in missing and "required" in missing


@pytest.mark.parametrize("output", [AsStruct, AsPydantic])
@everywhere
async def test_a_types_own_checks_count(system, output):
    model = Model('{"score": -1}', GOOD)
    assert (await delegate(system, model, output)).content == GOOD
    assert "too low" in model.seen("user")[-1].content


@pytest.mark.parametrize(
    ("options", "tries"), [({}, 3), ({"output_retries": 0}, 1), ({"output_retries": 4}, 5)]
)
@everywhere
async def test_tries_are_bounded_and_billed(system, options, tries):
    model, run = Model(*[Reply(BAD, spent=Spent(output_tokens=1))] * 9), idle_run(system)
    result = await delegate(system, model, run=run, **options)
    assert result.is_error and "invalid-answer" in result.content and BAD in result.content
    assert len(model.requests) == run.spent.output_tokens == tries


@pytest.mark.parametrize("text", [f"```json\n{GOOD}\n```", f"```\r\n{GOOD}\r\n```\r\n", f"\n{GOOD} "])
@everywhere
async def test_a_fence_is_taken_off(system, text):
    assert (await delegate(system, Model(text), output_retries=0)).content == GOOD


@pytest.mark.parametrize("text", ["", f"Here it is: {GOOD}", GOOD + GOOD, "[" * 100_000], ids=len)
@everywhere
async def test_what_is_not_one_json_value_is_sent_back(system, text):
    assert (await delegate(system, Model(text, GOOD))).content == GOOD


@everywhere
async def test_only_the_last_message_is_checked(system):
    model = Model(Reply("Let me look.", (call("look"),)), '["yes"]')
    result = await delegate(system, model, list[Literal["yes", "no"]], output_retries=0)
    assert (result.content, result.is_error) == ('["yes"]', False)


@pytest.mark.parametrize(("text", "refused"), [(GOOD, False), (BAD, True), ('{"score": -1}', True)])
@everywhere
async def test_a_foreign_child_is_checked_once(system, text, refused):
    provider, children = held(system, types=typed(AsStruct))
    children["job"].release(text)
    result = await asyncio.wait_for(one(provider, task()), 10)
    assert result.is_error == refused and text in result.content


@everywhere
async def test_the_shape_does_not_bind_a_grandchild(system):
    model = Model(task("plain"), GOOD)

    def spawn(spec):
        return Child(AgentLoop([model], provider=subagents(system)).run(spec.prompt))

    assert (await one(subagents(system, spawn, types=typed(SCHEMA)), task())).content == GOOD
    assert [message.content for message in model.seen("tool")] == ["answer to plain"]


@everywhere
async def test_a_background_answer_is_checked_too(system):
    provider = subagents(
        system, lambda _: Child(start(None, BAD, GOOD)), types=typed(SCHEMA), background=True
    )
    model = Model(task())
    await AgentLoop([model], provider=provider, bus=CompletionBus(system)).run("go").result
    assert model.seen("user")[-1].content.endswith(GOOD)


@pytest.mark.parametrize(
    "options",
    [{"output": {"type": "colour"}}, {"output": asyncio.Lock}, {"output": "json"}, {"output_retries": -1}],
    ids=str,
)
@on_threads
async def test_a_shape_that_cannot_be_checked_is_refused_when_built(system, options):
    with pytest.raises(ValueError, match="output"):
        subagents(system, types=typed(**{"output": int, **options}))
