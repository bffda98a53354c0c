from __future__ import annotations

import asyncio
import functools
import gc
import json
import sys
import threading
import weakref
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import jsonschema
import msgspec
import pytest

from retinue.protocol import ToolCall
from retinue.tools import ToolError, Tools

from support.tool_calls import calls_to, fails, succeeds


class Point(msgspec.Struct):
    x: int
    y: int = 0


def move(
    point: Point,
    /,
    by: Annotated[int, msgspec.Meta(description="How far.")] = 1,
    *,
    axis: Literal["x", "y"] = "x",
) -> Point:
    """Move a point.

    It moves along one axis.
    """
    return msgspec.structs.replace(point, **{axis: getattr(point, axis) + by})


async def test_a_function_is_declared_by_its_signature():
    [spec] = await Tools(move).tools_for_llm()
    assert (spec.name, spec.description) == ("move", "Move a point.\n\nIt moves along one axis.")
    assert spec.parameters["properties"]["by"] == {"type": "integer", "description": "How far.", "default": 1}
    assert spec.parameters["required"] == ["point"]
    jsonschema.validate({"point": {"x": 1}}, spec.parameters)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"point": {}}, spec.parameters)


async def test_arguments_are_decoded_and_the_result_encoded():
    assert json.loads(await succeeds(Tools(move), "move", point={"x": 1}, by="2", axis="y")) == {
        "x": 1,
        "y": 2,
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('{"point": ', "not valid JSON"),
        ("[]", "Expected `object`"),
        ("", "missing required field `point`"),
        ('{"point": {"x": 1}, "speed": 2}', "unknown field `speed`"),
        ('{"point": {"x": "far"}}', "$.point.x"),
    ],
)
async def test_bad_arguments_are_named(arguments, cause):
    [result] = await Tools(move).execute_tool_calls([ToolCall("1", "move", arguments)])
    assert result.is_error and cause in result.content and "point, by, axis" in result.content


@pytest.mark.guarantee("provider.batch")
@dataclass
class Period:
    since: datetime


def purge(
    periods: list[Period] | None = None,
    older_than: timedelta | None = None,
    shares: dict[int, float] | None = None,
    most: int = 0,
) -> str:
    return repr((periods, older_than, shares, most))


@pytest.mark.parametrize(
    "arguments",
    [
        {"periods": [{"since": "2024"}]},
        {"periods": [{"since": 20240101}]},
        {"older_than": 30},
        {"shares": {"1": "NaN"}},
        {"shares": {"1": "-inf"}},
    ],
)
async def test_no_time_is_guessed_from_a_number_and_no_number_from_a_word(arguments):
    assert f"`$.{next(iter(arguments))}`" in await fails(Tools(purge), "purge", **arguments)


async def test_a_number_in_quotes_is_accepted_beside_times():
    arguments = {"periods": [{"since": "2024-01-02T03:04:05"}], "older_than": "P30D", "shares": {"1": "0.5"}}
    assert await succeeds(Tools(purge), "purge", most="5", **arguments) == repr(
        ([Period(datetime(2024, 1, 2, 3, 4, 5))], timedelta(days=30), {1: 0.5}, 5)
    )


@pytest.mark.parametrize("value", [iter([1]), {"rows": map(str, [1])}, [object()]])
async def test_a_value_with_no_text_of_its_own_is_not_passed_off_as_a_result(value):
    def find():
        return value

    assert "find ran, but its result cannot be written" in await fails(Tools(find), "find")


def array(**members):
    """Stands for one of NumPy's, pandas's or Polars's, whose text is shortened."""
    return type("Array", (), {"__array__": None, "__str__": lambda _: "[0 ... 2]", **members})()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (array(tolist=lambda _: [0, 1, 2]), "[0,1,2]"),
        (array(to_dict=lambda _: {"a": array(to_list=lambda _: [0, 1, 2])}), '{"a":[0,1,2]}'),
        (array(to_csv=lambda _: "x,1\nx,2\n", to_dict=lambda _: {"x": 2}), '"x,1\\nx,2\\n"'),
        (
            array(
                dtype=SimpleNamespace(kind="M"),
                tolist=lambda _: [0],
                astype=lambda *_: array(tolist=lambda _: ["1970-01-01"]),
            ),
            '["1970-01-01"]',
        ),
    ],
)
async def test_an_array_or_a_table_is_given_whole(value, text):
    def find():
        return value

    assert await succeeds(Tools(find), "find") == text


