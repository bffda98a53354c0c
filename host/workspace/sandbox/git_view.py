"""What git sees in the Linux sandbox: hidden files as unchanged, and stand-ins for their stored versions."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Event

from retinue.tools import ToolError
from retinue.workspace import wording
from retinue.workspace.git import WorktreeError, git
from retinue.workspace.repository import Repository, cleaned_configs, repository_of, text_of
from retinue.workspace.sandbox.fence import Fence
from retinue.workspace.sandbox.history import history_of

_FILTER = "retinue-hidden"
# It gives what the index has, or git would commit a stand-in. A git that prints the text gets the stand-in.
_AS_IN_INDEX = (
    r"tr '\0' ' ' < /proc/$PPID/cmdline | grep -qE '^\S+ (-[Cc] \S+ |-\S+ )*(diff|blame|annotate)'"
    " || export GIT_NO_REPLACE_OBJECTS=1; git cat-file blob :0:%f 2>/dev/null || cat"
)
_REPLACEMENTS = "refs/worktree/retinue-hidden"  # `git gc` never packs such refs, so they cannot last


def git_view(
    fence: Fence, scratch: Path, variables: dict[str, str], runs_git: bool, stop: Event
) -> dict[str, Path]:
    """By path, the files and folders in `scratch` that take its place. It adds to `variables`."""
    hidden: dict[Repository, list[str]] = {fence.repository: []} if fence.repository else {}
    repository_at = cache(lambda folder: repository_of(Path(folder)))
    for path in filter(fence.is_writable, fence.hidden):
        if repository := repository_at(os.path.dirname(path)):
            relative = re.sub(r"[\\*?\[]", r"\\\g<0>", path.removeprefix(f"{repository.top}/"))
            hidden.setdefault(repository, []).append("/" + re.sub(r"\s", "?", relative))
    texts, view = cleaned_configs(fence.repository), dict[str, Path]()
    for number, (repository, listed) in enumerate(hidden.items()):
        attributes = [f"{each}{below} filter={_FILTER} -diff" for each in listed for below in ("", "/**")]
        for name, lines in (("info/exclude", listed), ("info/attributes", attributes)):
            if lines and _make_place(file := repository.shared / name, is_folder=False):
                texts[str(file)] = "\n".join([text_of(file), *lines, ""])
        if (
            runs_git
            and fence.denied
            and _replace_blobs(repository, fence, refs := scratch / f"refs-{number}", stop)
        ):
            places = {repository.own / _REPLACEMENTS, repository.shared / _REPLACEMENTS}
            view |= {str(place): refs for place in places if _make_place(place, is_folder=True)}
            variables["GIT_REPLACE_REF_BASE"] = f"{_REPLACEMENTS}/"
    for number, (path, text) in enumerate(texts.items()):
        view[path] = scratch / f"git-{number}"
        view[path].write_bytes(os.fsencode(text))
    if any(hidden.values()):
        count = int(variables.get("GIT_CONFIG_COUNT") or 0)
        variables["GIT_CONFIG_COUNT"] = str(count + 1)
        variables[f"GIT_CONFIG_KEY_{count}"] = f"filter.{_FILTER}.clean"
        variables[f"GIT_CONFIG_VALUE_{count}"] = _AS_IN_INDEX
    return view


def _replace_blobs(repository: Repository, fence: Fence, refs: Path, stop: Event) -> bool:
    """Writes a ref in `refs` for each stored version of a denied file, and says whether there is any."""
    if not (repository.own / "HEAD").is_file():  # git does not take it for a repository
        return False
    try:
        if not (blobs := history_of(repository, fence.denied).denied_blobs(stop)):
            return False
        options, text = ("--git-dir", str(repository.own)), f"{wording.STAND_IN}\n"
        stand_in = git(str(repository.top), "hash-object", "-w", "--stdin", options=options, given=text)
    except (WorktreeError, OSError) as error:
        raise ToolError(wording.HISTORY_UNREADABLE.format(error)) from None
    refs.mkdir()
    for blob in blobs - {stand_in}:
        (refs / blob).write_text(f"{stand_in}\n")
    return True


def _make_place(path: Path, *, is_folder: bool) -> bool:
    """A mount needs something to cover. A command may have linked the path to a hidden file."""
    with suppress(OSError):
        if path.resolve() == path:
            (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch()
            return True
    return False
