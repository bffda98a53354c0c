"""`retinue run` and `retinue resume`."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from retinue.cli import prompts, sessions, streams, values
from retinue.cli.redaction import events_of
from retinue.cli.sessions import Chosen
from retinue.cli.signals import Interrupts
from retinue.cli.streams import UsageError, tell
from retinue.display import progress, text
from retinue.hosting.conversations.chat import Chat
from retinue.protocol import AnyEvent, RunResult
from retinue.protocol.outcomes import NOBODY_TO_ASK
from retinue.runs.run import Run


class Job:
    """With no prompt, the session goes on."""

    def __init__(
        self,
        session: Chosen,
        prompt: str | None,
        more: str | None,
        output: str,
        schema: str | None,
        attach: Sequence[Path],
    ) -> None:
        if prompt is None and not sessions.holds_conversation(session.history):
            raise UsageError(f"{session.place.name} holds no conversation to go on with: give a prompt")
        if attach and prompt is None:
            raise UsageError("--attach goes with a prompt")
        self._attachments = prompts.attachments(attach)
        self._session, self._output = session, output
        self._schema = None if schema is None else values.json_schema(schema)
        self._prompt = None if prompt is None else prompts.read(session.plan, prompt, more)
        self._may_miss_input = prompt is not None and prompts.STDIN not in (prompt, more)
        self._interrupts = Interrupts()
        self._interrupted = False

    def start(self) -> int:
        self._session.plan.warn()
        self._warn_of_unread_input()
        return self._interrupts.run(self._main)

    def _warn_of_unread_input(self) -> None:
        if self._may_miss_input and prompts.is_input_waiting():
            self._may_miss_input = False
            tell("retinue: the input on stdin is not read. To add it to the prompt, put - after the prompt.")

    async def _main(self) -> int:
        # Events on the same terminal would scroll through a tree.
        shown = progress.for_stderr(live=not (self._output == "stream-json" and sys.stdout.isatty()))
        async with self._session.opened(shown, self._interrupts) as chat:
            if self._prompt is None:
                run = sessions.go_on(chat, self._session.history, self._schema)
            else:
                run = chat.run(self._prompt, output=self._schema, attachments=self._attachments)
            await self._watch(chat, run, shown)
        self._warn_of_unread_input()  # its writer may have been slow
        return self._report(await run.result)

    async def _watch(self, chat: Chat, run: Run, shown: progress.Progress) -> None:
        def stop() -> None:
            self._interrupted = True
            chat.suspend()
            shown.follower.suspending = True
            shown.say("Stopping the agents. Interrupt again to cut the wait short.", "yellow")

        self._interrupts.stop = stop
        async with asyncio.TaskGroup() as tasks:
            if self._output == "stream-json":
                streams.stdout().on_error = run.cancel
                tasks.create_task(_write_events(events_of(run)))
            with shown:
                await shown.follow(events_of(run))
                await run.drained
            self._interrupts.stop = None

    def _report(self, result: RunResult) -> int:
        if error := streams.stdout().error:
            raise error
        place, code = self._session.place, streams.FAILED
        if result.outcome != "completed" and self._output == "text" and result.text.strip():
            tell(f"The model's last text:\n{result.text.strip()}\n")
        wanted = sorted({each.tool for each in result.denials if each.reason == NOBODY_TO_ASK})
        if result.outcome == "completed" and wanted:
            code = streams.NOT_PERMITTED
            tools = text.line(", ".join(wanted))
            tell(f"retinue: the job may not be done: nobody could be asked to permit calls to {tools}.")
        elif result.outcome == "completed":
            code = streams.COMPLETED
        elif result.outcome == "failed":
            tell(f"retinue: {text.failure(result.reason, result.detail)}")
        elif self._interrupted:
            code = streams.INTERRUPTED
            tell(f"retinue: interrupted. To go on: {self._session.command('resume')}")
        else:  # as when the store is out of reach
            why = text.line(result.detail or result.reason or "cancelled", 2000)
            tell(f"retinue: stopped ({why}). To go on: {self._session.command('resume')}")
        if self._output == "json":
            streams.write_json(_as_json(result, place.name))
        elif self._output == "text" and result.outcome == "completed":
            streams.write(result.text)
        return code


def _as_json(result: RunResult, session: str) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("outcome", "text", "reason", "spent")}
    optional = {"detail": result.detail, "output": result.output, "denials": result.denials or None}
    return (
        fields | {"session": session} | {key: value for key, value in optional.items() if value is not None}
    )


async def _write_events(events: AsyncIterator[AnyEvent]) -> None:
    async for event in events:
        streams.write_json(event)
        await streams.stdout().emptied(down_to=streams.MOST_UNREAD)
