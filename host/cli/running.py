"""`retinue run` and `retinue resume`."""

import asyncio
import contextlib
import shlex
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from retinue.cli import sessions, streams
from retinue.cli.hosting import Plan, mcp_tools
from retinue.cli.options import Options
from retinue.cli.redaction import without_keys
from retinue.cli.signals import Interrupts
from retinue.cli.streams import UsageError, tell
from retinue.display import keyboard, progress, text
from retinue.display.person import Person
from retinue.protocol import AnyEvent, RunResult
from retinue.runs.run import Run
from retinue.transcript.secrets import Secrets
from retinue.transcript.session import Session

_EXIT_CODES = {"completed": streams.COMPLETED, "failed": streams.FAILED, "cancelled": streams.INTERRUPTED}


def run(options: Options, prompt: str, path: Path | None, output: str) -> int:
    plan = Plan(options)
    if path and path.exists() and sessions.has_history(sessions.read(path)):
        raise UsageError(
            f"{path} already holds a conversation: go on with `retinue resume {shlex.quote(str(path))}`, "
            "or name a new file"
        )
    return _Job(plan, _read_prompt(prompt), path, output).start()


def resume(options: Options, path: Path, prompt: str | None, output: str) -> int:
    records = sessions.read(path)
    if prompt is None and not sessions.has_history(records):
        raise UsageError(f"{path} holds no conversation to go on with: give a prompt")
    plan = Plan(sessions.recall(options, records))
    job = _Job(plan, None if prompt is None else _read_prompt(prompt), path, output)
    tell(f"Resuming with {plan.backend.name} in {(plan.options.root or Path()).absolute()}")
    return job.start()


def _read_prompt(prompt: str) -> str:
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    if not prompt.strip():
        raise UsageError("the prompt is blank")
    return prompt


class _Job:
    def __init__(self, plan: Plan, prompt: str | None, path: Path | None, output: str) -> None:
        self._plan, self._prompt, self._path, self._output = plan, prompt, path, output
        self._interrupts = Interrupts()

    def start(self) -> int:
        self._plan.warn()
        return self._interrupts.run(self._main)

    async def _main(self) -> int:
        # Events on the same terminal would scroll through a tree.
        shown = progress.for_stderr(live=not (self._output == "stream-json" and sys.stdout.isatty()))
        person = Person(shown) if keyboard.has_person() else None
        async with contextlib.AsyncExitStack() as stack:
            tools = await stack.enter_async_context(
                mcp_tools(self._plan.options.mcp_config, person.fill_in if person else None)
            )
            if tools:
                stack.callback(self._interrupts.cut_next_wait)
            host = self._plan.host(person.permit if person else None, tools)
            meta = sessions.to_meta(self._plan.options)
            session = stack.enter_context(Session(self._path or sessions.new_path(), meta=meta))
            if self._path is None:
                tell(f"Session: {session.path}")
            stack.callback(sessions.tell_of_worktrees, session)
            await stack.enter_async_context(host)
            run = host.run(self._prompt, session=session)
            await self._watch(run, shown)
        if stragglers := host.system.stragglers:
            tell(f"retinue: these would not stop: {text.line(', '.join(stragglers))}")
        return self._report(await run.result, str(session.path))

    async def _watch(self, run: Run, shown: progress.Progress) -> None:
        def stop() -> None:
            run.cancel()
            shown.say("Stopping the agents. Interrupt again to cut the wait short.", "yellow")

        self._interrupts.stop = stop
        async with asyncio.TaskGroup() as tasks:
            if self._output == "stream-json":
                streams.stdout().on_error = run.cancel
                tasks.create_task(_write_events(_events_of(run)))
            with shown:
                await shown.follow(_events_of(run))
                await run.drained
            self._interrupts.stop = None

    def _report(self, result: RunResult, session: str) -> int:
        if error := streams.stdout().error:
            raise error
        if result.outcome != "completed" and self._output == "text" and result.text.strip():
            tell(f"The model's last text:\n{result.text.strip()}\n")
        if result.outcome == "failed":
            tell(f"retinue: failed ({result.reason}): {text.line(result.detail or 'no more is known', 2000)}")
        elif result.outcome == "cancelled":
            tell(f"retinue: interrupted. To go on: retinue resume {shlex.quote(session)}")
        if self._output == "json":
            fields = {name: getattr(result, name) for name in ("outcome", "text", "reason", "spent")}
            streams.write_json({**fields, "session": session})
        elif self._output == "text" and result.outcome == "completed":
            streams.write(result.text)
        return _EXIT_CODES[result.outcome]


def _events_of(run: Run) -> AsyncIterator[AnyEvent]:
    return without_keys(run.events(), Secrets())


async def _write_events(events: AsyncIterator[AnyEvent]) -> None:
    async for event in events:
        streams.write_json(event)
        await streams.stdout().emptied(down_to=streams.MOST_UNREAD)
