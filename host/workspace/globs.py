"""Glob patterns, matched one path segment at a time so that no pattern can backtrack for long."""

import re
from fnmatch import fnmatchcase

from retinue.tools import ToolError
from retinue.workspace import limits, wording

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_WILD = re.compile(r"[*?\[{]")

Rest = tuple[str, ...]


class Glob:
    """What is left to match of a pattern, after the segments that `enter` has been given."""

    def __init__(self, rests: set[Rest]) -> None:
        self._rests = set(rests)
        for rest in rests:
            while len(rest) > 1 and rest[0] == "**":  # it may stand for no folder at all
                rest = rest[1:]
                self._rests.add(rest)

    @classmethod
    def parse(cls, pattern: str) -> "Glob":
        return cls({tuple(s for s in one.split("/") if s not in ("", ".")) for one in _alternatives(pattern)})

    def enter(self, name: str) -> "Glob":
        rests = set()
        for rest in self._rests:
            # A name also matches itself, for folders such as `[id]`.
            if rest and (name == rest[0] or fnmatchcase(name, rest[0])):
                rests.add(rest[1:])
                if rest[0] == "**":
                    rests.add(rest)
        return Glob(rests)

    @property
    def matched(self) -> bool:
        return () in self._rests

    @property
    def goes_deeper(self) -> bool:
        return any(self._rests)


def is_literal(pattern: str) -> bool:
    return not _WILD.search(pattern)


def split_fixed(pattern: str) -> tuple[str, str]:
    """The leading folders that have no wildcard, and the rest."""
    wild = _WILD.search(pattern)
    cut = pattern.rfind("/", 0, wild.start() if wild else len(pattern)) + 1
    return pattern[:cut], pattern[cut:]


def _alternatives(pattern: str) -> list[str]:
    if len(pattern) > limits.GLOB_CHARACTERS:
        raise ToolError(wording.GLOB_TOO_LARGE)
    done: list[str] = []
    pending = [pattern]
    while pending:
        one = pending.pop()
        if braces := _BRACES.search(one):
            pending += [one[: braces.start()] + part + one[braces.end() :] for part in braces[1].split(",")]
        else:
            done.append(one)
        if len(done) + len(pending) > limits.GLOB_ALTERNATIVES:
            raise ToolError(wording.GLOB_TOO_LARGE)
    return done
