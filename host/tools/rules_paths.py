"""Paths in rules: gitignore patterns, from the folder that their first characters choose."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from retinue.tools.rules_syntax import Rule

_WILD = re.compile(r"[*?\[\\]")


def path_allowed(rules: Iterable[Rule], real: str, root: str) -> bool:
    return any(_matcher(rule, root, restricts=False)(real) for rule in rules)


def path_restricted(rules: Iterable[Rule], path: str, root: str) -> bool:
    """Whether a rule restricts the path. Letter case does not count, as on some file systems."""
    return any(_matcher(rule, root, restricts=True)(path) for rule in rules)


def restricted_patterns(rule: Rule, root: str) -> Iterator[str]:
    written = rule.argument or ""
    yield from _patterns(rule, written, root, restricts=True)
    if "[" in written and "\\" not in written:  # whoever denies `app/[id]/key` means the folder of that name
        yield from _patterns(rule, written.replace("[", "\\["), root, restricts=True)


def escaped(path: str) -> str:
    """Gives the glob pattern that matches only this path."""
    return _WILD.sub(r"\\\g<0>", path)


def expression_of(patterns: Iterable[str], *, any_case: bool = True) -> str:
    """Gives a regular expression for what any of the glob patterns matches, and all that lies under it."""
    if not (with_contents := sorted({each + below for each in patterns for below in ("", "/**")})):
        return "(?!)"
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | (glob.IGNORECASE if any_case else 0)
    return "|".join(glob.translate(with_contents, flags=flags, limit=0)[0])


@lru_cache(maxsize=4096)
def matcher_of(patterns: frozenset[str], *, any_case: bool = True) -> Callable[[str], bool]:
    expression = re.compile(expression_of(patterns, any_case=any_case))
    return lambda path: bool(expression.match(path))


@lru_cache(maxsize=4096)
def _matcher(rule: Rule, root: str, *, restricts: bool) -> Callable[[str], bool]:
    if restricts:
        return matcher_of(frozenset(restricted_patterns(rule, root)))
    return matcher_of(frozenset(_patterns(rule, rule.argument or "", root, restricts)), any_case=False)


def follow_links_afresh() -> None:
    """Call this once for each tool call. A link that a rule names may since have been made or moved."""
    _matcher.cache_clear()


def _patterns(rule: Rule, written: str, root: str, restricts: bool) -> Iterator[str]:
    """Gives a rule's absolute glob patterns. `root` may be a worktree's copy of the rule's own root."""
    home = os.path.realpath(rule.root or root)
    project = os.path.realpath(rule.project or home)
    if written.startswith("//"):
        starts, pattern = ["/"], written
    elif written == "~" or written.startswith("~/"):
        starts, pattern = [os.path.realpath(Path.home())], written[1:]
    elif written.startswith("/"):
        # People write `/etc/passwd` for `//etc/passwd`, and a restriction must not miss for that.
        starts, pattern = [project, "/"] if restricts else [project], written
    else:
        starts = [home, project] if restricts else [home]
        name = (written.removesuffix("/**") if restricts else written).rstrip("/")
        is_name = "/" not in name and name not in (".", "..")
        pattern = f"**/{written}" if is_name else written
    pattern = pattern.strip("/")
    if restricts:  # a folder is kept from sight along with all that it holds
        pattern = pattern.removesuffix("/**")
    wild = _WILD.search(pattern)
    cut = pattern.rfind("/", 0, wild.start()) + 1 if wild else len(pattern)
    project_copy = os.path.normpath(os.path.join(root, os.path.relpath(project, home)))
    for start in starts:
        folder = os.path.normpath(os.path.join(start, pattern[:cut]))
        if start == "/" and not restricts:
            folder = os.path.realpath(folder)
        folders = {folder}
        for original, copy in ((home, root), (project, project_copy)):
            if Path(folder).is_relative_to(original):
                folders.add(os.path.normpath(os.path.join(copy, os.path.relpath(folder, original))))
        if restricts:  # what a link leads to is restricted with it
            folders |= {os.path.realpath(each) for each in folders}
        for each in folders:
            fixed = escaped(each.rstrip("/"))
            yield f"{fixed}/{pattern[cut:]}" if wild else fixed
