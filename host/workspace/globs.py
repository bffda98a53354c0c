"""Glob patterns. wcmatch's do not backtrack, so no pattern can hold up the process."""

import re

from retinue.tools import ToolError
from retinue.workspace import limits, wording

_WILD = re.compile(r"[*?\[{]")


class Glob:
    """Matches paths from the folder where a search starts."""

    def __init__(self, pattern: str) -> None:
        from wcmatch import glob

        if len(pattern) > limits.GLOB_CHARACTERS:
            raise ToolError(wording.GLOB_TOO_LARGE)
        pattern = "/".join(part for part in pattern.split("/") if part not in ("", "."))
        self._fixed = split_fixed(pattern)[0]
        self._depth = None if "**" in pattern else pattern.count("/")
        pattern = pattern.replace("\\", "\\\\")
        either = [pattern, pattern.replace("[", "\\[")]  # a folder may be named `[id]`
        flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB
        try:
            self.matches = glob.compile(either, flags=flags, limit=2 * limits.GLOB_ALTERNATIVES).match
        except Exception as error:
            if type(error).__name__ != "PatternLimitException":  # wcmatch does not export it
                raise
            raise ToolError(wording.GLOB_TOO_LARGE) from None

    def may_match_under(self, folder: str) -> bool:
        on_the_way = f"{folder}/".startswith(self._fixed) or self._fixed.startswith(f"{folder}/")
        return on_the_way and (self._depth is None or folder.count("/") < self._depth)


def is_literal(pattern: str) -> bool:
    return not _WILD.search(pattern)


def split_fixed(pattern: str) -> tuple[str, str]:
    """Splits a pattern into the leading folders that have no wildcard, and the rest."""
    wild = _WILD.search(pattern)
    cut = pattern.rfind("/", 0, wild.start() if wild else len(pattern)) + 1
    return pattern[:cut], pattern[cut:]
