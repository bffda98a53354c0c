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
from retinue.display.tree import DELEGATING_TOOLS, Node
from retinue.tools.wording import flags_advised

_FRAME_SECONDS = 0.125
_QUIET_START = 10.0
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
# Erases from the second line down. Erasing from the screen's corner would fill some terminals' scrollback.
_ERASE = "\r\x1b[2K\n\x1b[J\x1b[A"


def for_stderr(*, live: bool = True) -> "Progress":
    if live and can_redraw() and not keyboard.in_background(sys.stderr.fileno()):
        return LiveProgress()
    return Progress(sys.stderr)


def can_redraw() -> bool:
    return sys.stderr.isatty() and Console(stderr=True).is_interactive


class Progress:
    """Shows progress as plain lines. Each run is followed inside a `with`, on the event loop."""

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
        self._sum_up()

    async def follow(self, events: AsyncIterator[p.AnyEvent]) -> None:
        async for event in events:
            self.take(event)

    def take(self, event: p.AnyEvent) -> None:
        node, event = self.follower.take(event)
        if (news := self._news(node, event)) is not None:
            seconds = self.follower.root.seconds(self.follower.clock())
            self._tell(f"[{seconds:6.1f}s] {text.line(node.name, 60)}: {news}")

    def warn(self, warning: str) -> None:
        """Shows a warning only once, since it may come both as a log line and as an event."""
        if warning not in self._warned:
            self._warned.add(warning)
            self._tell(f"retinue: {text.line(warning, 2000)}", "yellow")

    def say(self, message: str, style: str = "") -> None:
        """Shows text that stays on the screen."""
        self._write(text.inert(message) + "\n")

    async def read_answer(self, question: str) -> str | None:
        """Asks a question, and gives the line that is typed, or None at the end of input."""
        held = self._held = []
        try:
            return await keyboard.read_line(lambda typed: self._write(f"\r{text.inert(question)} {typed} \b"))
        finally:
            self._held = None
            self.say("\n".join(["", *held]))

    def _sum_up(self) -> None:
        root = self.follower.root
        if (total := root.total()) or root.children:
            agents = text.counted(sum(1 for _ in root.walk()), "agent")
            self.say(f"total: {agents}, {text.figures(root.seconds(self.follower.clock()), total)}")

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
                return (
                    _advice(event) or f"{text.line(event.name, 80)} gave an error: {text.line(event.content)}"
                )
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
    """Shows progress as a tree that is drawn again and again, below whatever was said.

    The cursor rests on the blank line above that frame. So erasing needs no count of the frame's lines,
    which a terminal changes when it is made narrower.
    """

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
        self._timer: asyncio.Handle | None = None  # while a run is followed
        self._prompt: Text | None = None  # the line at which the person types
        self._frame = ""

    def __enter__(self) -> Self:
        super().__enter__()
        self._timer = asyncio.get_running_loop().call_soon(self._tick)
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._draw()
        super().__exit__()

    def take(self, event: p.AnyEvent) -> None:
        """Updates the tree, and says in words only what a row cannot show."""
        node, event = self.follower.take(event)
        if isinstance(event, p.Log) and self._is_news(event):
            self.say(f"{text.line(node.name, 60)}: {text.line(event.message, 500)}", "yellow")
        elif isinstance(event, p.ToolEnded) and (advice := _advice(event)):
            self.say(f"{text.line(node.name, 60)}: {advice}", "yellow")

    def say(self, message: str, style: str = "") -> None:
        self._keep(Text(text.inert(message), style=style))

    async def read_answer(self, question: str) -> str | None:
        def show(typed: str) -> None:
            self._prompt = Text.assemble((text.inert(question), "bold"), f" {typed}", (" ", "reverse"))
            self._draw()

        try:
            typed = await keyboard.read_line(show)
        finally:
            self._prompt = None
            self._draw()
        self.say(f"{question} {typed or ''}")
        return typed

    def _sum_up(self) -> None:
        if self.follower.root.children or self.follower.root.spent:
            self._keep(Text(), *self._rows(self._console.height - 3), Text())

    def _keep(self, *lines: Text) -> None:
        self._write(f"{_ERASE if self._frame else ''}{self._styled(*lines)}\n{self._frame}")

    def _tick(self) -> None:
        loop = asyncio.get_running_loop()
        began = loop.time()
        self._draw()
        pause = max(_FRAME_SECONDS, 10 * (loop.time() - began))  # a huge tree must not starve its own run
        self._timer = loop.call_later(pause, self._tick)

    def _draw(self) -> None:
        console, height = self._console, self._console.height
        asked = [Text(), *self._prompt.wrap(console, console.width)] if self._prompt else []
        # While there is a question, most of the screen is for what it is about.
        tree = self._rows(height // 3 - 2 if asked else height - 3) if self._timer else []
        lines, before = [*tree, *asked][-max(height - 1, 1) :], self._frame
        self._frame = f"\n{self._styled(*lines)}\r\x1b[{len(lines)}A" if lines else ""
        if lines or before:
            cursor = _HIDE_CURSOR if not before else "" if lines else _SHOW_CURSOR
            self._write(cursor + _ERASE + self._frame)

    def _rows(self, height: int, margin: int = 0) -> list[Text]:
        follower, width = self.follower, self._console.width - margin
        return rows.draw(follower.root, follower.clock(), width=width, height=height, unseen=follower.unseen)

    def _styled(self, *lines: Text) -> str:
        with self._console.capture() as capture:
            self._console.print(Text("\n").join(lines), end="", soft_wrap=True)
        return capture.get()


def _advice(event: p.ToolEnded) -> str | None:
    if event.is_error and (flags := flags_advised(event.content)):
        tool = text.line(event.name, 80)
        return f"{tool} was denied, as there is no terminal to ask at. {text.line(flags, 600)} lets it run."
    return None
