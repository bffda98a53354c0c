"""A run's progress on stderr: a live tree on a terminal, and plain lines anywhere else."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from typing import Self, TextIO

from rich.console import Console
from rich.text import Text

from retinue import protocol as p
from retinue.display import keyboard, rows, text
from retinue.display.following import Follower
from retinue.display.screen import Screen
from retinue.display.tree import DELEGATING_TOOLS, Node
from retinue.tools.wording import flags_advised

FRAME_SECONDS = 0.125
_QUIET_START = 10.0


class Progress:
    """Plain lines. Use it with `with`, on the event loop."""

    def __init__(self, stream: TextIO) -> None:
        self.follower = Follower()
        self._stream = stream
        self._held: list[str] | None = None  # while a question is on the screen
        self._announced: set[Node] = set()
        self._retries: dict[Node, str] = {}
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        self.follower = Follower()  # the clock starts now
        return self

    def __exit__(self, *_: object) -> None:
        self.follower.finish()
        self.close()

    def close(self) -> None:
        root = self.follower.root
        if (total := root.total()) or root.children:
            agents = text.counted(sum(1 for _ in root.walk()), "agent")
            self.say(f"total: {agents}, {text.figures(root.seconds(self.follower.clock()), total)}")

    async def follow(self, events: AsyncIterator[p.AnyEvent]) -> None:
        async for event in events:
            self.take(event)

    def take(self, event: p.AnyEvent) -> None:
        node, event = self.follower.take(event)
        if (news := self._news(node, event)) is not None:
            seconds = self.follower.root.seconds(self.follower.clock())
            self._tell(f"[{seconds:6.1f}s] {text.line(node.name, 60)}: {news}")

    def warn(self, warning: str) -> None:
        """Once, since a warning may be both logged and an event."""
        if warning not in self._warned:
            self._warned.add(warning)
            self._tell(f"retinue: {text.line(warning, 2000)}", "yellow")

    def _tell(self, news: str, style: str = "") -> None:
        if self._held is None:
            self.say(news, style)
        else:
            self._held.append(news)

    def _is_news(self, log: p.Log) -> bool:
        is_new = log.message not in self._warned
        if log.level != "info":
            self._warned.add(log.message)
        return is_new

    def _tell_trouble(self, node: Node, event: p.AnyEvent) -> None:
        """What a tree's row cannot show."""
        if isinstance(event, p.Log) and self._is_news(event):
            self.say(f"{text.line(node.name, 60)}: {text.line(event.message, 500)}", "yellow")
        elif isinstance(event, p.ToolEnded) and (advice := _advice(event)):
            self.say(f"{text.line(node.name, 60)}: {advice}", "yellow")

    async def read_answer(self, question: str) -> str | None:
        """None at the end of input."""
        try:
            typed = await keyboard.read_line(lambda typed: self.show_question(question, typed))
        finally:
            self.show_question(None)
        self.keep_answer(question, typed or "")
        return typed

    def say(self, message: str, style: str = "") -> None:
        """Text that stays on the screen."""
        self._write(text.inert(message) + "\n")

    def show_question(self, question: str | None, typed: str = "") -> None:
        """The line at which the person types. None takes it away."""
        if question is None:
            held, self._held = self._held or [], None
            for news in ("", *held):
                self.say(news)
        else:
            self._held = self._held or []
            self._write(f"\r{text.inert(question)} {text.inert(typed)} \b")

    def keep_answer(self, question: str, typed: str) -> None:
        """Leave an answered question on the screen. Plain lines stay there anyway."""

    def _write(self, data: str) -> None:
        with contextlib.suppress(OSError):  # The work goes on when nobody reads about it.
            self._stream.write(data)
            self._stream.flush()

    def _news(self, node: Node, event: p.AnyEvent) -> str | None:
        now = self.follower.clock()
        match event:
            case p.AgentChanged(state="starting" | "working") if node not in self._announced:
                self._announced.add(node)
                parent = text.line(node.parent.name, 60) if node.parent else ""
                return f"started by {parent}" + (f": {text.line(node.label)}" if node.label else "")
            case p.AgentChanged(state="asking"):
                return f"asks: {text.line(event.text or '')}"
            case p.AgentChanged(state="wedged" | "done"):
                self._announced.discard(node)
                why = f": {text.line(node.activity)}" if node.activity else ""
                return f"{node.status} ({text.figures(node.seconds(now), node.spent)}){why}"
            case p.ToolStarted() if event.name not in DELEGATING_TOOLS and event.name != "ask_parent":
                return text.call_summary(event.name, event.arguments)
            case p.ToolEnded(is_error=True):
                if advice := _advice(event):
                    return advice
                return f"{text.line(event.name, 80)} gave an error: {text.line(event.content)}"
            case p.StateChanged(state="waiting") if node.activity.startswith("for its model"):
                return f"waiting {text.line(node.activity, 300)}"
            case p.RequestStarted() if node.activity.startswith("retrying"):
                # An endpoint that is not there fails the run in seconds, and the run's end says so once.
                is_early = node.parent is None and node.spent is None and node.seconds(now) < _QUIET_START
                if not is_early and self._retries.get(node) != node.activity:
                    self._retries[node] = node.activity
                    return text.line(node.activity, 500)
            case p.Compacted():
                return text.compaction(event)
            case p.Log() if self._is_news(event):
                return f"{event.level}: {text.line(event.message, 500)}"
            case p.Missed():
                return f"{event.count} events were not shown"
        return None


