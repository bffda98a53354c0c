"""`retinue run` and `retinue resume`."""

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import AsyncIterator
from typing import Any

from retinue.cli import sessions, streams, values
from retinue.cli.options import Options
from retinue.cli.places import Places
from retinue.cli.plan import Plan
from retinue.cli.sessions import Chosen, events_of
from retinue.cli.signals import Interrupts
from retinue.cli.streams import Outlet, UsageError, tell, warn
from retinue.display import progress, text
from retinue.protocol import AnyEvent, RunResult
from retinue.protocol.outcomes import NOBODY_TO_ASK

_STDIN = "-"
_MOST_UNREAD = 2**20  # bytes, past which events wait


def run(options: Options, places: Places, prompt: str | None, more: str | None) -> int:
    """Runs the prompt, or with none goes on with the session. Gives the exit code."""
    if prompt is None and not options.continue_:
        raise UsageError("give a PROMPT, or - to read it from stdin")
    session = sessions.choose(options, places, "resume")
    if prompt is None and not sessions.holds_conversation(session.history):
        raise UsageError(f"{session.place.name} holds no conversation to go on with: give a prompt")
    if prompt is None and options.attach:
        raise UsageError("--attach goes with a prompt")
    attachments, schema = values.attachments(options.attach), values.json_schema(options.json_schema)
    message = None if prompt is None else _whole_prompt(session.plan, prompt, more)
    session.plan.warn()
    may_miss_input = prompt is not None and _STDIN not in (prompt, more) and not _warned_of_unread_input()
    interrupts, is_streamed = Interrupts(), options.output == "stream-json"

    async def main() -> int:
        # Events on the same terminal would scroll through a tree.
        shown = progress.for_stderr(live=not (is_streamed and sys.stdout.isatty()))

        def suspend() -> None:
            chat.suspend()
            shown.follower.suspending = True
            shown.say("Stopping the agents. Interrupt again to cut the wait short.", "yellow")

        async with session.opened(shown, interrupts) as chat, asyncio.TaskGroup() as tasks:
            if message is None:
                run = sessions.go_on(chat, session.history, schema)
            else:
                run = chat.run(message, output=schema, attachments=attachments)
            interrupts.stop = suspend
            if is_streamed:
                interrupts.stdout.on_error = run.cancel
                tasks.create_task(_write_events(events_of(run), interrupts.stdout))
            with shown:
                await shown.follow(events_of(run))
                await run.drained
            interrupts.stop = None
        if interrupts.stdout.error:
            raise interrupts.stdout.error
        if may_miss_input:  # its writer may have been slow
            _warned_of_unread_input()
        return _report(session, await run.result, interrupts.were_heard)

    return interrupts.run(main)


def _whole_prompt(plan: Plan, prompt: str, more: str | None) -> str:
    """Joins the prompt and stdin. What is piped in is data, and is never taken for a command."""
    if more not in (None, _STDIN):
        raise UsageError("the prompt is one argument: put it in quotes. Only - may follow it, to add stdin")
    parts = [] if prompt == _STDIN else [plan.expand(prompt)]
    if _STDIN in (prompt, more):
        parts.append(sys.stdin.buffer.read().decode("utf-8-sig", "replace"))
    if not (whole := "\n\n".join(part for part in parts if part)).strip():
        raise UsageError("the prompt is blank")
    return whole


def _warned_of_unread_input() -> bool:
    """Warns of waiting input without reading it, since it may be meant for a shell's loop."""
    try:
        descriptor = sys.stdin.fileno()
        is_waiting = not os.isatty(descriptor) and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except (OSError, ValueError):
        return False
    if is_waiting:
        warn("the input on stdin is not read. To add it to the prompt, put - after the prompt.")
    return is_waiting


async def _write_events(events: AsyncIterator[AnyEvent], stdout: Outlet) -> None:
    async for event in events:
        streams.write_json(event)
        await stdout.emptied(down_to=_MOST_UNREAD)


def _report(session: Chosen, result: RunResult, was_interrupted: bool) -> int:
    output, code = session.plan.options.output or "text", streams.FAILED
    if result.outcome != "completed" and output == "text" and result.text.strip():
        tell(f"The model's last text:\n{result.text.strip()}\n")
    if result.outcome == "completed":
        wanted = ", ".join(sorted({each.tool for each in result.denials if each.reason == NOBODY_TO_ASK}))
        code = streams.NOT_PERMITTED if wanted else streams.COMPLETED
        if wanted:
            warn(f"the job may not be done: nobody could be asked to permit calls to {text.line(wanted)}.")
    elif result.outcome == "failed":
        tell(f"retinue: {text.failure(result.reason, result.detail)}")
    elif was_interrupted:
        code = streams.INTERRUPTED
        tell(f"retinue: interrupted. To go on: {session.command('resume')}")
    else:  # as when the store is out of reach
        why = text.line(result.detail or result.reason or "cancelled", 2000)
        tell(f"retinue: stopped ({why}). To go on: {session.command('resume')}")
    if output == "json":
        streams.write_json(_as_json(result, session.place.name))
    elif output == "text" and result.outcome == "completed":
        streams.write(result.text)
    return code


def _as_json(result: RunResult, session: str) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("outcome", "text", "reason", "spent")}
    further = {"session": session, "detail": result.detail, "output": result.output}
    further["denials"] = result.denials or None
    return fields | {key: value for key, value in further.items() if value is not None}
