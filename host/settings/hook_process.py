"""Running one command hook: JSON goes in, and an exit code or JSON comes out."""

from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import msgspec
from loguru import logger

from retinue.processes.blocking import stoppable
from retinue.processes.environment import environment
from retinue.processes.running import Job, capture
from retinue.protocol.text import excerpt, one_line
from retinue.settings import wording
from retinue.settings.hook_entries import CommandHook
from retinue.tools.sandbox import Shell

_OUTPUT_BYTES = 32 * 2**20  # a hook may give back a whole file that is to be written
_REASON_CHARACTERS = 10_000
_BLOCKING_EXIT = 2
_COULD_NOT_RUN = (126, 127)
_PRINTS_CONTEXT = ("SessionStart", "UserPromptSubmit")


class Reply(NamedTuple):
    """A hook's verdict. `failure` says why it gave none at all, and `halts` why the whole run must stop."""

    blocks: str | None = None
    asks: str | None = None
    halts: str | None = None
    failure: str | None = None
    result: str | None = None
    context: str | None = None
    arguments: dict[str, Any] | None = None


class _Specific(msgspec.Struct, frozen=True, rename="camel"):
    permission_decision: str | None = None
    permission_decision_reason: str | None = None
    updated_input: dict[str, Any] | None = None
    additional_context: str | None = None
    updated_tool_output: Any = None
    updated_mcp_output: Any = msgspec.field(default=None, name="updatedMCPToolOutput")


class _Output(msgspec.Struct, frozen=True, rename="camel"):
    decision: str | None = None
    reason: str | None = None
    go_on: bool = msgspec.field(default=True, name="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    hook_specific_output: _Specific | None = None


async def run_hook(hook: CommandHook, given: dict[str, Any], folder: Path, shell: Shell) -> Reply:
    given = given | {"hook_event_name": hook.event, "cwd": str(folder)}
    reply = await stoppable(partial(_run, hook, msgspec.json.encode(given), folder, shell))
    if reply.failure:
        logger.warning("The hook `{}` {}.", one_line(hook.command, 200), reply.failure)
    return reply


def _run(hook: CommandHook, given: bytes, folder: Path, shell: Shell, stop: Event) -> Reply:
    variables = {"CLAUDE_PROJECT_DIR": str(hook.project), "CLAUDE_PLUGIN_ROOT": str(hook.plugin or "")}
    if hook.args is None:
        words = ["bash", "-c", "--", hook.command]
    else:
        words = [hook.command, *hook.args]
        for name, value in variables.items():
            words = [word.replace(f"${{{name}}}", value) for word in words]
    job = Job(words, str(folder), hook.timeout, {**environment(shell.passed), **shell.variables, **variables})
    try:
        code, output, errors = capture(job, stop, given, _OUTPUT_BYTES)
    except (OSError, ValueError) as error:
        return Reply(failure=f"could not run: {error}")
    said = excerpt(errors.strip(), _REASON_CHARACTERS)
    if code is None:
        return Reply(failure=f"did not finish in {hook.timeout:g} s")
    if code < 0 or code in _COULD_NOT_RUN:
        return Reply(failure=f"could not run: {one_line(said, 300) or f'exit code {code}'}")
    printed = output.decode("utf-8-sig", "replace").strip()
    reply = _read(printed) if printed.startswith("{") else None  # JSON counts whatever the exit code
    if code == _BLOCKING_EXIT:
        reply = reply or Reply()
        return reply._replace(blocks=reply.blocks or said or wording.BLOCKED, failure=None)
    if code:
        logger.warning(
            "The hook `{}` exited with {}: {}", one_line(hook.command, 200), code, one_line(said, 300)
        )
    elif hook.event in _PRINTS_CONTEXT and not (reply and printed.endswith("}")):
        return Reply(context=excerpt(printed, _REASON_CHARACTERS))
    return reply or Reply()


def _read(printed: str) -> Reply:
    try:
        output = msgspec.json.decode(printed, type=_Output)
    except (ValueError, RecursionError) as error:
        return Reply(failure=f"printed JSON that cannot be read: {error}")
    if output.system_message:
        logger.warning("{}", excerpt(output.system_message, _REASON_CHARACTERS))
    specific = output.hook_specific_output or _Specific()
    reason = excerpt(specific.permission_decision_reason or output.reason or "", _REASON_CHARACTERS)
    decisions = {each.strip().lower() for each in (specific.permission_decision, output.decision) if each}
    result = (
        specific.updated_mcp_output if specific.updated_tool_output is None else specific.updated_tool_output
    )
    return Reply(
        blocks=reason or wording.BLOCKED if decisions & {"deny", "block"} else None,
        asks=wording.ASKS.format(reason).strip() if decisions & {"ask", "defer"} else None,
        halts=None if output.go_on else excerpt(output.stop_reason or wording.BLOCKED, _REASON_CHARACTERS),
        result=result if isinstance(result, str | None) else msgspec.json.encode(result).decode(),
        context=specific.additional_context and excerpt(specific.additional_context, _REASON_CHARACTERS),
        arguments=specific.updated_input,
    )
