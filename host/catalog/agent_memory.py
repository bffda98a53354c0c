"""The folder in which an agent with a `memory:` field keeps what it learns."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta

from retinue.catalog.agent import Agent, needs_trust
from retinue.catalog.files import CatalogError, printable_path, read_named, real_path
from retinue.catalog.places import claude_folder, project_folders
from retinue.stores.disk import replace_whole, turn_at

MAX_LINES, MAX_CHARACTERS = 200, 25_000
REMEMBER = "remember"


class AgentMemory(NamedTuple):
    """An agent's memory, as `text` for its instructions and a tool to `remember`. `folder` may not exist."""

    folder: Path
    text: str
    remember: Callable[..., str]


def agent_memory(agent: Agent, root: Path, *, trusted: bool) -> AgentMemory | None:
    """Gives None if it has none, or is an untrusted project's. An unreadable one raises `CatalogError`."""
    scope = agent.setup.memory
    if scope is None or (not trusted and needs_trust(agent, root)):
        return None
    name = re.sub(r"[^\w-]", "-", agent.name)[:60]
    home = claude_folder() if scope == "user" else project_folders(real_path(root))[-1] / ".claude"
    index = home / ("agent-memory-local" if scope == "local" else "agent-memory") / name / "MEMORY.md"

    def refuse_links() -> None:
        if scope != "user" and real_path(index) != index:
            raise CatalogError(f"{printable_path(index)}: a project's memory must not be behind a link")

    def remember(text: Annotated[str, Meta(max_length=MAX_CHARACTERS)], replace: bool = False) -> str:
        """Add a short note to your memory, for later jobs. With `replace`, the text becomes all of it."""
        refuse_links()
        index.parent.mkdir(parents=True, exist_ok=True)
        note, unseen = text.strip(), []
        with turn_at(str(index.parent)):  # agents of one type work side by side, and share the file
            if replace:
                known = {line.strip() for each in (*seen, note) for line in each.splitlines()} | {""}
                unseen = [line for line in read().splitlines() if line.strip() not in known]
                data = "\n".join([note, *unseen, ""]).encode()
                replace_whole(str(real_path(index)), data, sync=True, private=False)
            else:
                with index.open("ab") as file:
                    file.write((f"\n{note}\n" if file.tell() else f"{note}\n").encode())
        seen.append(note)
        return "Saved, with the notes that others have added meanwhile." if unseen else "Saved."

    def read() -> str:
        return read_named(index).strip() if os.path.lexists(index) else ""

    refuse_links()
    seen = [whole := read()]
    shown = "\n".join(whole.split("\n")[:MAX_LINES])[:MAX_CHARACTERS]
    text = (
        f"You have a memory that outlasts this job: {printable_path(index)}, which the remember tool writes. "
        "Note there briefly what will help you next time, and correct what is wrong. "
    )
    text += f"It says:\n\n{shown}" if shown else "It is empty so far."
    if shown != whole:
        text += "\n\nThat is only its start. Read it all, and replace it with a shorter text."
    return AgentMemory(index.parent, text, remember)
