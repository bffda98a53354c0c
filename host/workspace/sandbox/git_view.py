"""What git sees in the Linux sandbox: hidden files as unchanged, and stand-ins for their stored versions."""

import os
import re
import stat
from functools import cache
from pathlib import Path
from threading import Event

from retinue.system.shortage import if_possible
from retinue.tools import ToolError
from retinue.tools.rules_paths import escaped
from retinue.workspace import wording
from retinue.workspace.git import WorktreeError
from retinue.workspace.repository import Repository, cleaned_configs, repository_of, text_of
from retinue.workspace.sandbox.fence import Fence
from retinue.workspace.sandbox.history import git_of, history_of

_LARGEST_STAND_IN = 2**20
_FILTER = "retinue-hidden"
# It gives what the index has, or git would commit a stand-in. A git that prints the text gets the stand-in.
_AS_IN_INDEX = (
    r"tr '\0' ' ' < /proc/$PPID/cmdline | grep -qE '^\S+ (-[Cc] \S+ |-\S+ )*(diff|blame|annotate)'"
    " || export GIT_NO_REPLACE_OBJECTS=1; git cat-file blob :0:%f 2>/dev/null || cat"
)
_RESTORES = re.compile(r"\bgit .*(stash|reset|checkout|restore|switch|merge|rebase)")
_REPLACEMENTS = "refs/worktree/retinue-hidden"  # `git gc` never packs such refs, so they cannot last


def stand_in(path: str, file: Path) -> Path:
    """Writes `file` with the size and mode of the hidden one, or git would report a change."""
    status = os.stat(path)
    size = min(status.st_size, _LARGEST_STAND_IN)
    file.write_bytes(wording.STAND_IN.encode().ljust(size, b"\n")[:size])
    file.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRUSR)
    return file


def refreshing(command: str, fence: Fence) -> str:
    """Has the index refreshed first if need be, or git would try to restore hidden files, and fail."""
    is_needed = _RESTORES.search(command) and any(map(fence.is_writable, fence.hidden))
    return f"git update-index -q --refresh &>/dev/null; {command}" if is_needed else command


def git_view(
    fence: Fence, scratch: Path, variables: dict[str, str], command: str, stop: Event
) -> dict[str, Path]:
    """Gives, by path, the files and folders in `scratch` that take its place. It adds to `variables`."""
    hidden: dict[Repository, list[str]] = {fence.repository: []} if fence.repository else {}
    repository_at = cache(lambda folder: repository_of(Path(folder)))
    for path in filter(fence.is_writable, fence.hidden):
        if repository := repository_at(os.path.dirname(path)):
            hidden.setdefault(repository, []).append(path.removeprefix(f"{repository.top}/"))
    texts, view = cleaned_configs(fence.repository), dict[str, Path]()
    for number, (repository, names) in enumerate(hidden.items()):
        texts |= _marked_as_hidden(repository, names)
        if "git" in command and (repository.own / "HEAD").is_file():
            try:
                # Otherwise git may not enter a hidden folder, and leaves it alone.
                if fence.overrides_modes or _RESTORES.search(command):
                    view |= _committed_files(repository, names, fence, scratch / f"files-{number}", stop)
                view |= _replacements(repository, fence, scratch / f"refs-{number}", variables, stop)
            except (WorktreeError, OSError) as error:
                raise ToolError(wording.HISTORY_UNREADABLE.format(error)) from None
    for number, path in enumerate(texts.keys() - fence.hidden):
        view[path] = scratch / f"git-{number}"
        view[path].write_bytes(os.fsencode(texts[path]))
    if any(hidden.values()):
        count = int(variables.get("GIT_CONFIG_COUNT") or 0)
        variables["GIT_CONFIG_COUNT"] = str(count + 1)
        variables[f"GIT_CONFIG_KEY_{count}"] = f"filter.{_FILTER}.clean"
        variables[f"GIT_CONFIG_VALUE_{count}"] = _AS_IN_INDEX
    return view


def _marked_as_hidden(repository: Repository, names: list[str]) -> dict[str, str]:
    """Gives, by path, the texts that have git ignore these names, filter them and show no difference."""
    listed = ["/" + re.sub(r"\s", "?", escaped(name)) for name in names]
    attributes = [f"{each}{below} filter={_FILTER} -diff" for each in listed for below in ("", "/**")]
    added = {repository.shared / "info/exclude": listed, repository.shared / "info/attributes": attributes}
    places = (file for file in added if names and _make_place(file, is_folder=False))
    return {str(file): "\n".join([text_of(file), *added[file], ""]) for file in places}


def _committed_files(
    repository: Repository, names: list[str], fence: Fence, copy: Path, stop: Event
) -> dict[str, Path]:
    """Copies hidden folders with stand-ins for what is committed, which git would take for deleted."""
    top = repository.top
    folders = [
        name for name in names if os.path.isdir(top / name) and not fence.holds_writable(str(top / name))
    ]
    wanted = (f":(literal){name}" for name in folders)
    files = git_of(repository, "ls-files", "-z", "--", *wanted, stop=stop).split("\0")[:-1] if folders else []
    # A command can write any path into the index, and a link would lead the copy astray.
    files = [name for name in files if os.path.isfile(top / name) and (top / name).resolve() == top / name]
    for name in files:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        stand_in(str(top / name), copy / name)
    return {str(top / name): copy / name for name in folders if (copy / name).is_dir()}


def _replacements(
    repository: Repository, fence: Fence, refs: Path, variables: dict[str, str], stop: Event
) -> dict[str, Path]:
    """Writes a ref in `refs` for each stored version of a denied file, and says where git must find them."""
    if not fence.denied or not (blobs := history_of(repository, fence.denied).denied_blobs(stop)):
        return {}
    substitute = git_of(repository, "hash-object", "-w", "--stdin", given=f"{wording.STAND_IN}\n", stop=stop)
    refs.mkdir()
    for blob in blobs - {substitute}:
        (refs / blob).write_text(f"{substitute}\n")
    variables["GIT_REPLACE_REF_BASE"] = f"{_REPLACEMENTS}/"
    places = {repository.own / _REPLACEMENTS, repository.shared / _REPLACEMENTS}
    return {str(place): refs for place in places if _make_place(place, is_folder=True)}


def _make_place(path: Path, *, is_folder: bool) -> bool:
    """Makes something for a mount to cover, unless a command has made the path a link."""
    with if_possible():
        if path.resolve() == path:
            (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch()
            return True
    return False
