"""The files that grant something or are run later, outside any sandbox. A write to one always asks."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

NAMES = (
    *(".claude", ".retinue", ".mcp.json", ".claude.json"),
    *(".husky", ".githooks", ".pre-commit-config.yaml", ".lefthook", "lefthook.yml", ".lefthook.yml"),
    *("lefthook.yaml", "lefthook-local.yml", ".overcommit.yml", ".simple-git-hooks.json", ".gitconfig"),
    *(".envrc", ".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile"),
    *(".vscode", ".idea", ".devcontainer"),
)
# In a git folder, or in that of one of its submodules.
_OF_GIT = r"\.git/(modules/.+/)?(hooks|config|config\.worktree|commondir|gitdir)"
_PROTECTED = re.compile(
    rf"(\A|/)({'|'.join(map(re.escape, NAMES))}|{_OF_GIT})(/|\Z)", re.IGNORECASE | re.DOTALL
)


def has_protected_name(relative: str) -> bool:
    """For a path from an agent's root, since the root itself may lie in `~/.retinue`."""
    return bool(_PROTECTED.search(relative))


def is_protected(path: str, root: str, further: Iterable[str]) -> bool:
    """Also by way of a link, whichever end of it has the protected name."""
    named, real = os.path.normpath(os.path.join(root, path)), os.path.realpath(os.path.join(root, path))
    if any(has_protected_name(os.path.relpath(each, root)) for each in (named, real)):
        return True
    places = (os.path.join(root, name) for name in (*NAMES, ".git/hooks", *further))
    targets = (os.path.realpath(place) for place in places if os.path.lexists(place) or place in further)
    return any(Path(real.casefold()).is_relative_to(target.casefold()) for target in targets)
