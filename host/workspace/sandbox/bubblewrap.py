"""The sandbox on Linux: namespaces and mounts, made by bubblewrap."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from retinue.processes.terms import is_within
from retinue.workspace.repository import text_of
from retinue.workspace.sandbox.fence import Fence
from retinue.workspace.sandbox.git_view import stand_in

_EMPTIED = ("/tmp", "/run")  # other programs keep their sockets and scratch files there
_TEMPORARY = "/tmp/private"  # in /tmp itself a program's usual folder may be one that is kept read-only
_KEPT_OF_RUN = ("/run/current-system", "/run/opengl-driver", "/etc/resolv.conf")


def arguments(fence: Fence, scratch: Path, variables: dict[str, str], view: dict[str, Path]) -> list[str]:
    """Gives the words between the launcher and the command. `view` has further files to mount, by place."""
    visible = set(_still_needed(fence, variables))

    def is_seen(path: str) -> bool:
        is_emptied = any(is_within(path, folder) for folder in _EMPTIED)
        return not is_emptied or any(is_within(path, folder) for folder in visible | fence.writable)

    hidden = set(filter(is_seen, fence.hidden | _sockets()))
    folders = set(filter(os.path.isdir, hidden))
    mounts: dict[str, list[str]] = {
        folder: ["--tmpfs", folder] for folder in _EMPTIED if os.path.isdir(folder)
    }
    mounts |= {path: ["--ro-bind", path, path] for path in visible if not _is_under(path, folders)}
    mounts |= {path: ["--bind", path, path] for path in fence.writable}
    guards = {path: ["--ro-bind-try", path, path] for path in fence.read_only}
    mounts.setdefault(_TEMPORARY, ["--dir", _TEMPORARY])
    for number, path in enumerate(hidden - folders):
        guards[path] = ["--ro-bind", str(stand_in(path, scratch / str(number))), path]
    for folder in folders:
        # Git takes the files of an empty folder for deleted, but leaves alone one that it may not enter.
        leads_on = any(is_within(each, folder) for each in fence.writable)
        guards[folder] = ["--perms", "0111" if leads_on else "0000", "--tmpfs", folder]
    guards |= {path: ["--ro-bind", str(view[path]), path] for path in view if is_seen(path)}
    mounts |= {path: mount for path, mount in guards.items() if not _is_out_of_sight(path, folders, fence)}
    packages = fence.repository.top.parent / "node_modules" if fence.repository and folders else None
    if packages and packages.is_symlink() and _is_out_of_sight(str(packages), folders, fence):
        mounts[str(packages)] = ["--symlink", os.readlink(packages), str(packages)]  # worktrees share them
    variables["TMPDIR"] = _TEMPORARY
    words = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    words += [word for path in sorted(mounts) for word in mounts[path]]  # a folder sorts before its contents
    # The gatekeeper refuses writes to the hidden folders that lie in writable ones.
    unguarded = (folder for folder in folders & mounts.keys() if not fence.is_writable(folder))
    words += [word for folder in unguarded for word in ("--remount-ro", folder)]
    if not fence.network:
        words.append("--unshare-net")
    if fence.overrides_modes:
        words += ["--cap-add", "CAP_DAC_OVERRIDE"]
    return [*words, "--chdir", fence.root, "--"]


def _still_needed(fence: Fence, variables: dict[str, str]) -> Iterator[str]:
    """Finds the parts of the emptied folders that hold the project, the home folder or programs."""
    programs = variables.get("PATH", "").split(os.pathsep)
    for place in (*fence.writable, os.path.expanduser("~"), sys.prefix, *programs):
        if place.startswith("/tmp/") and os.path.exists(place):
            yield os.path.realpath(os.path.join("/tmp", Path(place).parts[2]))
    for place in map(os.path.realpath, _KEPT_OF_RUN):
        if place.startswith("/run/") and os.path.exists(place):
            yield place


def _sockets() -> set[str]:
    """Finds the sockets to hide. A read-only mount would not stop a connection to an unsandboxed server."""
    paths = re.findall(r"(?m)^(?:\S+ +){7}(/.*)", text_of(Path("/proc/net/unix")))
    return {
        os.path.realpath(path) for path in set(paths) if os.path.exists(path) and not path.startswith("/dev/")
    }


def _is_under(path: str, folders: Iterable[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)


def _is_out_of_sight(path: str, hidden_folders: set[str], fence: Fence) -> bool:
    """Whether the nearest of the hidden and the writable folders above it is a hidden one."""
    above = (folder for folder in hidden_folders | fence.writable if path.startswith(f"{folder}/"))
    return max(above, key=len, default=None) in hidden_folders
