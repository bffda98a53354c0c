"""Running a model's script in pydantic-monty, in a process of its own that has no files and no network."""

import asyncio
import datetime
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import pydantic_monty as monty

MAX_SCRIPT_CHARACTERS = 100_000
MAX_OUTPUT_CHARACTERS = 1_000_000
MAX_PASSED_CHARACTERS = 20_000_000
_MAX_VALUES = 250_000
LIMITS = monty.ResourceLimits(
    max_turn_duration_secs=3, max_feed_duration_secs=10, max_memory=256 * 2**20, max_suspensions=10_000
)


class ScriptFault(Exception):
    """A script has failed. The message has the fault's line, if there is one."""


async def run_script(
    script: str, functions: Sequence[Callable[..., Any]], at_rest: asyncio.Event, *, seed: str, now: float
) -> str:
    """Runs a script, whose clock stands at `now`. Gives what it printed, then its last expression.

    `at_rest` is set while the script can do no more without a result.
    """
    if len(script) > MAX_SCRIPT_CHARACTERS:
        raise ScriptFault(f"it has {len(script):,} characters, and the limit is {MAX_SCRIPT_CHARACTERS:,}")
    named = {function.__name__: _ending_rest(function, at_rest) for function in functions}
    printed = monty.CollectString(MAX_OUTPUT_CHARACTERS)
    policy = monty.OSPolicy(
        datetime=datetime.datetime.fromtimestamp(now, datetime.UTC), sleep="zero", random_start={"seed": seed}
    )
    try:
        async with monty.AsyncMonty() as pool, pool.checkout(limits=LIMITS, os_policy=policy) as session:
            # As inputs too, since only those come before a built-in name such as `map`.
            point = await session.feed_start(
                script, inputs=named, external_lookup=named, print_callback=printed
            )
            while not isinstance(point, monty.MontyComplete):
                if _waits_at(point):
                    at_rest.set()
                point = await point.resume_auto()
                at_rest.clear()
        last = plain(point.output, MAX_OUTPUT_CHARACTERS)
    except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
        raise ScriptFault(error.display()) from None
    except (monty.MontyError, TypeError, ValueError) as error:
        raise ScriptFault(str(error)) from None
    if last is None:
        return printed.output
    return printed.output + (last if isinstance(last, str) else msgspec.json.encode(last).decode())


def _ending_rest(function: Callable[..., Any], at_rest: asyncio.Event) -> Callable[..., Any]:
    """Has an async function clear the event as soon as its result is on the way to the script."""

    @functools.wraps(function)
    async def wrapped(*arguments: Any, **keywords: Any) -> Any:
        result = await function(*arguments, **keywords)
        at_rest.clear()
        return result

    return wrapped if inspect.iscoroutinefunction(function) else function


def _waits_at(point: monty.AsyncSnapshot) -> bool:
    if isinstance(point, monty.AsyncFunctionSnapshot):
        return point.allow_eager_await
    return isinstance(point, monty.AsyncFutureSnapshot)


def plain(value: Any, characters: int = MAX_PASSED_CHARACTERS) -> Any:
    """Copies a script's value as JSON data, within limits: a small one can repeat its parts endlessly."""
    limit, values = characters, _MAX_VALUES

    def copy(part: Any) -> Any:
        nonlocal characters, values
        characters -= len(part) if isinstance(part, str) else 0
        characters -= part.bit_length() // 3 if isinstance(part, int) else 0
        values -= 1
        if characters < 0 or values < 0:
            raise ValueError(
                f"a value is too large: the limit is {limit:,} characters in {_MAX_VALUES:,} parts"
            )
        if part is None or isinstance(part, str | int | float):
            return part
        if isinstance(part, monty.MontyNamedTuple):
            return copy(part._asdict())
        if isinstance(part, dict):
            return {str(copy(key)): copy(each) for key, each in part.items()}
        if isinstance(part, list | tuple):
            return [copy(each) for each in part]
        if isinstance(part, set | frozenset):
            return sorted(map(copy, part), key=repr)  # a set's own order differs from one process to the next
        raise TypeError(f"only text, numbers, lists and dicts can leave a script, not {type(part).__name__}")

    try:
        return copy(value)
    except RecursionError:
        raise ValueError("a value is nested too deeply") from None
