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
OF_GIT = ("hooks", "config", "config.worktree", "commondir", "gitdir")  # also in a submodule's git folder
_IN_GIT = rf"\.git/(modules/.+/)?({'|'.join(map(re.escape, OF_GIT))})"
# It is searched in a path from an agent's root, since the root itself may lie in `~/.retinue`.
PROTECTED_NAME = re.compile(rf"(?is)(\A|/)({'|'.join(map(re.escape, NAMES))}|{_IN_GIT})(/|\Z)")


def is_protected(path: str, root: str, further: Iterable[str]) -> bool:
    """Whether a path is protected, also by way of a link, whichever end has the protected name."""
    named, real = os.path.normpath(os.path.join(root, path)), os.path.realpath(os.path.join(root, path))
    if any(PROTECTED_NAME.search(os.path.relpath(each, root)) for each in (named, real)):
        return True
    places = (os.path.join(root, name) for name in (*NAMES, ".git/hooks", *further))
    targets = (os.path.realpath(place) for place in places if os.path.lexists(place) or place in further)
    return any(Path(real.casefold()).is_relative_to(target.casefold()) for target in targets)
