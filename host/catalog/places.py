"""The folders in which a project and its user keep their set-up."""

import os
from pathlib import Path

from retinue.catalog.files import absolute, real_path


def project_folders(root: Path) -> list[Path]:
    """Lists `root` and each folder above it up to its repository's top. Outside one, it gives only `root`."""
    home = absolute("~")
    folders: list[Path] = []
    for folder in (root, *root.parents):
        # A home folder that is kept in git does not make everything under it one project.
        if folders and folder in (home, real_path(home)):
            break
        folders.append(folder)
        if os.path.lexists(folder / ".git"):
            return folders
    return [root]


def in_project(path: Path, root: Path) -> bool:
    """Whether `path` is in the project of `root`, as it is written or through any link on its way."""
    top = real_path(project_folders(absolute(root))[-1])
    return any(real_path(step).is_relative_to(top) for step in (path, *path.parents))


def is_projects(path: Path, root: Path) -> bool:
    """Whether a checkout could have brought it. The user's own folders stay theirs, also inside a project."""
    return not any(path.is_relative_to(folder) for folder in user_folders()) and in_project(path, root)


def leaves_project(path: Path, root: Path) -> bool:
    """Whether a link of the project's takes `path` out of it. The user's own links do not count."""
    top = real_path(project_folders(absolute(root))[-1])
    return not real_path(path).is_relative_to(top) and is_projects(path, root)


def claude_folder() -> Path:
    return absolute(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude")


def user_folders() -> tuple[Path, Path]:
    return absolute("~/.retinue"), claude_folder()
