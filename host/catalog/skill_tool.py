"""The `skill` tool."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from retinue.catalog.commands import with_arguments
from retinue.catalog.files import CatalogError, MayRead, read_text, real_path
from retinue.catalog.listing import CHILD_SIZE, listing, search
from retinue.catalog.skills import Skill, narrow_run, warn_of_unapplied, where_its_files_are
from retinue.protocol.text import one_line
from retinue.runs.calls import current_order
from retinue.tools import ToolError

PAGE_CHARACTERS = 40_000
_DESCRIPTION = "Get the instructions of a skill. If one fits your job, get it first and follow it.\n"
_FILE = "A file of the skill's own to read instead, by its path from the skill's folder."
_NOT_ITS_OWN = "it is hidden, or not in the skill's folder"


def skill_tool(
    skills: Sequence[Skill], size: int = CHILD_SIZE, may_read: MayRead = lambda _: True
) -> Callable[..., str]:
    """Makes a function for `Tools`, whose description lists the skills in `size` characters."""
    by_name = {each.name: each for each in skills}
    described = {each.name: each.description for each in skills}

    def skill(
        name: str,
        arguments: str = "",
        file: Annotated[str, Meta(description=_FILE)] = "",
        offset: Annotated[int, Meta(ge=0, description="The character to start at, for a later page.")] = 0,
    ) -> str:
        if (chosen := by_name.get(name)) is None:
            nearest = search(described, name)
            raise ToolError(f"No single skill is called {one_line(name, 80)!r}. Choose from:\n{nearest}")
        try:
            path = _own_file(chosen, file, may_read)
            text = read_text(path) if file else with_arguments(chosen.text, arguments)
        except CatalogError as error:
            raise ToolError(f"{one_line(file or chosen.name, 200)}: {error}") from error
        narrow_run(chosen.denies)
        if file:
            end = len(text) if current_order() else offset + PAGE_CHARACTERS  # code is given no pages
            more = f"\n\n[There is more: call again with offset={end}.]" if end < len(text) else ""
            return text[offset:end] + more
        warn_of_unapplied(chosen)
        return f"{text[offset:]}\n\n{where_its_files_are(chosen)}"

    skill.__doc__ = _DESCRIPTION + listing(described, size)
    return skill


def _own_file(skill: Skill, written: str, may_read: MayRead) -> Path:
    folder = real_path(skill.file.parent)
    if "\0" in written:
        raise CatalogError(_NOT_ITS_OWN)
    path = real_path(folder / (written or skill.file.name))
    # At a symlink loop realpath gives up, and may hand back the rest of the path unresolved.
    inside = path.is_relative_to(folder) and not os.path.islink(path) and real_path(path) == path
    if written and (not inside or any(part.startswith(".") for part in path.relative_to(folder).parts)):
        raise CatalogError(_NOT_ITS_OWN)
    if not may_read(path):
        raise CatalogError("a rule denies reading it")
    return path
