"""The session that `run`, `resume` and `chat` work on: chosen, then opened."""

import asyncio
import contextlib
import shlex
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from retinue.cli import notices, remembering
from retinue.cli.hosting import Plan, as_bad_usage
from retinue.cli.options import Options
from retinue.cli.places import Place, Places
from retinue.cli.recordings import read_place
from retinue.cli.signals import Interrupts
from retinue.cli.streams import INTERRUPTED, UsageError, tell
from retinue.display import keyboard, progress
from retinue.display.person import Person
from retinue.display.progress import Progress
from retinue.display.recorded import worktree_notes
from retinue.hosting.conversations.chat import Chat
from retinue.hosting.conversations.options import Given
from retinue.runs.run import Run
from retinue.stores.base import TranscriptError
from retinue.system.handle import core_of
from retinue.transcript.history import History


@dataclass(frozen=True)
class Chosen:
    """`history` is as it was found. A session that is `unnamed` was given its name by us."""

    plan: Plan
    place: Place
    history: History
    unnamed: bool = False

    def command(self, verb: str) -> str:
        """A line that goes on under the same terms. It repeats what the session does not keep."""
        flags = remembering.flags_to_repeat(self.plan.options, self.history.meta)
        return f"{self.place.command(verb)} {shlex.join(flags)}".rstrip()

    @contextlib.asynccontextmanager
    async def opened(self, shown: Progress, interrupts: Interrupts) -> AsyncIterator[Chat]:
        plan, place, loop = self.plan, self.place, asyncio.get_running_loop()
        person = Person(shown) if keyboard.has_person() else None
        async with contextlib.AsyncExitStack() as stack:
            tools = await stack.enter_async_context(plan.mcp_tools(person.fill_in if person else None))
            if tools:
                stack.callback(interrupts.cut_next_wait)
            host = plan.host(person.permit if person else None, tools, place.store)
            stack.callback(tell_of_worktrees, place)
            await stack.enter_async_context(host)
            await asyncio.to_thread(place.begin, remembering.to_meta(plan.options))
            if self.unnamed:
                tell(f"Session: {place.name}")
            with as_bad_usage():
                chat = (
                    host.conversation(id=place.id) if place.store else host.conversation(session=place.file)
                )
            core_of(chat).give(Given(is_strangers=True), None)
            await stack.enter_async_context(chat)
            with notices.through(lambda warning: loop.call_soon_threadsafe(shown.warn, warning)):
                yield chat


def new(options: Options, places: Places, session: str | None, go_on_with: str = "resume") -> Chosen:
    plan, place = Plan(options, _agrees), places.named(session)
    if holds_conversation(history := place.history()):
        raise UsageError(
            f"{place.name} already holds a conversation: go on with `{place.command(go_on_with)}`, "
            "or name a new one"
        )
    return Chosen(plan, place, history, unnamed=session is None)


def earlier(options: Options, places: Places, session: str | None) -> Chosen:
    """With no name, the project's latest."""
    place = places.latest(options.root or Path()) if session is None else places.existing(session)
    history = place.history()
    plan = Plan(remembering.recall(options, history.meta), _agrees)
    tell(f"Resuming with {plan.backend.name} in {plan.root.absolute()}")
    return Chosen(plan, place, history, unnamed=session is None)


def _agrees(question: str) -> bool:
    """It is asked first, since trust decides what a command means and which model runs."""

    async def ask() -> int:
        return await Person(progress.for_stderr(live=False)).trusts(question)

    if (answer := keyboard.has_person() and Interrupts().run(ask)) == INTERRUPTED:
        sys.exit(INTERRUPTED)
    return bool(answer)


def holds_conversation(history: History) -> bool:
    return bool(history.length or history.children.by_key or history.inbox)


def has_work_left(history: History) -> bool:
    closed = history.run and history.run.closed
    return history.unfinished or bool(closed and closed.outcome != "completed")


def go_on(chat: Chat, history: History, output: object = None) -> Run:
    """A run that failed or was cancelled cannot be resumed, so a new one takes up its conversation."""
    if history.run and has_work_left(history) and not history.unfinished:
        return chat.run(output=history.run.opened.output if output is None else output)
    return chat.resume(output=output)


def tell_of_worktrees(place: Place) -> None:
    """After an interrupt no model is left to mention them."""
    with contextlib.suppress(TranscriptError):
        for note in worktree_notes(read_place(place).root):
            tell(note)
