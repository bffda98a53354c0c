"""Questions for the person at the terminal, one at a time."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from retinue.display import calls, forms, text
from retinue.display.calls import quoted
from retinue.display.progress import Progress
from retinue.display.tree import ROOT
from retinue.protocol import QuestionOutcome
from retinue.protocol.names import ASK_USER
from retinue.runs.hooks import Deny
from retinue.tools import PermissionRequest
from retinue.tools.approvals import Answer

_YES, _ALWAYS = ("y", "yes"), ("a", "always")
_NO = re.compile(r"(?:no?(?:[\s,.:]+(?P<reason>.*))?)?", re.IGNORECASE | re.DOTALL)
_VERDICTS = ("once", "always", "deny", "later")


class Person:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._turn = asyncio.Lock()

    async def trusts(self, summary: str) -> bool:
        self._progress.say(summary, "yellow")
        try:
            return await self._agrees("Trust this project until that changes?")
        except EOFError:
            return False

    async def permit(self, request: PermissionRequest) -> Answer:
        asker = text.line(request.agent_id or ROOT, 60)
        async with self._turn:
            try:
                return await (self._reply if request.tool == ASK_USER else self._approve)(asker, request)
            except EOFError:
                self._progress.say("Denied.", "dim")
                return "deny"

    async def _approve(self, asker: str, request: PermissionRequest) -> Answer:
        say, tool = self._progress.say, text.line(request.tool, 80)
        parts = calls.parts_of(request.tool, request.arguments)
        say(f"\n{asker} wants to use {tool}:", "bold yellow")
        for lines, style in parts:
            say("\n".join(lines), style)
        if request.rules:
            say("Always allows, for the rest of the session:", "dim")
            say("\n".join(line for rule in request.rules for line in quoted(rule, "    ")), "dim")
        # The start of a long call has left the screen by the time that the question is put.
        length = sum(len(part.lines) for part in parts)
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
        question = (calls.fields_of(request.arguments) or {}).get("question", request.arguments)
        self._progress.say(f"\n{asker} asks you:", "bold yellow")
        self._progress.say("\n".join(quoted(str(question))))
        typed = await self._read("Your answer, or Enter for none:")
        # "always" is a good answer to "How often?", and must not be taken for a verdict.
        return typed.capitalize() if typed in _VERDICTS else typed or "deny"

    async def fill_in(self, form: forms.Form) -> QuestionOutcome:
        """An MCP server's form, a field at a time."""
        server, schema = text.line(form.server, 60), form.schema
        caller = f", called by {text.line(form.agent_id, 60)}," if form.agent_id else ""
        async with self._turn:
            self._progress.say(f"\nThe MCP server {server}{caller} asks:", "bold yellow")
            self._progress.say("\n".join(quoted(form.message)))
            verb = "Answer" if schema.get("properties") else "Agree with"
            try:
                if not await self._agrees(f"{verb} {server}?"):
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
            self._progress.say("\n".join(quoted(str(description))))
        question = forms.question(name, field, required)
        while True:
            typed = await self._read(question)
            if not typed and ("default" in field or not required):
                return field.get("default")
            try:
                if typed:
                    return forms.value(typed, field)
                self._progress.say("This one is required. Ctrl-D cancels the form.", "red")
            except ValueError as error:
                self._progress.say(f"Not accepted: {text.line(str(error))}", "red")

    async def _agrees(self, question: str) -> bool:
        while True:
            typed = (await self._read(f"{question} [y]es, [N]o:")).lower()
            if typed in _YES or _NO.fullmatch(typed):
                return typed in _YES

    async def _read(self, question: str) -> str:
        try:
            typed = await self._progress.read_answer(question)
        except asyncio.CancelledError:
            self._progress.say("\nWithdrawn: the agent no longer waits for an answer.", "dim")
            raise
        if typed is None:
            raise EOFError
        return typed.strip()
