"""Questions for the person at the terminal, one at a time."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from rich.cells import chop_cells
from rich.console import Console

from retinue.display import calls, forms, text
from retinue.display.progress import Progress
from retinue.display.tree import ROOT
from retinue.mcp_client.elicitation import Elicitation
from retinue.protocol import QuestionOutcome
from retinue.protocol.names import ASK_USER
from retinue.protocol.text import json_object
from retinue.runs.hooks import Deny
from retinue.tools import PermissionRequest
from retinue.tools.approvals import Answer, Words

_YES, _ALWAYS = ("y", "yes"), ("a", "always")
_NO = re.compile(r"(?:no?(?:[\s,.:]+(?P<reason>.*))?)?", re.IGNORECASE | re.DOTALL)
_MARGIN = "  │ "
_DIFF_STYLES = {"-": "red", "+": "green", " ": ""}


class Person:
    def __init__(self, progress: Progress) -> None:
        self._say, self._read_answer = progress.say, progress.read_answer
        self._turn = asyncio.Lock()

    async def trusts(self, summary: str) -> bool:
        self._say(summary, "yellow")
        try:
            return await self._agrees("Trust it until that changes?")
        except EOFError:
            return False

    async def permit(self, request: PermissionRequest) -> Answer:
        asker = text.line(request.agent_id or ROOT, 60)
        async with self._turn:
            try:
                return await (self._reply if request.tool == ASK_USER else self._approve)(asker, request)
            except EOFError:
                self._say("Denied.", "dim")
                return "deny"

    async def _approve(self, asker: str, request: PermissionRequest) -> Answer:
        say, tool = self._say, text.line(request.tool, 80)
        pairs, change = calls.readable(request.tool, request.arguments)
        say(f"\n{asker} wants to use {tool}:", "bold yellow")
        length = sum(self._quote(f"{key}: {value}" if key else value, "    ") for key, value in pairs)
        length += sum(
            self._quote(lines, f"{sign} ", f"{sign} ", _DIFF_STYLES[sign]) for sign, lines in change
        )
        if request.rules:
            say("Always allows, for the rest of the session:", "dim")
        for rule in request.rules:
            self._quote(rule, "    ", style="dim")
        # The start of a long call has left the screen by the time that the question is put.
        size = f" ({length} lines above)" if length > 8 else ""
        always = " [a]lways," if request.rules else ""
        while True:
            typed = await self._read(f"Allow {asker} to use {tool}{size}? [y]es,{always} [N]o, or no REASON:")
            if typed.lower() in _YES:
                say("Allowed once.", "dim")
                return "once"
            if always and typed.lower() in _ALWAYS:
                say("Allowed for the rest of the session.", "dim")
                return "always"
            if refusal := _NO.fullmatch(typed):
                say("Denied.", "dim")
                return Deny(refusal["reason"]) if refusal["reason"] else "deny"

    async def _reply(self, asker: str, request: PermissionRequest) -> Answer:
        question = (json_object(request.arguments) or {}).get("question", request.arguments)
        self._say(f"\n{asker} asks you:", "bold yellow")
        self._quote(str(question))
        typed = await self._read("Your answer, or Enter for none:")
        return Words(typed) if typed else "deny"

    async def fill_in(self, form: Elicitation) -> QuestionOutcome:
        """Asks the person to fill in an MCP server's form, a field at a time."""
        server, fields = text.line(form.server, 60), form.schema.get("properties", {})
        caller = f", called by {text.line(form.agent_id, 60)}," if form.agent_id else ""
        async with self._turn:
            self._say(f"\nThe MCP server {server}{caller} asks:", "bold yellow")
            self._quote(form.message)
            try:
                if not await self._agrees(f"Answer {server}?" if fields else f"Agree with {server}?"):
                    self._say("Declined.", "dim")
                    return QuestionOutcome("decline")
                required = form.schema.get("required", ())
                typed = {
                    name: await self._field(name, field, name in required) for name, field in fields.items()
                }
            except EOFError:
                self._say("Cancelled.", "dim")
                return QuestionOutcome("cancel")
            self._say("Sent.", "dim")
        return QuestionOutcome("accept", {name: value for name, value in typed.items() if value is not None})

    async def _field(self, name: str, field: Mapping[str, Any], required: bool) -> Any:
        if description := field.get("description"):
            self._quote(str(description))
        question = forms.question(name, field, required)
        while True:
            typed = await self._read(question)
            if not typed and ("default" in field or not required):
                return field.get("default")
            try:
                if typed:
                    return forms.value(typed, field)
                self._say("This one is required. Ctrl-D cancels the form.", "red")
            except ValueError as error:
                self._say(f"Not accepted: {text.line(str(error))}", "red")

    async def _agrees(self, question: str) -> bool:
        while True:
            typed = (await self._read(f"{question} [y]es, [N]o:")).lower()
            if typed in _YES or _NO.fullmatch(typed):
                return typed in _YES

    async def _read(self, question: str) -> str:
        try:
            typed = await self._read_answer(question)
        except asyncio.CancelledError:
            self._say("\nWithdrawn: the agent no longer waits for an answer.", "dim")
            raise
        if typed is None:
            raise EOFError
        return typed.strip()

    def _quote(self, words: str, indent: str = "", first_indent: str = "", style: str = "") -> int:
        """Prints words behind a margin, so that they cannot pose as ours. Gives the number of rows."""
        width = max(Console(stderr=True).width - len(_MARGIN + indent) - 1, 10)
        lines = text.revealed(words).expandtabs(4).split("\n")
        rows = [row for line in lines for row in chop_cells(line, width) or [""]]
        self._say(_MARGIN + first_indent + f"\n{_MARGIN}{indent}".join(rows), style)
        return len(rows)
