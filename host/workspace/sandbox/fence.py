"""What one command may read and write, worked out afresh from the rules and the files as they now are."""

import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event

from retinue.tools.rules import IN_FORCE
from retinue.tools.sandbox import Sandbox, Shell
from retinue.workspace.checkout import WORKTREES
from retinue.workspace.paths import Bounds
from retinue.workspace.repository import repository_of, text_of
from retinue.workspace.sandbox.survey import ANY_DEPTH, Kind, Scope, reach_of, survey_of

_SET_ASIDE = "~/.retinue/set-aside"
_IN_HOME = """
    .ssh .gnupg .aws .azure .kube .docker .oci .config/gcloud .config/gh .config/hub .config/glab-cli
    .config/op .config/doctl .config/rclone .config/sops .config/anthropic .config/github-copilot
    .config/git/credentials .git-credentials .netrc .npmrc .yarnrc.yml .pypirc .pgpass .my.cnf .s3cfg .boto
    .vault-token .password-store .cargo/credentials .cargo/credentials.toml .gem/credentials
    .m2/settings.xml .gradle/gradle.properties .terraform.d/credentials.tfrc.json .cache/huggingface/token
    .cache/huggingface/stored_tokens .ollama/id_ed25519 .local/share/keyrings .mozilla .config/google-chrome
    .config/chromium Library/Keychains Library/Cookies .bash_history .zsh_history .psql_history
    .codex/auth.json .claude.json .claude/.credentials.json .claude/projects .claude/history.jsonl
    .claude/settings.json .claude/settings.local.json .retinue/sessions .retinue/trusted .retinue/set-aside
    .retinue/settings.json .retinue/settings.local.json
"""
_OF_SYSTEM = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssl/private")
_NAMING_CREDENTIALS = ("KUBECONFIG", "GOOGLE_APPLICATION_CREDENTIALS", "AWS_SHARED_CREDENTIALS_FILE", "NETRC")
# All that `git init`, `git clone` and setting an author write. None of it names a program.
_PLAIN_GIT_CONFIG = re.compile(
    r'(\[\w+( "[\w./-]+")?\]\n|\t(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks'
    r"|precomposeunicode|objectformat|refstorage|name|email|url|fetch|remote|merge) = [^\n\\]*\n)*"
)


