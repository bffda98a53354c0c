"""`/name arguments`: a prompt that stands for a file. Expanding one runs nothing and grants nothing."""

import difflib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from retinue.catalog import lists, wording
from retinue.catalog.files import MAX_FILE_BYTES, CatalogError, markdown_files, printable_path
from retinue.catalog.keys import canonical
from retinue.catalog.skills import Shelf, log_problem

MAX_EXPANDED_CHARACTERS = 16 * MAX_FILE_BYTES

_CALL = re.compile(r"\s*+/(?P<name>[\w.:-]{1,256}+)(?:\s++(?P<arguments>.*))?", re.DOTALL)
_PLACEHOLDER = re.compile(
    r"\$(?:ARGUMENTS\[(?P<index>\d{1,3})\]|(?P<digit>\d)(?![.,]?\d)|(?P<name>[A-Za-z_]\w*))"
)
_COUNTS_FROM_ZERO = re.compile(r"\$0(?![.,]?\d)|\$ARGUMENTS\[")
_SHELL = re.compile(r"(?<![^\s(])!`(?P<line>[^`\n]++)`|^```![ \t]*+$", re.MULTILINE)
_FILE = re.compile(r"(?<!\S)@[\w$.~/]")
_NOT_APPLIED = ("allowed-tools", "disallowed-tools", "hooks", "model", "context", "agent")


def expand_command(prompt: str, shelves: Sequence[Shelf]) -> str:
    call = _CALL.fullmatch(prompt)
    if call is None or (found := _find(call["name"].lower(), shelves)) is None:
        return prompt
    shelf, file = found
    fields, text = shelf.read(file)
    if lists.flag(fields.get("userinvocable", "")) is False:
        return prompt
    if not text:
        raise CatalogError(f"{printable_path(file)}: the command has no text")
    if unused := [key for key in _NOT_APPLIED if canonical(key) in fields]:
        logger.warning(
            "/{} runs under your own rules and model, without its {}", call["name"], ", ".join(unused)
        )
    notes = [
        wording.RUN_COMMANDS if _SHELL.search(text) else "",
        wording.READ_FILES if _FILE.search(text) else "",
        wording.skill_folder(printable_path(file.parent)) if file.name.lower() == "skill.md" else "",
    ]
    text = _SHELL.sub(lambda shell: wording.output_of(shell["line"]), text)
    names = " ".join(lists.items(fields.get("arguments", ""))).split()
    return "\n\n".join(filter(None, [with_arguments(text, (call["arguments"] or "").strip(), names), *notes]))


def with_arguments(text: str, arguments: str, names: Sequence[str] = ()) -> str:
    """In one pass, so that an argument is never taken for a placeholder."""
    placeholders = list(_PLACEHOLDER.finditer(text))
    if len(arguments) * len(placeholders) > MAX_EXPANDED_CHARACTERS:
        raise CatalogError("with these arguments the command is larger than the limit of 16 MiB")
    words = _words(arguments)
    # Claude Code counted `$1` from one, and now counts from zero. Files of both kinds are in use.
    first = 0 if _COUNTS_FROM_ZERO.search(text) else 1

    def value(mark: re.Match[str]) -> str:
        if mark["name"] == "ARGUMENTS":
            return arguments
        if mark["name"]:
            index = names.index(mark["name"]) if mark["name"] in names else -1
        else:
            index = int(mark["index"] or mark["digit"]) - first
        return words[index] if 0 <= index < len(words) else mark[0]

    filled = _PLACEHOLDER.sub(value, text)
    return wording.with_arguments(text, arguments) if arguments and filled == text else filled


def _words(arguments: str) -> list[str]:
    lexer = shlex.shlex(arguments, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        return list(lexer)
    except ValueError:  # an apostrophe in prose
        return arguments.split()


def _find(name: str, shelves: Sequence[Shelf]) -> tuple[Shelf, Path] | None:
    """By its full name, or else by an end of it that only one has."""
    known: dict[str, tuple[Shelf, Path]] = {}
    for shelf in shelves:
        files = list(shelf.skill_files())
        for place in shelf.commands:
            for file in markdown_files(place, log_problem):
                steps = file.with_suffix("").parts[len(place.parts) :] or (file.stem,)
                files.append((printable_path(":".join(steps)), file))
        for own_name, file in files:
            known.setdefault(shelf.full_name(own_name).lower(), (shelf, file))
    matches = [name] if name in known else [full for full in known if full.endswith(f":{name}")]
    if len(matches) > 1:
        raise CatalogError(f"/{name} could mean {' or '.join(f'/{full}' for full in matches[:10])}")
    if not matches and not os.path.lexists(f"/{name}"):
        close = difflib.get_close_matches(name, [full.rpartition(":")[2] for full in known], n=1)
        hint = f" Did you mean /{close[0]}?" if close else ""
        logger.warning("There is no command /{}, so the prompt goes as it is.{}", name, hint)
    return known[matches[0]] if matches else None
