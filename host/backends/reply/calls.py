"""Tool calls put together from the fragments of a stream."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from retinue.backends.base import well_formed
from retinue.protocol import ToolCall
from retinue.protocol.text import json_object


@dataclass(eq=False)
class Draft:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra_content: Any = None
    may_be_echo: bool = False

    @property
    def arguments(self) -> str:
        return well_formed("".join(self.pieces)).strip()

    @property
    def complete(self) -> bool:
        return bool(self.pieces) and json_object(self.arguments) is not None

    def call(self) -> ToolCall:
        return ToolCall(well_formed(self.id), well_formed(self.name), self.arguments or "{}")


def as_json(arguments: Any) -> str:
    """Gives a call's arguments as text, since some servers send them as an object."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments, ensure_ascii=False)


def uncut(drafts: Sequence[Draft]) -> list[Draft]:
    """Keeps the calls that were complete before the cap. Valid JSON in the last may be a parser's repair."""
    return [draft for draft in drafts[:-1] if draft.complete or not draft.arguments]


class CallAssembler:
    """Sorts the fragments of chat completions into calls, though neither `index` nor `id` is reliable."""

    def __init__(self, declared: Collection[str]) -> None:
        self._declared = declared
        self._drafts: list[Draft] = []
        self._by_index: dict[int | None, Draft] = {}
        self._by_id: dict[str, Draft] = {}

    @property
    def drafts(self) -> list[Draft]:
        return [draft for draft in self._drafts if draft.pieces or not draft.may_be_echo]

    def add(self, index: int | None, call_id: str, name: str, arguments: str, extra_content: Any) -> None:
        if not (call_id or name or arguments or extra_content):
            return
        draft = self._by_index.get(index)
        if call_id and (index is None or (draft is not None and draft.id not in ("", call_id))):
            draft = self._by_id.get(call_id, draft)
        if draft is not None and self._continues_name(draft, call_id, name):
            draft.name += name
        elif draft is None or self._begins_another(draft, call_id, name, arguments):
            # Some servers close a call by saying its id and name once more.
            echo = draft is not None and draft.name == name and call_id in ("", draft.id)
            draft = Draft(may_be_echo=echo)
            self._drafts.append(draft)
        draft.name = draft.name or name
        if call_id and not draft.id:
            draft.id = call_id
            self._by_id[call_id] = draft
        if arguments:
            draft.pieces.append(arguments)
        draft.extra_content = extra_content or draft.extra_content
        self._by_index[index] = self._by_index[None] = draft

    def _continues_name(self, draft: Draft, call_id: str, name: str) -> bool:
        if not name or draft.pieces or call_id not in ("", draft.id) or draft.name in self._declared:
            return False
        return any(declared.startswith(draft.name + name) for declared in self._declared)

    def _begins_another(self, draft: Draft, call_id: str, name: str, arguments: str) -> bool:
        if not (name and draft.name):
            new_id = bool(call_id and draft.id) and call_id != draft.id
            return new_id and not arguments and draft.complete
        if name != draft.name or (call_id and draft.id and call_id != draft.id):
            return True
        # The same id and name again: only the arguments tell a second call from more of the first.
        return arguments.lstrip()[:1] in ("", "{") and draft.complete
