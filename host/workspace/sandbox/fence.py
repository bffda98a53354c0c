"""What one command may read and write, worked out afresh from the rules and the files as they now are."""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from threading import Event

from retinue.processes.terms import FROZEN, HIDDEN, Terms, is_within
from retinue.tools.protected import PROTECTED_NAME
from retinue.tools.rules import IN_FORCE
from retinue.tools.rules_paths import expression_of
from retinue.tools.sandbox import Sandbox, Shell
from retinue.workspace.credentials import credentials
from retinue.workspace.git import WORKTREES
from retinue.workspace.paths import Bounds
from retinue.workspace.repository import repository_of
from retinue.workspace.sandbox.survey import ANY_DEPTH, Kind, Scope, reach_of, survey_of

_MOST_STEPS = 4096  # links may form a loop

_expression_of = lru_cache(maxsize=256)(expression_of)


class Fence:
    """The paths that one command's sandbox is built from.

    `hidden` cannot be read, and `read_only` cannot be written. Of two paths, the deeper decides. Those and
    `writable` are real paths that exist. `terms` also guard what does not exist yet.
    """

    def __init__(self, bounds: Bounds, shell: Shell, sandbox: Sandbox, stop: Event) -> None:
        self.root, self.network = str(bounds.root), sandbox.network
        self.repository = repository_of(bounds.root)
        self.denied, self.frozen = (
            frozenset(pattern for rules in IN_FORCE.get() for pattern in rules.guarded_paths(tool, self.root))
            for tool in ("read_file", "edit_file")
        )
        self._found: dict[str, Kind] = {os.path.join(self.root, path): "frozen" for path in shell.protected}
        self._tops = self._find_tops(sandbox)
        self.writable = set(self._tops)
        for scope in self._scopes(bounds):
            for path, kind in survey_of(scope).run(stop).items():
                self._note(path, kind)
        for path in (*shell.hidden, *credentials(self.root)):
            if os.path.lexists(path) or self.is_writable(path):
                self._note(path, "hidden")
        # By path, each place that the kernel passes on its way there.
        self._ways = {path: _way_to(path) for path, kind in self._found.items() if kind != "packages"}
        self.hidden = self._existing("hidden")
        self.read_only = set(filter(self.is_writable, self._existing("frozen"))) - self.hidden
        self.on_the_way = {
            place for way in (*self._ways.values(), *map(_way_to, self._tops)) for place in way
        }
        # Root may work in another user's checkout, as in a container that was lent one.
        self.overrides_modes = os.geteuid() == 0 and os.stat(self.root).st_uid != 0

    def is_writable(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.writable)

    def holds_writable(self, path: str) -> bool:
        return any(is_within(folder, path) for folder in self.writable)

    def guarded(self) -> dict[str, int]:
        """Says how strictly each real path is guarded, whether or not it exists."""
        ends = sorted(
            (HIDDEN if self._found[path] == "hidden" else FROZEN, way[-1]) for path, way in self._ways.items()
        )
        return {path: level for level, path in ends}

    def terms(self) -> Terms:
        patterns = [(_expression_of(self.denied), HIDDEN), (_expression_of(self.frozen), FROZEN)]
        by_name = Terms(self._tops, PROTECTED_NAME.pattern, [], {}, [], [])
        # What is guarded for its name alone keeps that guard when its folder moves, and so need not stay.
        named = {
            p: level for p, level in self.guarded().items() if level == HIDDEN or not by_name.level(p, 0)
        }
        return by_name._replace(
            patterns=patterns,
            named={path.casefold(): level for path, level in named.items()},
            links=[path.casefold() for path in self.on_the_way],
            packages=[path for path, kind in self._found.items() if kind == "packages"],
            overrides_modes=self.overrides_modes,
        )

    def _find_tops(self, sandbox: Sandbox) -> dict[str, tuple[str, int]]:
        """Gives the writable folders, each with the label and depth of its search for protected names."""
        folders = [self.root, *map(str, sandbox.writable)]
        # One that lies in another is writable anyway, and a command could make it a link to anywhere.
        outermost = (a for a in folders if not any(a.startswith(f"{b}/") for b in folders))
        tops = {os.path.realpath(folder): ("", 1) for folder in outermost if os.path.exists(folder)}
        tops[self.root] = ("", ANY_DEPTH)
        repository = self.repository
        # A home folder that is kept in git does not make everything under it one project.
        if repository is None or Path.home().resolve() == repository.top != Path(self.root):
            return tops
        others = ("worktrees",) if repository.own == repository.shared else ("worktrees", "HEAD", "index")
        for name in others:
            self._note(str(repository.shared / name), "frozen")
        return tops | {str(folder): (".git", ANY_DEPTH) for folder in (repository.shared, repository.own)}

    def _scopes(self, bounds: Bounds) -> Iterable[Scope]:
        """Notes each path that the rules name in full, and gives the searches that find the rest."""
        if self.denied:  # other agents' checkouts have copies of what is denied
            self._note(os.path.expanduser(WORKTREES), "hidden")
        searches: dict[str, dict[str, int]] = {self.root: {}}
        for pattern in self.frozen | self.denied:
            start, depth = reach_of(pattern)
            if depth is None:
                kind: Kind = "hidden" if pattern in self.denied else "frozen"
                self._note(start, kind)
                if is_within(self.root, start):  # or the root, being deeper, would decide
                    self._note(self.root, kind)
            elif start == "/" and depth == ANY_DEPTH:  # the whole machine cannot be searched for each command
                for top in (self.root, os.path.realpath(Path.home())):
                    searches.setdefault(top, {})[pattern] = depth
            elif pattern in self.denied or self.is_writable(start) or self.holds_writable(start):
                searches.setdefault(start, {})[pattern] = depth
        for top, depths in searches.items():
            scope = Scope(
                top,
                max(depths.values(), default=0),
                None,
                self.denied.intersection(depths),
                frozenset(depths),
            )
            yield (
                scope._replace(depth=ANY_DEPTH, label="", is_private=bounds.hidden)
                if top == self.root
                else scope
            )
        yield from (
            Scope(top, depth, label) for top, (label, depth) in self._tops.items() if top != self.root
        )

    def _note(self, path: str, kind: Kind) -> None:
        """Notes how a path is guarded. Of two kinds, the stricter holds."""
        if kind == "hidden" or self._found.get(path, "packages") == "packages":
            self._found[path] = kind

    def _existing(self, kind: Kind) -> set[str]:
        ends = (way[-1] for path, way in self._ways.items() if self._found[path] == kind)
        return set(filter(os.path.exists, ends))


def _way_to(path: str) -> list[str]:
    """Lists the real path of each folder and link that leads to an absolute path, and last its own."""
    here, pending, passed = "", path.split("/")[::-1], ["/"]
    while pending and len(passed) < _MOST_STEPS:
        if (name := pending.pop()) not in ("", "."):
            here = here.rpartition("/")[0] if name == ".." else f"{here}/{name}"
            passed.append(here or "/")
            if os.path.islink(here):
                target = os.readlink(here)
                pending += target.split("/")[::-1]
                here = "" if target.startswith("/") else here.rpartition("/")[0]
                passed.append(here or "/")
    return passed