class LiveProgress(Progress):
    """A tree that is drawn again and again, below whatever was said."""

    def __init__(self, console: Console) -> None:
        super().__init__(sys.stderr)
        self._console = console
        self._question: Text | None = None
        self._screen = Screen(console)
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        super().__enter__()
        self._tick()
        return self

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._screen.clear()
        if self.follower.root.children or self.follower.root.spent:
            self._screen.say(Text("\n").join([Text(), *self._rows(0), Text()]))

    def take(self, event: p.AnyEvent) -> None:
        self._tell_trouble(*self.follower.take(event))

    def say(self, message: str, style: str = "") -> None:
        self._screen.say(Text(text.inert(message), style=style))

    def show_question(self, question: str | None, typed: str = "") -> None:
        self._question = None
        if question is not None:
            self._question = Text.assemble(
                (text.inert(question), "bold"), " ", text.inert(typed), (" ", "reverse"), overflow="fold"
            )
        if self._timer:
            self._draw()
        else:  # an MCP server may ask as it starts
            super().show_question(question, typed)

    def keep_answer(self, question: str, typed: str) -> None:
        if self._timer:
            self.say(f"{question} {typed}")

    def _tick(self) -> None:
        loop = asyncio.get_running_loop()
        began = loop.time()
        self._draw()
        pause = max(FRAME_SECONDS, 10 * (loop.time() - began))  # a huge tree must not starve its own run
        self._timer = loop.call_later(pause, self._tick)

    def _draw(self) -> None:
        console = self._console
        asked = [Text(), *self._question.wrap(console, console.width)] if self._question else []
        # While there is a question, most of the screen is for what it is about.
        tree = self._rows(console.height * 2 // 3 if asked else 0)
        self._screen.draw([*tree, *asked])

    def _rows(self, spare: int) -> list[Text]:
        width, height = self._console.size
        follower, height = self.follower, height - 3 - spare
        return rows.draw(follower.root, follower.clock(), width=width, height=height, unseen=follower.unseen)


def _advice(event: p.ToolEnded) -> str | None:
    if event.is_error and (flags := flags_advised(event.content)):
        tool = text.line(event.name, 80)
        return f"{tool} was denied, as there is no terminal to ask at. {text.line(flags, 600)} lets it run."
    return None


def stderr_console() -> Console:
    return Console(file=sys.stderr, markup=False, emoji=False, highlight=False)


def for_stderr(*, live: bool = True) -> Progress:
    stream = sys.stderr
    if live and stream.isatty() and not keyboard.in_background(stream.fileno()):
        console = stderr_console()
        if console.is_interactive:
            return LiveProgress(console)
    return Progress(stream)
