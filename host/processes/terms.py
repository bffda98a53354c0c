"""What one sandboxed command may not write."""

import os
import re
import stat
from typing import NamedTuple

# How strictly a path is guarded: not at all, for its name, or by the rules against writing or reading.
FREE, PROTECTED, FROZEN, HIDDEN = range(4)


class Terms(NamedTuple):
    """All paths are real, and those in `named` and `links` are casefolded."""

    # By writable folder: the label that replaces it when names are matched, and how deep a match counts.
    tops: dict[str, tuple[str, int]]
    protected: str  # a regular expression for those names
    patterns: list[tuple[str, int]]  # regular expressions for whole paths, and how strictly each is guarded
    named: dict[str, int]  # the same for single paths, with all that they hold
    links: list[str]  # a link at one of these decides where a guarded path leads
    packages: list[str]  # folders of installed packages, from which protected names may be removed
    overrides_modes: bool = False

    def top_of(self, path: str) -> str:
        """Gives the nearest writable folder that holds the path, or "" if none does."""
        return max((top for top in self.tops if is_within(path, top)), key=len, default="")

    def level(self, path: str, mode: int) -> int:
        """Says how strictly a file of this mode is guarded at this path."""
        if not (top := self.top_of(path)):
            return FREE
        if path.lower().endswith("/.git") and not stat.S_ISDIR(mode):
            path += "/config"  # a `.git` that is no folder could point git at any configuration
        levels = [level for pattern, level in self.patterns if re.match(pattern, path)]
        if stat.S_ISLNK(mode) and path.casefold() in self.links:
            levels.append(FROZEN)
        label, depth = self.tops[top]
        name = label + path.removeprefix(top)
        if (found := re.search(self.protected, name)) and name.count("/", 0, found.start()) <= depth:
            levels.append(PROTECTED)
        while len(path) >= len(top) and path != "/":
            levels.append(self.named.get(path.casefold(), FREE))
            path = os.path.dirname(path)
        return max(levels, default=FREE)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
