"""The commands in a line of bash.

tree-sitter finds them, but it does not always read a line as bash does: it takes a newline before a backslash
for a space, for one. So a line counts as plain only if each command is words alone, and nothing but
operators lies between the commands.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_CHARACTERS = 100_000
MAX_COMMANDS = 1000
MAX_NESTING = 8

# In these patterns a NUL stands for a part that is checked by itself.
_WORD = r"""(?!#)(?:[^\s\\'"`$;&|<>()]|\\[^\n\0]|'[^'\0]*+'|"(?:[^"\\`$]|\\[^\n\0]|\$(?=["|\s]))*+")++"""
_WORDS = re.compile(rf"{_WORD}(?:[ \t](?:[ \t]|\\\n)*+{_WORD})*+")
_HARMLESS_REDIRECTION = r"[ \t]++(?:[12]?>&[12]|[12&]?>>?[ \t]*+/dev/null|<[ \t]*+/dev/null)"
_BLANK = r"(?:[ \t\n]|\\\n|(?<![^ \t\n])#[^\n\0]*+\n)*+"
_SEPARATOR = r"(?:[ \t]++(?:\\\n[ \t]*+)*+)?(?:&&|\|[|&]?|[;&\n]|(?<=[ \t])#[^\n\0]*+\n)"
_SEQUENCE = re.compile(rf"{_BLANK}(?:\0(?:{_HARMLESS_REDIRECTION})*+(?:{_SEPARATOR}{_BLANK}|[ \t]*+\Z))++")
_COMMANDS = ("command", "declaration_command", "unset_command")


class Script(NamedTuple):
    """Each command is its words as they are written. If `plain`, the line does nothing but run them."""

    commands: list[list[str]]
    parsed: bool
    plain: bool


def parse(line: str) -> Script:
    from tree_sitter import Parser

    if len(line) > MAX_CHARACTERS or "\0" in line:
        return Script([], parsed=False, plain=False)
    source = line.encode(errors="replace") + b"\n"
    top = Parser(_bash()).parse(source).root_node
    commands: list[list[str]] = []
    plain = parsed = not top.has_error
    pending = [(top, 0, len(source), 0)]
    while pending:
        sequence, start, end, depth = pending.pop()
        found = list(islice(_outermost(sequence, _COMMANDS), MAX_COMMANDS + 1))
        if depth > MAX_NESTING or len(commands) + len(found) > MAX_COMMANDS:
            return Script(commands, parsed=False, plain=False)
        plain &= bool(_SEQUENCE.fullmatch(_without(source, start, end, found)))
        for command in found:
            commands.append(_words(source, command))
            inner = list(_outermost(command, ("command_substitution", "process_substitution")))
            words = _without(source, command.start_byte, command.end_byte, inner)
            plain &= bool(_WORDS.fullmatch(words)) and "\0" not in words.partition(" ")[0]
            # Backticks have rules of their own for backslashes, and `$((` starts arithmetic.
            plain &= all(re.match(rb"\$\([^(]", source[each.start_byte : each.end_byte]) for each in inner)
            pending += [(each, each.start_byte + 2, each.end_byte - 1, depth + 1) for each in inner]
    return Script(commands, parsed, plain)


@cache
def _bash() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def _outermost(top: "Node", kinds: tuple[str, ...]) -> Iterator["Node"]:
    pending = top.children[::-1]
    while pending:
        node = pending.pop()
        if node.type in kinds:
            yield node
        else:
            pending += node.children[::-1]


def _without(source: bytes, start: int, end: int, parts: list["Node"]) -> str:
    edges = [start, *(edge for part in parts for edge in (part.start_byte, part.end_byte)), end]
    kept = (source[left:right] for left, right in zip(edges[::2], edges[1::2], strict=True))
    return b"\0".join(kept).decode(errors="replace")


def _words(source: bytes, command: "Node") -> list[str]:
    """Gives a command's words. Parts that touch are one word to bash."""
    spans: list[list[int]] = []
    for part in command.children:
        if spans and spans[-1][1] == part.start_byte:
            spans[-1][1] = part.end_byte
        else:
            spans.append([part.start_byte, part.end_byte])
    return [source[start:end].decode(errors="replace") for start, end in spans]
