"""The `skill` tool."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from retinue.catalog import wording
from retinue.catalog.commands import with_arguments
from retinue.catalog.files import CatalogError, MayRead, printable_path, read_text, real_path
from retinue.catalog.listing import CHILD_SIZE, listing, search
from retinue.catalog.skills import Skill, narrow_run, warn_of_unapplied
from retinue.tools import ToolError

PAGE_CHARACTERS = 40_000


def skill_tool(
    skills: Sequence[Skill], size: int = CHILD_SIZE, may_read: MayRead = lambda _: True
) -> Callable[..., str]:
    """A function for `Tools`, whose description lists the skills in `size` characters."""
    by_name = {each.name: each for each in skills}
    described = {each.name: each.description for each in skills}

    def skill(
        name: str,
        arguments: str = "",
        file: Annotated[str, Meta(description=wording.SKILL_FILE)] = "",
        offset: Annotated[int, Meta(ge=0, description=wording.SKILL_OFFSET)] = 0,
    ) -> str:
        name = name.strip().removeprefix("/")
        meant = [name] if name in by_name else [full for full in by_name if full.endswith(f":{name}")]
        if len(meant) != 1:
            raise ToolError(wording.no_such_skill(name, search(described, name)))
        chosen = by_name[meant[0]]
        try:
            path = _own_file(chosen, file, may_read)
            text = read_text(path) if file else with_arguments(chosen.text, arguments)
        except CatalogError as error:
            raise ToolError(wording.unreadable_skill_file(file or chosen.name, str(error))) from error
        narrow_run(chosen.denies)
        if not file:
            warn_of_unapplied(chosen)
        end = offset + PAGE_CHARACTERS if file else len(text)
        parts = [text[offset:end], wording.more_from(end) if end < len(text) else ""]
        parts.append("" if file else wording.skill_folder(printable_path(chosen.file.parent)))
        return "\n\n".join(filter(None, parts))

    skill.__doc__ = wording.skill_tool(listing(described, size))
    return skill


def _own_file(skill: Skill, written: str, may_read: MayRead) -> Path:
    folder = real_path(skill.file.parent)
    if "\0" in written:
        raise CatalogError(wording.NOT_THE_SKILLS)
    path = real_path(folder / (written or skill.file.name))
    # At a symlink loop realpath gives up, and may hand back the rest of the path unresolved.
    inside = path.is_relative_to(folder) and not os.path.islink(path) and real_path(path) == path
    if written and (not inside or any(part.startswith(".") for part in path.relative_to(folder).parts)):
        raise CatalogError(wording.NOT_THE_SKILLS)
    if not may_read(path):
        raise CatalogError(wording.READING_DENIED)
    return path
