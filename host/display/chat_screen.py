"""A conversation at a terminal: what was said, the live tree, and the line at which the person types."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Sequence

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.shortcuts import CompleteStyle
from rich.text import Text

from retinue import protocol as p
from retinue.display import text
from retinue.display.progress import LiveProgress, Progress

_MARK = "> "


class ChatScreen(LiveProgress):
    """The line editor draws the frame. A line that starts with one of `commands` answers no question."""

    def __init__(self, commands: Sequence[str]) -> None:
        super().__init__()
        self._commands = commands
        output = Vt100_Output.from_pty(sys.stderr)
        output.enable_cpr = False
        self._editor: PromptSession[None] = PromptSession(
            self._above_the_line,
            output=output,
            completer=WordCompleter(list(commands), sentence=True),
            complete_style=CompleteStyle.COLUMN,
            complete_while_typing=False,
            reserve_space_for_menu=0,
            erase_when_done=True,
            prompt_continuation=" " * len(_MARK),
        )
        self._app, self._line = self._editor.app, self._editor.default_buffer
        self._line.accept_handler = self._accept
        self._line.on_text_changed += lambda _: self._offer_question()
        self._lines: asyncio.Queue[str | None] = asyncio.Queue()
        self._unended: list[str] = []  # the last line of the reply, which is still growing
        self.has_replied = False  # in the root's latest request
        self._question: tuple[str, asyncio.Future[str | None]] | None = None
        self._is_answering = False

    # Typing

    async def lines(self, on_ctrl_c: Callable[[], None]) -> AsyncIterator[str]:
        """Gives each line that the person submits, until they leave."""
        self._editor.key_bindings = self._keys(on_ctrl_c)
        editing = asyncio.create_task(self._edit())
        try:
            while (line := await self._lines.get()) is not None:
                yield line
        finally:
            editing.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await editing

    def submit(self, line: str) -> None:
        self.say(f"{_MARK}{line}", "bold")
        self._lines.put_nowait(line)

    def leave(self) -> None:
        self._lines.put_nowait(None)

    async def _edit(self) -> None:
        try:
            with contextlib.suppress(EOFError):
                await self._editor.prompt_async(handle_sigint=False, set_exception_handler=False)
        finally:
            self.leave()

    def _keys(self, on_ctrl_c: Callable[[], None]) -> KeyBindings:
        keys = KeyBindings()

        @keys.add("c-c")
        def clear_or_stop(event: KeyPressEvent) -> None:
            if self._line.text:
                self._line.text = ""
            else:
                on_ctrl_c()

        @keys.add("c-d", filter=Condition(lambda: self._is_answering and not self._line.text))
        def refuse(event: KeyPressEvent) -> None:
            self._answer(None)

        @keys.add("escape", "enter")
        def break_line(event: KeyPressEvent) -> None:
            self._line.insert_text("\n")

        return keys

    def _accept(self, line: Buffer) -> bool:
        typed = line.text
        line.append_to_history()
        if self._is_answering and typed.partition(" ")[0] not in self._commands:
            self._answer(typed)
        elif typed.strip():
            self.submit(typed)
        line.text = ""
        return False

    # Questions

    async def read_answer(self, question: str) -> str | None:
        if not self._app.is_running:  # an MCP server may ask as it starts
            return await Progress(sys.stderr).read_answer(question)
        answer: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._question = (question, answer)
        self._offer_question()
        try:
            return await answer
        finally:
            if self._is_answering:  # half an answer is no message
                self._is_answering, self._question, self._line.text = False, None, ""
            self._question = None
            self._app.invalidate()

    def _offer_question(self) -> None:
        """Puts the question once the line is empty, since what was being typed is no answer to it."""
        if self._question and not self._line.text:
            self._is_answering = True
        self._app.invalidate()

    def _answer(self, typed: str | None) -> None:
        assert self._question is not None
        (question, answer), self._question, self._is_answering = self._question, None, False
        self.say(f"{question} {typed or ''}")
        if not answer.done():
            answer.set_result(typed)

    # A run

    def _sum_up(self) -> None:
        self._end_line()
        if (root := self.follower.root).children:
            self._keep(Text(), *self._rows(self._console.height, margin=1), Text())
        else:
            self.say(f"{text.figures(root.seconds(self.follower.clock()), root.spent)}\n", "dim")

    def take(self, event: p.AnyEvent) -> None:
        """Shows an event. Only the root's come unwrapped, so only its reply is written out."""
        super().take(event)
        match event:
            case p.RunStarted() | p.RequestStarted():
                self.has_replied = False
            case p.Token():
                self._add_to_reply(event.text)
            case p.RequestEnded():
                self._end_line()
                if event.discarded and self.has_replied:
                    self.say("That reply broke off, and does not count.", "dim")
            case p.ToolStarted():
                self.say(f"· {text.call_summary(event.name, event.arguments)}", "dim")
            case p.Compacted():
                self.say(f"· {text.compaction(event)}", "dim")

    def _add_to_reply(self, words: str) -> None:
        self.has_replied = self.has_replied or bool(words)
        whole, line_end, rest = words.rpartition("\n")
        if line_end:
            self.say("".join([*self._unended, whole]).removesuffix("\r"))
            self._unended = []
        self._unended.append(rest)

    def _end_line(self) -> None:
        if line := "".join(self._unended):
            self.say(line)
        self._unended = []

    # Drawing

    def _keep(self, *lines: Text) -> None:
        if self._app.is_running:
            self._app.renderer.erase()
        super()._keep(*lines)
        self._draw()

    def _draw(self) -> None:
        self._app.invalidate()

    def _above_the_line(self) -> ANSI:
        console, lines = self._console, []
        room = max(console.height // 3, 1)
        if growing := "".join(self._unended)[-room * console.width :]:
            lines += Text(text.inert(growing)).wrap(console, console.width - 1)[-room:]
        if self._timer:
            lines += [Text(), *self._rows(room + 2, margin=1)]
        if self._question:
            asked = self._question[0] if self._is_answering else "A question waits: send or clear your line."
            lines += [Text(), *Text(text.inert(asked), "bold yellow").wrap(console, console.width - 1)]
        return ANSI(self._styled(*lines, Text("? " if self._is_answering else _MARK)))
