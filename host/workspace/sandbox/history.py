"""Finds the versions of denied files that git has stored, since no mount can hide one inside a pack."""

import os
import re
from functools import lru_cache
from threading import Event

from retinue.tools.rules_paths import matcher_of
from retinue.workspace.git import git
from retinue.workspace.repository import Repository

# A blob and its path, as both `diff-tree -z` and `ls-files -z --stage` print them.
_ENTRY = re.compile(r"([0-9a-f]{40,64}) \w+[\0\t]([^\0]*)\0")
_EVERY_COMMIT = ("rev-list", "--all", "--reflog", "--ignore-missing", "--stdin")
_CHANGES = ("diff-tree", "--stdin", "-r", "-c", "--raw", "--root", "--no-commit-id", "--no-abbrev", "-z")


class History:
    """A search that reads only the commits since it last looked, unless those touch a denied file."""

    def __init__(self, repository: Repository, denied: frozenset[str]) -> None:
        self._repository, self._is_denied = repository, lru_cache(2**16)(matcher_of(denied))
        self._stamp: object = None
        self._tips: list[str] = []
        self._denied, self._public = set[str](), set[str]()

    def denied_blobs(self, stop: Event) -> set[str]:
        """Finds the blobs that only denied paths have had. What was once in plain sight is no secret."""
        with os.scandir(self._repository.shared / "objects") as folders:
            stamp = {each.name: each.stat().st_ctime_ns for each in folders}
        if stamp != self._stamp:
            tips = git_of(self._repository, *_EVERY_COMMIT, "--no-walk", stop=stop).split()
            denied, public = self._blobs(stop, self._tips)
            if self._tips and not denied <= self._denied:
                denied, public = self._blobs(stop, [])
            self._denied |= denied
            self._public |= public & self._denied
            self._stamp, self._tips = stamp, tips
        return self._denied - self._public

    def _blobs(self, stop: Event, seen: list[str]) -> tuple[set[str], set[str]]:
        """Gives the blobs at denied paths and at others, in the index and in the commits not `seen`."""
        commits = git_of(
            self._repository, *_EVERY_COMMIT, given="".join(f"^{tip}\n" for tip in seen), stop=stop
        )
        listed = git_of(self._repository, "ls-files", "-z", "--stage", stop=stop)
        listed += git_of(self._repository, *_CHANGES, given=f"{commits}\n", stop=stop) if commits else ""
        denied, public = set[str](), set[str]()
        for blob, path in _ENTRY.findall(listed):
            if blob.strip("0"):  # zeros stand for a deletion
                (denied if self._is_denied(f"{self._repository.top}/{path}") else public).add(blob)
        return denied, public


def git_of(repository: Repository, *arguments: str, given: str = "", stop: Event) -> str:
    options = ("--no-replace-objects", "--git-dir", str(repository.own), "--work-tree", str(repository.top))
    return git(str(repository.top), *arguments, options=options, given=given, stop=stop)


history_of = lru_cache(maxsize=64)(History)
