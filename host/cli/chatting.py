"""`retinue chat`."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from retinue.cli import sessions, streams, values
from retinue.cli.options import Options
from retinue.cli.places import Places
from retinue.cli.sessions import Chosen, events_of
from retinue.cli.signals import Interrupts
from retinue.cli.streams import UsageError, tell
from retinue.display import keyboard, text
from retinue.display.chat_screen import ChatScreen
from retinue.display.progress import can_redraw
from retinue.hosting.conversations.chat import Chat
from retinue.hosting.conversations.looking import history_of
from retinue.protocol import AnyEvent, Attachment
from retinue.runs.run import Run, run_of
from retinue.stores.base import TranscriptError
from retinue.system.handle import core_of
from retinue.transcript.history import History

_GO_ON = "chat --continue --session"
_COMMANDS = {
    "/agents": "lists the agents that are running",
    "/stop": "ID stops that agent, and those that it started",
    "/compact": "summarises the conversation now",
    "/rewind": "N takes back your last N prompts, or 1. What tools did stays done",
    "/resume": "goes on with a run that was suspended, stopped or failed",
    "/exit": "leaves, as Ctrl-D does. A run is suspended",
    "/help": "shows this",
}
_KEYS = "Ctrl-C clears the line, or else stops the run. Alt-Enter starts a new line."


def chat(options: Options, places: Places, prompt: str | None) -> int:
    if not (keyboard.has_person() and can_redraw()):
        raise UsageError("chat needs a terminal that can redraw its lines: use `retinue run` and --continue")
    session, attachments = sessions.choose(options, places, _GO_ON), values.attachments(options.attach)
    session.plan.warn()
    interrupts = Interrupts()

    async def main() -> int:
        screen = ChatScreen(list(_COMMANDS))
        async with session.opened(screen, interrupts) as conversation:
            talk = _Talk(session, conversation, screen, attachments)
            interrupts.stop = screen.leave
            await talk.converse(prompt)
            interrupts.stop = None
        if sessions.holds_conversation(talk.history):
            tell(f"To go on: {session.command(_GO_ON)}")
        return streams.INTERRUPTED if interrupts.were_heard else streams.COMPLETED

    return interrupts.run(main)


class _Talk:
    """Obeys each line that the person types, and shows the runs that come of it, one after another."""

    def __init__(
        self, session: Chosen, conversation: Chat, screen: ChatScreen, attachments: Sequence[Attachment]
    ) -> None:
        self._attachments = attachments  # for the first message
        self._plan, self._chat, self._screen = session.plan, conversation, screen
        self._latest: Run | None = None
        self._runs: asyncio.Queue[tuple[Run, AsyncIterator[AnyEvent], bool] | None] = asyncio.Queue()

    @property
    def history(self) -> History:
        return history_of(core_of(self._chat))

    @property
    def _live(self) -> Run | None:
        return self._latest if self._latest and not self._latest.result.done() else None

    async def converse(self, prompt: str | None) -> None:
        screen = self._screen
        self._greet()
        if prompt is not None:
            screen.submit(prompt)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._show_runs())
            async for line in screen.lines(on_ctrl_c=self._cancel):
                try:
                    await self._obey(line)
                except (UsageError, TranscriptError, RuntimeError, ValueError) as error:
                    screen.say(text.line(str(error), 2000), "red")
            if self._live:
                screen.follower.suspending = True
                screen.say("Stopping the agents. Interrupt to cut the wait short.", "yellow")
                await self._chat.suspend()
            self._runs.put_nowait(None)

    def _greet(self) -> None:
        self._screen.say(f"{self._plan.backend.name} in {self._plan.root.absolute()}. /help helps.", "dim")
        if self.history.unfinished:
            self._screen.say("The last run is unfinished. /resume goes on with it, as any message does.")
        elif self.history.run and (answer := self.history.run.answer):
            self._screen.say(f"\n{answer}\n", "dim")

    def _follow(self, run: Run, *, answers: bool = True) -> None:
        """Queues a run to be shown. Unless it `answers`, its result repeats the last one, and is hidden."""
        if run is not self._latest:
            self._latest = run
            self._runs.put_nowait((run, events_of(run), answers))

    async def _show_runs(self) -> None:
        while started := await self._runs.get():
            run, events, answers = started
            with self._screen:
                await self._screen.follow(events)
            result = await run.result
            if result.outcome == "completed" and answers and not self._screen.has_replied:
                self._screen.say(f"{result.text}\n")
            elif result.outcome == "failed":
                self._screen.say(f"The run {text.failure(result.reason, result.detail)}", "red")
            elif result.outcome == "cancelled":
                stopped = "Suspended" if result.reason == "suspended" else "Stopped"
                why = f": {text.line(result.detail)}" if result.detail else "."
                self._screen.say(stopped + why, "yellow")

    def _cancel(self) -> None:
        if run := self._live:
            run.cancel()
        else:
            self._screen.say("Nothing is running. Ctrl-D leaves.", "dim")

    async def _obey(self, line: str) -> None:
        say = self._screen.say
        match line.split():
            case ["/help"]:
                say("\n".join([*(f"{name} {does}." for name, does in _COMMANDS.items()), _KEYS]))
            case ["/exit"]:
                self._screen.leave()
            case ["/agents"]:
                listed = [(each.agent_id, each.label or "") for each in await self._chat.agents()]
                say("\n".join("  ".join(map(text.line, row)) for row in listed) or "No agent is running.")
            case ["/stop", agent_id] if await self._chat.stop(agent_id):
                say(f"Stopping {agent_id}.")
            case ["/stop", agent_id]:
                say(f"{agent_id} is not running. /agents lists those that are.")
            case ["/compact"]:
                self._require_idle()
                self._chat.compact()
                if core := core_of(self._chat).live:
                    self._follow(run_of(core), answers=False)
            case ["/rewind", *count] if len(count) < 2 and all(map(str.isdecimal, count)):
                self._require_idle()
                await self._chat.rewind(turns := int(count[0]) if count else 1)
                say(f"Took back {text.counted(turns, 'prompt')}. What tools did stays done.")
            case ["/resume"]:
                self._require_idle()
                if not sessions.has_work_left(self.history):
                    raise UsageError("There is nothing to go on with.")
                self._follow(sessions.go_on(self._chat, self.history))
            case [name, *_] if name in _COMMANDS:
                say(f"{name} {_COMMANDS[name]}.", "red")
            case _:
                self._follow(self._chat.send(self._plan.expand(line), attachments=self._attachments))
                self._attachments = ()

    def _require_idle(self) -> None:
        if self._live:
            raise UsageError("Wait for the run to end, or stop it with Ctrl-C.")
