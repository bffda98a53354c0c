"""Where a checkout's git folders are, read from its files without starting git."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from retinue.system.shortage import if_possible
from retinue.workspace import limits

_CREDENTIAL = re.compile(r"(?im)^[ \t]*extraheader[ \t]*=.*|(?<=://)([^/\s:@]*:[^/\s@]+|[^/\s:@]{20,})@")
_LONGEST_FILE = 2**20


class Repository(NamedTuple):
    """The git folders of one checkout.

    `own` has the HEAD and index of the checkout at `top`. In a linked worktree it is not `shared`.
    """

    top: Path
    own: Path
    shared: Path


def current_branch(root: str | os.PathLike[str]) -> str | None:
    """Gives the branch that is checked out, or `None` outside a repository or on a detached HEAD."""
    found = _claimed(Path(os.path.abspath(root)))
    head = text_of(found.own / "HEAD").strip() if found else ""
    branch = head.removeprefix("ref: refs/heads/")[: limits.PATH_CHARACTERS].encode(errors="replace").decode()
    # A repository that keeps its refs in a reftable has only the placeholder `.invalid` here.
    return branch if head.startswith("ref: refs/heads/") and branch != ".invalid" else None


def _claimed(folder: Path) -> Repository | None:
    """Gives the repository that the nearest `.git` leads to, without checking that it is true."""
    if not (
        top := next((each for each in (folder, *folder.parents) if os.path.lexists(f"{each}/.git")), None)
    ):
        return None
    own = Path(os.path.realpath(top / (text_of(top / ".git").strip().removeprefix("gitdir: ") or ".git")))
    return Repository(top, own, own)


def repository_of(folder: Path) -> Repository | None:
    """Finds the repository that the sandbox makes writable. A `.git` file needs the other end to agree."""
    if not (found := _claimed(folder)) or (entry := found.top / ".git").is_symlink():
        return None
    if entry.is_dir():
        return found
    top, own, _ = found
    if (
        own.parent.name == "worktrees"
        and Path(os.path.realpath(own / text_of(own / "gitdir").strip())) == entry
    ):
        return Repository(top, own, own.parent.parent)
    is_submodule = any(own.is_relative_to(above / ".git/modules") for above in top.parents)
    return found if is_submodule else None


def run_by_git(root: Path) -> Iterator[str]:
    """Yields the hooks and configuration files that a repository keeps outside its git folder."""
    if (repository := repository_of(root)) is None:
        return
    config = repository.shared / "config"
    yield from _paths_in(config, "hookspath", repository.top)
    yield from _paths_in(config, "path", repository.shared)
    with if_possible(), os.scandir(repository.shared / "hooks") as hooks:
        yield from (os.path.realpath(hook) for hook in hooks if hook.is_symlink())


def cleaned_configs(repository: Repository | None) -> dict[str, str]:
    """Gives, by path, each configuration file that holds credentials, as in CI, without them."""
    files = [Path.home() / ".gitconfig", *([repository.shared / "config"] if repository else [])]
    files += [Path(included) for file in files for included in _paths_in(file, "path", file.parent)]
    return {
        os.path.realpath(file): _CREDENTIAL.sub("", text_of(file)) for file in files if has_credentials(file)
    }


def has_credentials(config: Path) -> bool:
    return bool(_CREDENTIAL.search(text_of(config)))


def _paths_in(config: Path, key: str, start: Path) -> list[str]:
    values = re.findall(rf'(?im)^[ \t]*{key}[ \t]*=[ \t]*"?([^"#;\n]*[^"#;\s])', text_of(config))
    return [os.path.normpath(start / os.path.expanduser(value)) for value in values]


def text_of(file: Path) -> str:
    """Gives a file's text, or nothing for whatever is not a readable file."""
    with if_possible():
        if file.is_file():
            with file.open("rb") as opened:
                return os.fsdecode(opened.read(_LONGEST_FILE)).replace("\0", "")
    return ""