class Fence:
    """`hidden` cannot be read, `read_only` cannot be written, and the folders in `pinned` cannot be renamed.

    All are real paths that exist. Where two lists overlap, the deeper path decides.
    """

    def __init__(self, bounds: Bounds, shell: Shell, sandbox: Sandbox, stop: Event) -> None:
        self.root, self.network = str(bounds.root), sandbox.network
        folders = [self.root, *map(str, sandbox.writable)]
        # One that lies in another is writable anyway, and a command could make it a link to anywhere.
        self.writable = _existing(a for a in folders if not any(a.startswith(f"{b}/") for b in folders)) | {
            self.root
        }
        self.repository = repository_of(bounds.root)
        self._scopes: list[Scope] = []
        self._named: dict[str, Kind] = {os.path.join(self.root, path): "frozen" for path in shell.protected}
        self._add_rules(bounds)
        self._add_writable(bounds)
        self._found = self._find(stop, with_caches=True)
        self._links = {path: os.readlink(path) for path in self._found if os.path.islink(path)}
        self._known = {mark for path in self._found for mark in _marks(path)}
        frozen = [path for path, kind in self._found.items() if kind == "frozen"]
        self.hidden = _existing([*self._found.keys() - frozen, *shell.hidden, *_credentials()])
        self.read_only = {path for path in _existing(frozen) if self.is_writable(path)} - self.hidden
        self.pinned = {folder for path in self.hidden | self.read_only for folder in self._anchors(path)}

    def put_right(self, spared: Collection[str]) -> tuple[list[str], str]:
        """Moves away what has appeared at a forbidden path, and gives those paths and where they went.

        A mount can guard only what exists. `spared` is what Retinue itself has written meanwhile.
        """
        place, moved = os.path.join(os.path.expanduser(_SET_ASIDE), secrets.token_hex(4)), []
        for path, kind in sorted(self._find_again().items()):
            is_new = (marks := _marks(path)) and self._known.isdisjoint(marks)
            if is_new and kind != "private" and self.is_writable(path) and not _is_plain_git(Path(path)):
                moved += _set_aside(path, place, spared)
        for link, target in self._links.items():
            with suppress(OSError):
                os.symlink(target, link)  # it fails unless the link is gone
        return moved, place

    def _add_rules(self, bounds: Bounds) -> None:
        denied, frozen = (
            {pattern for rules in IN_FORCE.get() for pattern in rules.guarded_paths(tool, self.root)}
            for tool in ("read_file", "edit_file")
        )
        if denied:  # other agents' checkouts have copies of what is denied
            self._named[os.path.expanduser(WORKTREES)] = "private"
        searches: dict[str, dict[str, int]] = {self.root: {}}
        for pattern in (*frozen - denied, *denied):
            start, depth = reach_of(pattern)
            if depth is None:
                kind: Kind = "denied" if pattern in denied else "frozen"
                self._named[start] = kind
                if is_within(self.root, start):  # or the root, being deeper, would decide
                    self._named[self.root] = kind
            elif start == "/" and depth == ANY_DEPTH:  # the whole machine cannot be searched for each command
                for top in (self.root, os.path.realpath(Path.home())):
                    searches.setdefault(top, {})[pattern] = depth
            elif pattern in denied or self._could_write(start):
                searches.setdefault(start, {})[pattern] = depth
        for top, depths in searches.items():
            scope = Scope(
                top, max(depths.values(), default=0), frozenset(denied & depths.keys()), frozenset(depths)
            )
            if top == self.root:
                scope = scope._replace(depth=ANY_DEPTH, label="", is_private=bounds.hidden)
            self._scopes.append(scope)

    def _add_writable(self, bounds: Bounds) -> None:
        nothing = frozenset[str]()
        self._scopes += [Scope(top, 1, nothing, nothing, "") for top in self.writable - {self.root}]
        repository = self.repository
        # A home folder that is kept in git does not make everything under it one project.
        if repository is None or Path.home().resolve() == repository.top != bounds.root:
            return
        folders = {str(repository.shared), str(repository.own)}
        self.writable |= folders
        self._scopes += [Scope(top, ANY_DEPTH, nothing, nothing, ".git") for top in folders]
        others = ("worktrees",) if repository.own == repository.shared else ("worktrees", "HEAD", "index")
        self._named |= {
            str(repository.shared / name): "frozen" for name in others if (repository.shared / name).exists()
        }

    def _find(self, stop: Event, *, with_caches: bool) -> dict[str, Kind]:
        found = {path: kind for path, kind in self._named.items() if os.path.lexists(path)}
        for scope in self._scopes:
            for path, kind in survey_of(scope).run(stop, with_caches=with_caches).items():
                if found.get(path, "frozen") == "frozen":  # the stricter of two kinds holds
                    found[path] = kind
        return found

    def _find_again(self) -> dict[str, Kind]:
        """A command may have locked a folder, to keep what it made there from being found."""
        found = self._find(Event(), with_caches=False)
        new = (path for path in found.keys() - self._found.keys() if found[path] == "private")
        locked = [path for path in new if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK)]
        for path in locked:
            with suppress(OSError):
                os.chmod(path, os.stat(path).st_mode | 0o500)
        return self._find_again() if any(os.access(path, os.R_OK | os.X_OK) for path in locked) else found

    def is_writable(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.writable)

    def _could_write(self, path: str) -> bool:
        return self.is_writable(path) or any(is_within(folder, path) for folder in self.writable)

    def _anchors(self, path: str) -> Iterator[str]:
        """The folders above a path under whose new name the next command would find it unguarded."""
        surveys = [survey_of(scope) for scope in self._scopes if is_within(path, scope.top)]
        folder = os.path.dirname(path)
        while self.is_writable(folder) and folder not in self.writable:
            renamed = os.path.join(os.path.dirname(folder), "renamed", os.path.relpath(path, folder))
            kinds = {survey.kind_of(renamed) for survey in surveys}
            if not ("denied" in kinds or ("frozen" in kinds and path not in self.hidden)):
                yield folder
            folder = os.path.dirname(folder)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _existing(paths: Collection[str] | Iterator[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths if os.path.exists(path)}


def _credentials() -> list[str]:
    home = os.path.expanduser("~")
    named = (path for name in _NAMING_CREDENTIALS for path in os.environ.get(name, "").split(os.pathsep))
    return [
        *(os.path.join(home, name) for name in _IN_HOME.split()),
        *_OF_SYSTEM,
        *filter(os.path.isfile, named),
    ]


def _marks(path: str) -> list[tuple[int, int, str]]:
    """By the first a file is known after its folder has moved, and by the second after an editor's save."""
    try:
        own, parent = os.stat(path), os.stat(os.path.dirname(path))
    except OSError:
        return []
    name = os.path.basename(path) + (os.readlink(path) if os.path.islink(path) else "")
    return [(own.st_dev, own.st_ino, ""), (parent.st_dev, parent.st_ino, name)]


def _is_plain_git(path: Path) -> bool:
    """Whether it is part of a new repository that would run nothing."""
    if path.parent.name != ".git" or path.is_symlink():
        return False
    with suppress(OSError):
        if path.name == "hooks":
            return all(hook.suffix == ".sample" for hook in path.iterdir())
        return (
            path.name == "config"
            and path.stat().st_size < 4096
            and bool(_PLAIN_GIT_CONFIG.fullmatch(text_of(path)))
        )
    return False


def _set_aside(path: str, place: str, spared: Collection[str]) -> list[str]:
    """Nothing is deleted, since a person may have made the file while the command ran."""
    if not os.path.lexists(path) or any(is_within(path, each) for each in spared):
        return []
    if any(is_within(each, path) and os.path.lexists(each) for each in spared) and not os.path.islink(path):
        return [
            each for name in os.listdir(path) for each in _set_aside(os.path.join(path, name), place, spared)
        ]
    os.makedirs(place, mode=0o700, exist_ok=True)
    os.makedirs(place + os.path.dirname(path), exist_ok=True)
    for each in (os.path.dirname(path), path):  # the command may have taken away the right to move it
        if not (os.access(each, os.W_OK) or os.path.islink(each)):
            os.chmod(each, os.stat(each).st_mode | 0o700)
    shutil.move(path, place + path)
    return [path]
