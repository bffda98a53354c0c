"""Questions for the person at the terminal, one at a time."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any, Literal

from rich.cells import chop_cells
from rich.console import Console

from retinue.display import forms, keyboard, text
from retinue.display.progress import Progress
from retinue.display.tree import ROOT
from retinue.protocol import QuestionOutcome
from retinue.tools import PermissionRequest

Permission = Literal["once", "always", "deny"]

_YES_OR_NO: dict[str, Permission] = {"y": "once", "yes": "once", "": "deny", "n": "deny", "no": "deny"}
_PERMISSIONS: dict[str, Permission] = {**_YES_OR_NO, "a": "always", "always": "always"}
_MARGIN = "  │ "
_VERDICTS = {"once": "Allowed once", "always": "Allowed for the rest of the session", "deny": "Denied"}


class Person:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._turn = asyncio.Lock()

    async def permit(self, request: PermissionRequest) -> Permission:
        asker, tool = text.line(request.agent_id or ROOT, 60), text.line(request.tool, 80)
        shown = _arguments(request.arguments)
        # The start of a long call has left the screen by the time that the question is put.
        size = f" ({len(shown)} lines above)" if len(shown) > 8 else ""
        async with self._turn:
            self._progress.say(f"\n{asker} wants to use {tool}:", "bold yellow")
            self._progress.say("\n".join(shown))
            question = f"Allow {asker} to use {tool}{size}? [y]es, [a]lways, [N]o:"
            try:
                answer = await self._choose(question, _PERMISSIONS)
            except EOFError:
                answer = "deny"
            self._progress.say(f"{_VERDICTS[answer]}.", "dim")
        return answer

    async def fill_in(self, form: forms.Form) -> QuestionOutcome:
        """An MCP server's form, a field at a time."""
        server, schema = text.line(form.server, 60), form.schema
        caller = f", called by {text.line(form.agent_id, 60)}," if form.agent_id else ""
        async with self._turn:
            self._progress.say(f"\nThe MCP server {server}{caller} asks:", "bold yellow")
            self._progress.say("\n".join(_quoted(form.message)))
            verb = "Answer" if schema.get("properties") else "Agree with"
            try:
                if await self._choose(f"{verb} {server}? [y]es, [N]o:", _YES_OR_NO) == "deny":
                    self._progress.say("Declined.", "dim")
                    return QuestionOutcome("decline")
                content = {}
                for name, field in schema.get("properties", {}).items():
                    if (
                        value := await self._field(name, field, name in schema.get("required", ()))
                    ) is not None:
                        content[name] = value
            except EOFError:
                self._progress.say("Cancelled.", "dim")
                return QuestionOutcome("cancel")
            self._progress.say("Sent.", "dim")
        return QuestionOutcome("accept", content)

    async def _field(self, name: str, field: Mapping[str, Any], required: bool) -> Any:
        if description := field.get("description"):
            self._progress.say("\n".join(_quoted(str(description))))
        question = forms.question(name, field, required)
        while True:
            typed = (await self._read(question)).strip()
            if not typed and ("default" in field or not required):
                return field.get("default")
            try:
                if typed:
                    return forms.value(typed, field)
                self._progress.say("This one is required. Ctrl-D cancels the form.", "red")
            except ValueError as error:
                self._progress.say(f"Not accepted: {text.line(str(error))}", "red")

    async def _choose(self, question: str, choices: Mapping[str, Permission]) -> Permission:
        while (typed := (await self._read(question)).strip().lower()) not in choices:
            pass
        return choices[typed]

    async def _read(self, question: str) -> str:
        try:
            typed = await keyboard.read_line(lambda typed: self._progress.show_question(question, typed))
        except asyncio.CancelledError:
            self._progress.say("\nWithdrawn: the agent no longer waits for an answer.", "dim")
            raise
        finally:
            self._progress.show_question(None)
        self._progress.keep_answer(question, typed or "")
        if typed is None:
            raise EOFError
        return typed


def _arguments(arguments: str) -> list[str]:
    """All of them: what is left out cannot be judged."""
    try:
        fields = json.loads(arguments)
        pairs = [
            f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            for key, value in fields.items()
        ]
    except (ValueError, RecursionError, AttributeError):
        pairs = [arguments]
    return [line for pair in pairs or ["(no arguments)"] for line in _quoted(pair, "    ")]


def _quoted(words: str, indent: str = "") -> list[str]:
    """The margin keeps these lines from posing as ours, so they are wrapped here and not by the terminal."""
    width = max(Console(stderr=True).width - len(_MARGIN + indent) - 1, 10)
    lines = text.revealed(words).expandtabs(4).split("\n")
    first, *rest = (row for line in lines for row in chop_cells(line, width) or [""])
    return [_MARGIN + first, *(_MARGIN + indent + row for row in rest)]
