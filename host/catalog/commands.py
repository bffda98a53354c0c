"""`/name arguments`: a prompt that stands for a file. Expanding one runs nothing and grants nothing."""

import difflib
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from loguru import logger
from msgspec.structs import replace

from retinue.catalog.fields import flag, items
from retinue.catalog.files import MAX_FILE_BYTES, CatalogError, markdown_files, printable_path
from retinue.catalog.skills import Skill, SkillSource, log_problem, warn_of_unapplied, where_its_files_are

MAX_EXPANDED_CHARACTERS = 16 * MAX_FILE_BYTES

_CALL = re.compile(r"\s*+/(?P<name>[\w.:-]{1,256}+)(?:\s++(?P<arguments>.*))?", re.DOTALL)
_PLACEHOLDER = re.compile(
    r"(?P<escape>(?<!\\)\\)?"
    r"\$(?:ARGUMENTS\[(?P<index>\d{1,3})\]|(?P<digit>\d)(?![.,]?\d)|(?P<amount>\d)|(?P<name>[A-Za-z_]\w*))"
)
_SHELL = re.compile(r"(?<![^\s(])!`(?P<line>[^`\n]++)`|^```![ \t]*+$", re.MULTILINE)
_FILE = re.compile(r"(?<!\S)@[\w$.~/]")
_RUN_COMMANDS = (
    "The commands marked as `output of` above have not been run. Run them first, and use what they print. "
    "If you may not run one, go on without it."
)


def read_command(prompt: str, skill_sources: Sequence[SkillSource], bind: Mapping[str, str]) -> Skill | None:
    """Reads the command or skill that a prompt calls, and fills the arguments into its text."""
    call = _CALL.fullmatch(prompt)
    if call is None or (found := _find(call["name"].lower(), skill_sources)) is None:
        return None
    source, file = found
    skill, fields = source.read(call["name"], file, bind)
    if flag(fields.text("userinvocable")) is False:
        return None
    if not (text := skill.text):
        raise CatalogError(f"{printable_path(file)}: the command has no text")
    warn_of_unapplied(skill)
    notes = [
        _RUN_COMMANDS if _SHELL.search(text) else "",
        "Where an @ above names a file, read that file first." if _FILE.search(text) else "",
        where_its_files_are(skill) if file.name.lower() == "skill.md" else "",
    ]
    text = _SHELL.sub(
        lambda shell: f"[output of `{shell['line']}`]" if shell["line"] else "[output of this script]\n```sh",
        text,
    )
    names = " ".join(items(fields.text("arguments"))).split()
    text = with_arguments(text, (call["arguments"] or "").strip(), names)
    return replace(skill, text="\n\n".join(filter(None, [text, *notes])))


def with_arguments(text: str, arguments: str, names: Sequence[str] = ()) -> str:
    """Fills the arguments in. It takes one pass, so that none is taken for a placeholder."""
    placeholders = list(_PLACEHOLDER.finditer(text))
    if len(arguments) * len(placeholders) > MAX_EXPANDED_CHARACTERS:
        raise CatalogError("with these arguments the command is larger than the limit of 16 MiB")
    words = _words(arguments)
    # Claude Code counted `$1` from one, and now counts from zero. Files of both kinds are in use.
    live = [mark for mark in placeholders if not mark["escape"]]
    first = 0 if any(mark["index"] or mark["digit"] == "0" for mark in live) else 1

    def value(mark: re.Match[str]) -> str:
        if mark["name"] and mark["name"] not in ("ARGUMENTS", *names):
            return mark[0]
        if mark["escape"] or mark["amount"]:
            return mark[0].removeprefix("\\")
        if mark["name"] == "ARGUMENTS":
            return arguments
        index = names.index(mark["name"]) if mark["name"] else int(mark["index"] or mark["digit"]) - first
        return words[index] if 0 <= index < len(words) else mark[0]

    filled = _PLACEHOLDER.sub(value, text)
    is_placed = any(value(mark) != mark[0] for mark in live)
    return f"{filled}\n\nARGUMENTS: {arguments}" if arguments and not is_placed else filled


def _words(arguments: str) -> list[str]:
    lexer = shlex.shlex(arguments, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        return list(lexer)
    except ValueError:  # an apostrophe in prose
        return arguments.split()


def _find(name: str, skill_sources: Sequence[SkillSource]) -> tuple[SkillSource, Path] | None:
    """Finds a command by its full name, or else by an end of the name that only one command has."""
    known: dict[str, tuple[SkillSource, Path]] = {}
    for source in skill_sources:
        for full_name, file in _commands_on(source):
            known.setdefault(full_name, (source, file))
    matches = [full for full in known if f":{full}".endswith(f":{name}")]
    matches = [full for full in matches if not known[full][0].gives_way] or matches
    matches = [name] if name in matches else matches
    if len(matches) > 1:
        raise CatalogError(f"/{name} could mean {' or '.join(f'/{full}' for full in matches[:10])}")
    if not matches and not os.path.lexists(f"/{name}"):
        close = difflib.get_close_matches(name, [full.rpartition(":")[2] for full in known], n=1)
        hint = f" Did you mean /{close[0]}?" if close else ""
        logger.warning("There is no command /{}, so the prompt goes as it is.{}", name, hint)
    return known[matches[0]] if matches else None


def held_back(skill_sources: Sequence[SkillSource]) -> Iterator[tuple[str, Path]]:
    """Lists the commands and skills of an untrusted project that would take the place of another's."""
    theirs = [each for source in skill_sources if source.gives_way for each in _commands_on(source)]
    others = [
        name
        for source in skill_sources
        if theirs and not source.gives_way
        for name, _ in _commands_on(source)
    ]
    endings = {name.split(":", cuts)[-1] for name in others for cuts in range(name.count(":") + 1)}
    return ((name, file) for name, file in theirs if name in endings)


def _commands_on(source: SkillSource) -> Iterator[tuple[str, Path]]:
    for name, file in source.skill_files():
        yield source.full_name(name).lower(), file
    for place in source.commands:
        for file in markdown_files(place, log_problem):
            steps = file.with_suffix("").parts[len(place.parts) :] or (file.stem,)
            yield source.full_name(printable_path(":".join(steps))).lower(), file
