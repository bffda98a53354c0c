"""Skills: instructions that an agent is given before its task, or that a model asks for."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from loguru import logger

from retinue.catalog import frontmatter, tool_names
from retinue.catalog.agent import Agent
from retinue.catalog.fields import Fields, canonical, flag
from retinue.catalog.files import (
    CatalogError,
    entry_named,
    list_folder,
    printable_path,
    read_named,
    real_path,
)
from retinue.catalog.plugins import Plugin
from retinue.protocol.names import AGENT, TASK
from retinue.protocol.records import Narrowed
from retinue.protocol.text import one_line
from retinue.runs.core import current_core
from retinue.system.future import call_on
from retinue.tools.rules_syntax import read_rule

_NOT_APPLIED = ("allowed-tools", "hooks", "model", "context", "agent")


class Skill(msgspec.Struct, frozen=True, kw_only=True):
    """One skill. `text` is its instructions, without the frontmatter.

    `denies` are the rules of its `disallowed-tools`, and `not_applied` its keys that have no effect here.
    """

    name: str
    file: Path
    text: str
    description: str = ""
    denies: tuple[str, ...] = ()
    not_applied: tuple[str, ...] = ()


class SkillSource(NamedTuple):
    """Where skills and commands are: beside an agents folder, or in a plugin.

    One that `gives_way` is an untrusted project's, so what it holds replaces nothing from another source.
    """

    skills: tuple[Path, ...]
    commands: tuple[Path, ...]
    plugin: Plugin | None = None
    gives_way: bool = False

    def full_name(self, name: str) -> str:
        return f"{self.plugin.name}:{name}" if self.plugin else name

    def skill_files(self) -> Iterator[tuple[str, Path]]:
        """Lists the skills. A name comes from a listing, so it can never lead out of its folder."""
        for place in filter(os.path.isdir, self.skills):
            # A manifest may name one skill's own folder.
            is_skill = self.plugin and place.name != "skills" and os.path.lexists(place / "SKILL.md")
            for folder in [place] if is_skill else list_folder(place, log_problem)[1]:
                try:
                    if file := entry_named(folder, "SKILL.md"):
                        yield printable_path(folder.name), file
                except CatalogError as error:
                    logger.warning("A skill is left out: {}", error)

    def read(self, name: str, file: Path, bind: Mapping[str, str]) -> tuple[Skill, Fields]:
        """Reads a skill or a command."""
        if real_path(file).suffix.lower() != ".md":  # a project's link to a key file must not reach a model
            raise CatalogError(f"{printable_path(file)}: it is a link to a file that is not Markdown")
        fields, text = frontmatter.read_optional(read_named(file))
        text = text.replace("${CLAUDE_SKILL_DIR}", printable_path(file.parent))
        text = self.plugin.fill_in(text) if self.plugin else text
        tools = tool_names.read_lists([], fields.all("disallowedtools"), bind)
        # An argument that cannot be read costs its whole tool.
        limited = [rule if read_rule(rule) else rule.partition("(")[0] for rule in tools.never]
        skill = Skill(
            name=name,
            file=file,
            text=text,
            description=fields.text("description") or text.partition("\n\n")[0].strip(),
            denies=(*tools.denied_whole, *limited, *([TASK] if AGENT in tools.denied_whole else [])),
            not_applied=tuple(key for key in _NOT_APPLIED if canonical(key) in fields),
        )
        return skill, fields


def log_problem(path: Path, reason: str) -> None:
    logger.warning("{} is left out: {}", printable_path(path), reason)


def load_skill(name: str, agent: Agent, skill_sources: Sequence[SkillSource]) -> Skill:
    """Finds and reads a skill. It looks in the agent's own plugin first."""
    plugin, _, bare_name = name.rpartition(":")
    sources = [each for each in skill_sources if not plugin or (each.plugin and each.plugin.name == plugin)]
    for source in sorted(sources, key=lambda each: not (each.plugin and each.plugin.source == agent.source)):
        files = dict(source.skill_files())
        any_case = (file for other, file in files.items() if other.lower() == bare_name.lower())
        if file := files.get(bare_name) or next(any_case, None):
            try:
                return source.read(name, file, {})[0]
            except CatalogError as error:
                raise CatalogError(f"Agent {agent.name!r} needs the skill in {error}") from error
    raise CatalogError(
        f"Agent {agent.name!r} needs the skill {one_line(name, 200)!r}, which was not found. "
        "A skill is the file skills/NAME/SKILL.md beside an agents folder or in a plugin."
    )


def list_skills(skill_sources: Sequence[SkillSource], bind: Mapping[str, str]) -> tuple[Skill, ...]:
    found: dict[str, Skill | None] = {}
    kept: set[str] = set()  # the names, without a plugin's prefix, that an untrusted project cannot take
    for source in skill_sources:
        for bare_name, file in source.skill_files():
            if not source.gives_way:
                kept.add(bare_name.lower())
            elif bare_name.lower() in kept:
                continue
            try:
                skill, fields = source.read(source.full_name(bare_name), file, bind)
            except CatalogError as error:
                logger.warning("A skill is left out: {}", error)
                continue
            for_people = flag(fields.text("disablemodelinvocation"))
            found.setdefault(skill.name, None if for_people or not skill.text else skill)
    return tuple(filter(None, found.values()))


def where_its_files_are(skill: Skill) -> str:
    folder = printable_path(skill.file.parent)
    return f"This skill's own files are in {folder}. The skill tool reads one if you give it `file`."


def warn_of_unapplied(skill: Skill) -> None:
    if keys := ", ".join(skill.not_applied):
        logger.warning("/{} runs under your own rules and model, without its {}", skill.name, keys)


def narrow_run(denies: tuple[str, ...]) -> None:
    """Holds the calling run and its descendants to a skill's deny rules. It works from any thread."""
    if denies and (run := current_core()):
        call_on(run.loop, run.record, Narrowed(deny=denies))
