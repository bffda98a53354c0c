"""Questions for the person at the terminal, one at a time."""

import asyncio
import json
from collections.abc import Mapping
from typing import Literal, TypeVar

from retinue.display import keyboard, text
from retinue.display.progress import Progress
from retinue.display.tree import ROOT
from retinue.providers import PermissionRequest

T = TypeVar("T")
Permission = Literal["once", "always", "deny"]

_PERMISSIONS: dict[str, Permission] = {
    **dict.fromkeys(("y", "yes"), "once"),
    **dict.fromkeys(("a", "always"), "always"),
    **dict.fromkeys(("", "n", "no"), "deny"),
}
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
            answer = await self._choose(question, _PERMISSIONS) or "deny"
            self._progress.say(f"{_VERDICTS[answer]}.", "dim")
        return answer

    async def _choose(self, question: str, choices: Mapping[str, T]) -> T | None:
        while (typed := await self._read(question)) is not None:
            if (choice := typed.strip().lower()) in choices:
                return choices[choice]
        return None

    async def _read(self, question: str) -> str | None:
        try:
            return await keyboard.read_line(lambda typed: self._progress.show_question(question, typed))
        except asyncio.CancelledError:
            self._progress.say("\nWithdrawn: the agent no longer waits for an answer.", "dim")
            raise
        finally:
            self._progress.show_question(None)


def _arguments(arguments: str) -> list[str]:
    """All of them: what is left out cannot be judged. A margin keeps their lines from posing as ours."""
    try:
        fields = json.loads(arguments)
        pairs = [
            f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            for key, value in fields.items()
        ]
    except (ValueError, RecursionError, AttributeError):
        pairs = [arguments]
    lines = []
    for pair in pairs or ["(no arguments)"]:
        first, *rest = text.revealed(pair).split("\n")
        lines += [f"  │ {first}", *(f"  │     {line}" for line in rest)]
    return lines
