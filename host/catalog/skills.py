"""The skills that an agent is given before its task."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from retinue.catalog import frontmatter, wording
from retinue.catalog.agent import Agent
from retinue.catalog.files import CatalogError, entry_named, printable_path, read_text
from retinue.catalog.plugins import Plugin


class Skill(msgspec.Struct, frozen=True, kw_only=True):
    """`text` is the skill's instructions, without its frontmatter."""

    name: str
    file: Path
    text: str


def load_skill(name: str, agent: Agent, roots: Sequence[Path], plugins: Sequence[Plugin]) -> Skill:
    plugin_name, _, bare_name = name.rpartition(":")
    if plugin_name:
        homes = [plugin.folder for plugin in plugins if plugin.name == plugin_name]
    else:
        own = [plugin.folder for plugin in plugins if plugin.source == agent.source]
        homes = [*own, *(root.parent for root in roots), *(plugin.folder for plugin in plugins)]
    for home in homes:
        # The name is compared with a listing and never joined to a path, so it cannot leave the folder.
        folder = entry_named(home / "skills", bare_name)
        if folder and (file := entry_named(folder, "SKILL.md")):
            try:
                text = read_text(file)
            except CatalogError as error:
                raise CatalogError(
                    wording.unreadable_skill(agent.name, printable_path(file), str(error))
                ) from error
            with suppress(CatalogError):  # A skill needs no frontmatter.
                text = frontmatter.split(text)[1]
            return Skill(name=name, file=file, text=text.strip())
    raise CatalogError(wording.unknown_skill(agent.name, name))
