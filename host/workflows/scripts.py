"""The tool `workflow`, with which a model runs a script of its own."""

import asyncio
import itertools
from typing import Any, NamedTuple

import msgspec

from retinue.protocol import Log, RunResult
from retinue.protocol.names import WORKFLOW
from retinue.protocol.text import excerpt
from retinue.runs.context import no_deadline
from retinue.runs.core import RunCore, current_core
from retinue.runs.parts import Workflow
from retinue.tools import ToolError, Tools

try:
    from retinue.workflows.interpreter import ScriptFault, plain, run_script
except ImportError as error:
    raise ImportError("scripts need the package pydantic-monty: pip install pydantic-monty") from error

_LINES_LOGGED = 1000
_LINE_CHARACTERS = 2000
_DESCRIPTION = """\
Run a Python script that starts many agents and reduces their answers. You see only its last expression \
and what it prints. Use it for a job with many like parts. It has these functions:
- await delegate(agent_type, prompt, key=None, output=None) gives an agent's result, with .outcome \
("completed" or "failed"), .text, .output and .detail. `output` is a JSON Schema for the answer.
- await map(agent_type, prompts, limit=None, output=None) gives a list of such results, in order. It \
replaces Python's own map.
- await call(tool, **arguments) runs one of your tools, and gives .content and .is_error.
- log(text) shows progress to the user.
An agent that fails raises nothing. You can import asyncio (for gather), json, re, math and random. There \
are no files and no network. If the script has a fault, send it again corrected: agents that had finished \
are not run again, but its calls are."""


class Result(NamedTuple):
    outcome: str
    text: str
    output: Any
    reason: str | None
    detail: str | None


class ToolResult(NamedTuple):
    content: str
    is_error: bool


async def workflow(script: str) -> str:
    run = current_core()
    assert run and run.rounds and run.transcript.history.run
    steps, state = run.rounds.workflow("script"), run.transcript.history.run
    steps.pace_by(at_rest := asyncio.Event())
    try:
        with no_deadline():  # its own time is capped, and its children's is theirs
            await steps.load()
            # The same throughout the run, so that a corrected script draws the same prompts.
            text = await run_script(
                script, _functions(run, steps), at_rest, seed=state.opened.run_id, now=state.at
            )
    except ScriptFault as fault:
        raise ToolError(f"The script failed:\n{fault}") from None
    steps.complete()
    return text or "The script has ended. It printed nothing, and its last line is no expression."


workflow.__doc__ = _DESCRIPTION
SCRIPTS = Tools(workflow, safe_to_repeat=[WORKFLOW])


def _functions(run: RunCore, steps: Workflow) -> list[Any]:
    """Gives all the functions that a script can reach."""
    lines = itertools.count()

    async def delegate(agent_type: Any, prompt: Any, key: Any = None, output: Any = None) -> Result:
        return _result(await steps.delegate(agent_type, prompt, plain(key), _schema(output), ()))

    async def map(agent_type: Any, prompts: Any, limit: Any = None, output: Any = None) -> list[Result]:
        results = await steps.map(agent_type, plain(prompts), plain(limit), _schema(output))
        return [_result(each) for each in results]

    async def call(tool: Any, /, **arguments: Any) -> ToolResult:
        if tool == WORKFLOW:
            raise ValueError("a script cannot run another script")
        result = await steps.call(tool, plain(arguments))
        return ToolResult(result.content, result.is_error)

    def log(*values: Any) -> None:
        if next(lines) < _LINES_LOGGED:
            run.publish(Log("info", excerpt(" ".join(str(each) for each in plain(values)), _LINE_CHARACTERS)))

    return [delegate, map, call, log]


def _schema(output: Any) -> Any:
    if not (output is None or isinstance(output, dict)):
        raise TypeError("output must be a JSON Schema, as a dict")
    return plain(output)


def _result(result: RunResult) -> Result:
    output = None if result.output is None else msgspec.json.decode(result.text)
    return Result(result.outcome, result.text, output, result.reason, result.detail)
