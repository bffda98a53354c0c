"""The tool `workflow`, with which a model runs a script of its own."""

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
from retinue.workflows import wording

try:
    from retinue.workflows.interpreter import ScriptFault, plain, run_script
except ImportError as error:
    raise ImportError(wording.NEEDS_MONTY) from error

_LINES_LOGGED = 1000
_LINE_CHARACTERS = 2000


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
    try:
        with no_deadline():  # its own time is capped, and its children's is theirs
            # The same throughout the run, so that a corrected script draws the same prompts.
            text = await run_script(script, _functions(run, steps), seed=state.opened.run_id, now=state.at)
    except ScriptFault as fault:
        raise ToolError(wording.fault(str(fault))) from None
    steps.complete()
    return text or wording.NO_RESULT


workflow.__doc__ = wording.WORKFLOW
SCRIPTS = Tools(workflow, safe_to_repeat=[WORKFLOW])


def _functions(run: RunCore, steps: Workflow) -> list[Any]:
    """All that a script can reach."""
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