async def test_every_failure_is_an_error_result_in_call_order():
    def crash():
        raise KeyError("k")

    def refuse():
        raise ToolError("Not today.")

    def leave():
        sys.exit(2)

    async def orphaned():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    def place():
        return [Path("a")]

    calls = calls_to("crash", "refuse", "leave", "orphaned", "absent", "place")
    results = await Tools(crash, refuse, leave, orphaned, place).execute_tool_calls(calls)
    assert [result.call_id for result in results] == [call.id for call in calls]
    assert [(result.content, result.is_error) for result in results] == [
        ("crash failed: KeyError: 'k'", True),
        ("Not today.", True),
        ("leave failed: SystemExit: 2", True),
        ("orphaned failed: CancelledError", True),
        ("There is no tool named 'absent'. The tools you have: crash, refuse, leave, orphaned, place.", True),
        ('["a"]', False),
    ]


async def test_sync_calls_run_side_by_side_off_the_loop():
    barrier = threading.Barrier(3)

    def meet():
        return barrier.wait(10)

    results = await Tools(meet).execute_tool_calls(calls_to("meet", "meet", "meet"))
    assert sorted(result.content for result in results) == ["0", "1", "2"]


async def test_a_cancel_comes_out_after_every_call_has_cleaned_up():
    started, cleaned = asyncio.Event(), []

    async def quick():
        await asyncio.Event().wait()

    async def tidy():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(10):
                await asyncio.sleep(0)
            cleaned.append(True)

    task = asyncio.create_task(Tools(quick, tidy).execute_tool_calls(calls_to("quick", "tidy")))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert cleaned


class Counter:
    def __init__(self, count):
        self.count = count

    def add(self, amount: int) -> int:
        return self.count + amount


def closure_over(counter, usual=1):
    async def add(amount: int = usual) -> int:
        return counter.count + amount

    return add


@pytest.mark.parametrize("make", [lambda counter: counter.add, closure_over])
async def test_schemas_are_shared_and_keep_nothing_alive(make):
    counter = Counter(1)
    first, second = Tools(make(counter)), Tools(make(Counter(10)))
    assert (await first.tools_for_llm())[0] is (await second.tools_for_llm())[0]
    assert [await succeeds(tools, "add", amount=1) for tools in (first, second)] == ["2", "11"]
    alive = weakref.ref(counter)
    del counter, first
    for thread in threading.enumerate():
        if thread.name == "retinue-worker":
            thread.join(0.1)
    gc.collect()
    assert alive() is None


async def test_closures_with_different_defaults_do_not_share_a_schema():
    assert [await succeeds(Tools(closure_over(Counter(0), n)), "add") for n in (1, 2, 1)] == ["1", "2", "1"]


async def test_decorated_functions_keep_their_own_signatures():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*positional, **named):
            return function(*positional, **named)

        return wrapper

    tools = Tools(logged(move), logged(closure_over(Counter(4))))
    assert await succeeds(tools, "add") == "5"
    assert "point" in await fails(tools, "move")


async def test_text_that_cannot_be_stored_is_mended():
    def name():
        return "caf\udce9"

    assert await succeeds(Tools(name), "name") == "caf?"


def test_nonsense_is_refused_when_built():
    def loose(**anything): ...

    def odd(lock: threading.Thread): ...

    def rows():
        yield 1

    async def lines():
        yield 1

    for tool in (rows, lines):
        with pytest.raises(TypeError, match="yields"):
            Tools(tool)
    with pytest.raises(ValueError, match="Two tools are named move"):
        Tools(move, move)
    for tool, cause in [(loose, "anything"), (odd, "odd"), (lambda: 1, "named"), ([move], "named")]:
        with pytest.raises(TypeError, match=cause):
            Tools(tool)
