"""Skills: instructions that an agent is given before its task, or that a model asks for."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from loguru import logger

from retinue.catalog import frontmatter, lists, wording
from retinue.catalog.agent import Agent
from retinue.catalog.files import (
    CatalogError,
    entry_named,
    list_folder,
    printable_path,
    read_named,
    real_path,
)
from retinue.catalog.keys import Data
from retinue.catalog.plugins import Plugin


class Skill(msgspec.Struct, frozen=True, kw_only=True):
    """`text` is the skill's instructions, without its frontmatter."""

    name: str
    file: Path
    text: str
    description: str = ""


class Shelf(NamedTuple):
    """Where skills and commands are: beside an agents folder, or in a plugin."""

    skills: tuple[Path, ...]
    commands: tuple[Path, ...]
    plugin: Plugin | None = None

    def full_name(self, name: str) -> str:
        return f"{self.plugin.name}:{name}" if self.plugin else name

    def skill_files(self) -> Iterator[tuple[str, Path]]:
        """Names come from listings and are never joined to a path, so none can leave its folder."""
        for place in filter(os.path.isdir, self.skills):
            # A manifest may name one skill's own folder.
            is_skill = self.plugin and place.name != "skills" and os.path.lexists(place / "SKILL.md")
            for folder in [place] if is_skill else list_folder(place, log_problem)[1]:
                try:
                    if file := entry_named(folder, "SKILL.md"):
                        yield printable_path(folder.name), file
                except CatalogError as error:
                    logger.warning("A skill is left out: {}", error)

    def read(self, file: Path) -> tuple[Mapping[str, Data], str]:
        """The fields and the instructions of a skill or a command."""
        if real_path(file).suffix.lower() != ".md":  # a project's link to a key file must not reach a model
            raise CatalogError(f"{printable_path(file)}: it is a link to a file that is not Markdown")
        fields, text = frontmatter.read_optional(read_named(file))
        text = text.replace("${CLAUDE_SKILL_DIR}", printable_path(file.parent))
        return fields, self.plugin.fill_in(text) if self.plugin else text


def log_problem(path: Path, reason: str) -> None:
    logger.warning("{} is left out: {}", printable_path(path), reason)


def load_skill(name: str, agent: Agent, shelves: Sequence[Shelf]) -> Skill:
    plugin_name, _, bare_name = name.rpartition(":")
    if plugin_name:
        shelves = [shelf for shelf in shelves if shelf.plugin and shelf.plugin.name == plugin_name]
    for shelf in sorted(
        shelves, key=lambda shelf: not (shelf.plugin and shelf.plugin.source == agent.source)
    ):
        files = dict(shelf.skill_files())
        any_case = (file for other, file in files.items() if other.lower() == bare_name.lower())
        if file := files.get(bare_name) or next(any_case, None):
            try:
                return _skill(name, file, *shelf.read(file))
            except CatalogError as error:
                raise CatalogError(wording.unreadable_skill(agent.name, str(error))) from error
    raise CatalogError(wording.unknown_skill(agent.name, name))


def list_skills(shelves: Sequence[Shelf]) -> tuple[Skill, ...]:
    found: dict[str, Skill | None] = {}
    for shelf in shelves:
        for bare_name, file in shelf.skill_files():
            name = shelf.full_name(bare_name)
            try:
                fields, text = shelf.read(file)
            except CatalogError as error:
                logger.warning("A skill is left out: {}", error)
                continue
            for_people = lists.flag(fields.get("disablemodelinvocation", ""))
            found.setdefault(name, None if for_people or not text else _skill(name, file, fields, text))
    return tuple(filter(None, found.values()))


def _skill(name: str, file: Path, fields: Mapping[str, Data], text: str) -> Skill:
    description = str(fields.get("description") or text.partition("\n\n")[0])
    return Skill(name=name, file=file, text=text, description=description.strip())
