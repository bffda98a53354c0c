"""Paths in rules: gitignore patterns, from the folder that their first characters choose."""

import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

from retinue.tools.rules_syntax import Rule

_WILD = re.compile(r"[*?\[\\]")


def path_allowed(rule: Rule, real: str, root: str) -> bool:
    return _matcher(rule, root, restricts=False)(real)


def path_restricted(rule: Rule, path: str, root: str) -> bool:
    """Letter case does not count, as on some file systems."""
    return _matcher(rule, root, restricts=True)(path)


@lru_cache(maxsize=4096)
def _matcher(rule: Rule, root: str, *, restricts: bool) -> Callable[[str], bool]:
    from wcmatch import glob

    patterns = [each + below for each in set(_patterns(rule, root, restricts)) for below in ("", "/**")]
    flags = glob.GLOBSTAR | glob.DOTGLOB | (glob.IGNORECASE if restricts else 0)
    return glob.compile(patterns, flags=flags).match


def _patterns(rule: Rule, root: str, restricts: bool) -> Iterator[str]:
    """Each starts at the top of the file system. `root` may be a worktree's copy of the rule's own root."""
    written = rule.argument or ""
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
        is_name = "/" not in written.rstrip("/") and written not in (".", "..", "./", "../")
        pattern = f"**/{written}" if is_name else written
    pattern = pattern.strip("/")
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
            fixed = _WILD.sub(r"\\\g<0>", each.rstrip("/"))
            yield f"{fixed}/{pattern[cut:]}" if wild else fixed
