"""The session that `run`, `resume` and `chat` work on: chosen, then opened."""

import asyncio
import contextlib
import shlex
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from retinue.cli import remembering, streams, vouching
from retinue.cli.options import Options
from retinue.cli.places import Place, Places
from retinue.cli.plan import Plan, as_bad_usage
from retinue.cli.redaction import without_keys
from retinue.cli.signals import Interrupts
from retinue.cli.streams import INTERRUPTED, UsageError, tell
from retinue.display import keyboard, progress
from retinue.display.person import Person
from retinue.display.progress import Progress
from retinue.display.recorded import worktree_notes
from retinue.hosting.conversations.chat import Chat
from retinue.hosting.conversations.options import Given
from retinue.protocol import AnyEvent
from retinue.runs.run import Run
from retinue.stores.base import TranscriptError
from retinue.system.handle import core_of
from retinue.transcript.history import History
from retinue.transcript.secrets import Secrets


@dataclass(frozen=True)
class Chosen:
    """This is a session, the plan to run it by, and its `history` as it was found."""

    plan: Plan
    place: Place
    history: History

    def command(self, verb: str) -> str:
        """Gives a line that goes on under the same terms. It repeats what the session does not keep."""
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
            stack.callback(vouching.remember_as_own, place, plan.options)
            await stack.enter_async_context(host)
            await asyncio.to_thread(place.begin, remembering.to_meta(plan.options))
            vouching.remember_root(place, plan.root)
            if plan.options.session is None:
                tell(f"Session: {place.name}")
            with as_bad_usage():
                chat = host.conversation(**place.keywords)
            core_of(chat).give(Given(is_strangers=True), None)
            await stack.enter_async_context(chat)
            streams.tellers.append(lambda warning: loop.call_soon_threadsafe(shown.warn, warning))
            stack.callback(streams.tellers.pop)
            yield chat


def choose(options: Options, places: Places, go_on_with: str) -> Chosen:
    """Chooses a new session, or with `--continue` an earlier one, by default the project's latest."""
    if options.continue_:
        name = options.session
        place = places.latest(options.root or Path()) if name is None else places.existing(name)
        history = place.history()
        recalled = remembering.recall(options, history.meta)
        if recalled.root and not options.root:
            vouching.require_known_root(place, recalled.root)
        plan = Plan(recalled, _agrees)
        tell(f"Resuming with {plan.backend.name} in {plan.root.absolute()}")
    else:
        plan, place = Plan(options, _agrees), places.named(options.session)
        if holds_conversation(history := place.history()):
            raise UsageError(
                f"{place.name} already holds a conversation: go on with `{place.command(go_on_with)}`, "
                "or name a new one"
            )
    vouching.require_trust(place, options, _agrees)
    return Chosen(plan, place, history)


def _agrees(question: str) -> bool:
    """Asks for the person's trust. That comes before any run, since trust decides what a prompt means."""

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
    """Resumes the run. One that failed or was cancelled cannot be resumed, so a new one follows it."""
    if history.run and has_work_left(history) and not history.unfinished:
        return chat.run(output=history.run.opened.output if output is None else output)
    return chat.resume(output=output)


def events_of(run: Run) -> AsyncIterator[AnyEvent]:
    return without_keys(run.events(), Secrets())


def tell_of_worktrees(place: Place) -> None:
    """Names the worktrees still on disk, since after an interrupt no model is left to do so."""
    with contextlib.suppress(TranscriptError):
        for note in worktree_notes(place.recording().root):
            tell(note)
