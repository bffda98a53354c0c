"""Running one command hook: JSON goes in, and an exit code or JSON comes out."""

import tempfile
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import msgspec
from loguru import logger

from retinue.protocol.text import excerpt, one_line
from retinue.settings import wording
from retinue.settings.hook_entries import CommandHook
from retinue.workspace.blocking import stoppable
from retinue.workspace.processes import run_process

_OUTPUT_BYTES = 32 * 2**20  # a hook may give back a whole file that is to be written
_REASON_CHARACTERS = 10_000
_BLOCKING_EXIT = 2
_COULD_NOT_RUN = (126, 127)


class Reply(NamedTuple):
    """`failure` says why the hook gave no verdict at all."""

    blocks: str | None = None
    failure: str | None = None
    context: str | None = None
    arguments: dict[str, Any] | None = None


class _Specific(msgspec.Struct, frozen=True, rename="camel"):
    permission_decision: str | None = None
    permission_decision_reason: str | None = None
    updated_input: dict[str, Any] | None = None
    additional_context: str | None = None


class _Output(msgspec.Struct, frozen=True, rename="camel"):
    decision: str | None = None
    reason: str | None = None
    go_on: bool = msgspec.field(default=True, name="continue")
    stop_reason: str | None = None
    hook_specific_output: _Specific | None = None


async def run_hook(hook: CommandHook, given: dict[str, Any], folder: Path) -> Reply:
    given = given | {"hook_event_name": hook.event, "cwd": str(folder)}
    reply = await stoppable(partial(_run, hook, msgspec.json.encode(given), folder))
    if reply.failure:
        logger.warning("The hook `{}` {}.", one_line(hook.command, 200), reply.failure)
    return reply


def _run(hook: CommandHook, given: bytes, folder: Path, stop: Event) -> Reply:
    variables = {"CLAUDE_PROJECT_DIR": hook.project, "CLAUDE_PLUGIN_ROOT": hook.plugin or ""}
    if hook.args is None:
        words = ["bash", "-c", "--", hook.command]
    else:
        words = [hook.command, *hook.args]
        for name, value in variables.items():
            words = [word.replace(f"${{{name}}}", str(value)) for word in words]
    output, errors = bytearray(), bytearray()
    try:
        with tempfile.TemporaryFile() as stdin:
            stdin.write(given)
            stdin.seek(0)
            code = run_process(
                ["env", *(f"{name}={value}" for name, value in variables.items()), *words],
                cwd=str(folder),
                timeout=hook.timeout,
                stop=stop,
                output=partial(_keep, output),
                errors=partial(_keep, errors),
                stdin=stdin,
            )
    except (OSError, ValueError) as error:
        return Reply(failure=f"could not run: {error}")
    said = excerpt(errors.decode(errors="replace").strip(), _REASON_CHARACTERS)
    if code is None:
        return Reply(failure=f"did not finish in {hook.timeout:g} s")
    if code < 0 or code in _COULD_NOT_RUN:
        return Reply(failure=f"could not run: {one_line(said, 300) or f'exit code {code}'}")
    if code == _BLOCKING_EXIT:
        return Reply(blocks=said or wording.BLOCKED)
    if code:
        logger.warning(
            "The hook `{}` exited with {}: {}", one_line(hook.command, 200), code, one_line(said, 300)
        )
        return Reply()
    return _read(hook.event, bytes(output)) if output.lstrip().startswith(b"{") else Reply()


def _keep(kept: bytearray, chunk: bytes) -> None:
    kept += chunk[: _OUTPUT_BYTES - len(kept)]


def _read(event: str, printed: bytes) -> Reply:
    try:
        output = msgspec.json.decode(printed, type=_Output)
    except (ValueError, RecursionError) as error:
        return Reply(failure=f"printed JSON that cannot be read: {error}")
    specific = output.hook_specific_output or _Specific()
    reason = specific.permission_decision_reason or output.reason or output.stop_reason or ""
    reason = excerpt(reason, _REASON_CHARACTERS)
    decisions = {specific.permission_decision, output.decision}
    if not output.go_on and event == "SubagentStop":
        return Reply()
    if not output.go_on or decisions & {"deny", "block"}:
        return Reply(blocks=reason or wording.BLOCKED)
    if decisions & {"ask", "defer"}:
        return Reply(blocks=wording.hook_asks(reason))
    context = specific.additional_context and excerpt(specific.additional_context, _REASON_CHARACTERS)
    return Reply(context=context, arguments=specific.updated_input)
