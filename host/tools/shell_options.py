"""What Retinue knows of everyday commands: which only read, and which options make them do more."""

import fnmatch
import functools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from retinue.system.shortage import if_possible

_MOST_PATHS = 2000
_MOST_FOLDERS = 8  # that a line may be in, after its `cd` commands
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_BRACES = re.compile(r"\{.*(,|\.\.)", re.DOTALL)
_WILD = re.compile(r"[*?\[]")
# These print a commit's id or an absolute path, which can be no option.
_HARMLESS_SUBSTITUTION = re.compile(
    r"\$\((pwd|git merge-base [\w@~^./ -]+|git rev-parse (HEAD|--show-toplevel))\)"
)

# By program, the options with which a reading command writes or runs something.
_ACTING = {
    "git": "--output --ext-diff --open-files-in-pager --upload-pack --exec --submodule",
    "find": "-delete -exec -execdir -ok -okdir -fls -fprint -fprint0 -fprintf",
    "fd": "-x -X --exec --exec-batch",
    "rg": "--pre --hostname-bin",
    "ag": "--pager",
    "sed": "-i -I --in-place",
    "sort": "-o --output --compress-program",
    "tree": "-o -R",
    "file": "-C --compile",
    "yq": "-i -s --inplace --in-place --split-exp",
    "man": "-P -H --pager --html",
}
_GIT_READING = re.compile(
    r"diff(-\w+)?|log|show(-\w+)?|status|blame|annotate|grep|ls-\w+|rev-\w+|shortlog|reflog|describe"
    r"|cat-file|merge-base|range-diff|whatchanged|list"
)
_GIT_CONFIGURING = re.compile(r"(-c|--config-env|--exec-path=|--git-dir).*|--no-replace-objects", re.DOTALL)
_GIT_TAKES_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")

_EVERYDAY = re.compile(
    r"(ls|cat|head|tail|wc|nl|cut|tr|sort|grep|rg|find|tree|stat|file|du|pwd|echo|which|basename|dirname|cd)"
    r"( .*)?|uniq( -\w+)*|true|sed -n [\d,$]+p( [^-\s]\S*)*"
    r"|git (--no-pager )?(status|diff|log|show|blame|grep|ls-files|rev-parse|merge-base|shortlog)( .*)?"
    r"|git branch( (-a|-r|-vv?|--all|--list|--show-current))*",
    re.DOTALL,
)
# What git has stored of a denied file is out of the sandbox's sight, and these print none of it.
_GIT_WITHOUT_CONTENTS = re.compile(
    r"git (--no-pager )?((ls-files|rev-parse|merge-base|branch)( .*)?"
    r"|diff( --stat)?( -- .*)?"
    r"|(status|log)( (-[sb]|-n \d+|-\d+|--(short|porcelain|oneline|stat|name-\w+)))*)"
)
# With these a command reads files that its words do not name: through links, or from a list.
_ROAMING = {
    "grep": "-R -S --dereference-recursive",
    "rg": "-L --follow",
    "find": "-L -follow -files0-from",
    "ls": "-L --dereference",
    "du": "-L --dereference --files0-from",
    "tree": "-l",
    "file": "-f -m --files-from --magic-file",
    "sort": "--files0-from",
    "wc": "--files0-from",
}


def acting_options(words: Sequence[str], root: str) -> list[str]:
    """Finds the words that make a reading command write or execute, or that bash may expand to one."""
    program = os.path.basename(_unquoted(words[0]))
    if program not in _ACTING:
        return []
    listed, found, arguments = _ACTING[program], [], list(words[1:])
    if program == "git":
        options, arguments = _split_git(arguments)
        if not _git_only_reads(arguments):
            return []
        found += [option for option, *_ in options if _GIT_CONFIGURING.fullmatch(_unquoted(option))]
        if _unquoted(arguments[0]) == "grep":
            listed += " -O"
    for word in arguments:
        # A file named `-delete` is an option once `*` has found it.
        names = _matching(root, _unquoted(word).partition("/")[0]) if _WILD.search(_bare(word)) else []
        if _is_computed(word) or any(_is_among(each, listed) for each in (_unquoted(word), *names)):
            found.append(word)
    return found


def reads_another_repository(commands: Sequence[Sequence[str]], root: str) -> bool:
    """Whether a `cd` or a `-C` may lead a reading git command out of the root's own repository.

    Git then runs the programs that the other one's configuration names, and even a clone can bring one.
    """
    folders: set[str] | None = {root}
    for program, *arguments in commands:
        if (program := os.path.basename(_unquoted(program))) in ("cd", "pushd"):
            targets = [word for word in arguments if word not in ("-L", "-P", "--")]
            reached = _entered(folders, targets[0]) if len(targets) == 1 else None
            folders = folders and reached and folders | reached  # a `cd` may fail
        elif program == "git" and _git_only_reads((split := _split_git(arguments))[1]):
            targets = [value for option, *values in split[0] if _unquoted(option) == "-C" for value in values]
            reached = functools.reduce(_entered, targets, folders)
            if reached is None or (reached != {root} and len(set(map(_repository_at, {root, *reached}))) > 1):
                return True
    return False


def _entered(folders: set[str] | None, word: str) -> set[str] | None:
    """Gives the folders that a word may lead to from these, or `None` if that cannot be told."""
    if folders is None or _HARMLESS_SUBSTITUTION.fullmatch(word.strip('"')):
        return folders
    if "$(" in word or _is_computed(word) or _WILD.search(_bare(word)) or len(folders) > _MOST_FOLDERS:
        return None
    target = os.path.expanduser(_unquoted(word)) if word.startswith("~") else _unquoted(word)
    # Behind a link, `..` means one folder to `cd` and another to `cd -P`.
    ways = (os.path.normpath, os.path.realpath)
    reached = {way(os.path.join(folder, target)) for folder in folders for way in ways}
    return set(filter(os.path.isdir, reached)) or None


def _repository_at(folder: str) -> Path | None:
    real = Path(os.path.realpath(folder))
    marks = (each / name for each in (real, *real.parents) for name in (".git", "HEAD"))
    return next(filter(os.path.lexists, marks), None)


def _split_git(arguments: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """Gives git's own options, each with its value, and then the words from the subcommand on."""
    options, rest = [], list(arguments)
    while rest and (option := _unquoted(rest[0])).startswith("-"):
        options.append(rest[: 2 if option in _GIT_TAKES_VALUE else 1])
        del rest[: len(options[-1])]
    return options, rest


def _git_only_reads(words: Sequence[str]) -> bool:
    command = [_unquoted(word) for word in words[:2]]
    return any(map(_GIT_READING.fullmatch, command if "stash" in command else command[:1]))


def only_reads_within(commands: Sequence[Sequence[str]], root: str, *, has_denied_files: bool) -> bool:
    """Whether all are everyday reading commands that stay inside `root`, as the file tools must."""
    folders = {root}  # where a command may be, since any `cd` may fail
    for words in commands:
        program, *arguments = map(_unquoted, words)
        line = " ".join([program, *arguments])
        if " " in program or not _EVERYDAY.fullmatch(line) or any(map(_is_computed, words)):
            return False
        # Another folder may hold a repository of its own, whose configuration names programs.
        if program == "git" and (
            len(folders) > 1 or (has_denied_files and not _GIT_WITHOUT_CONTENTS.fullmatch(line))
        ):
            return False
        reached = [_paths(word, folder, root) for word in words[1:] for folder in folders]
        paths = [path for each in reached for path in each or ()]
        if None in reached or any(acting_options(words, folder) for folder in folders):
            return False
        if any(
            _is_among(each, _ROAMING.get(program, "")) for each in (*arguments, *map(os.path.basename, paths))
        ):
            return False
        if program == "cd":
            folders |= set(map(os.path.realpath, paths))
            if len(arguments) != 1 or not paths or len(folders) > _MOST_FOLDERS:
                return False
    return True


def _paths(word: str, folder: str, root: str) -> list[str] | None:
    """Lists what exists of all that a word could name. It gives `None` if any may be outside the root."""
    text = _unquoted(word)
    if "$(" in word or re.search(r"(\A|[=:])~", _bare(word)):
        return [] if word.strip('"').startswith("$(git merge-base") else None
    # An option may have its value attached, as in `--file=x` or `-nfx`.
    values = [text.partition("=")[2], *(text[start:] for start in range(2, min(len(text), 40)))]
    found = [os.path.join(folder, value) for value in values if value] if text.startswith("-") else []
    if _WILD.search(_bare(word)):
        level = ["/" if text.startswith("/") else folder]
        for part in text.split("/"):
            level = [os.path.join(each, name) for each in level for name in _matching(each, part)]
            if len(level) > _MOST_PATHS or "[:" in part or "[^" in part:  # bash alone knows these classes
                return None
        found += level
    found = list(filter(os.path.lexists, [os.path.join(folder, text), *found]))
    is_inside = all(path == os.devnull or Path(os.path.realpath(path)).is_relative_to(root) for path in found)
    return found if is_inside else None


def _matching(folder: str, pattern: str) -> list[str]:
    if not _WILD.search(pattern):
        return [pattern]
    with if_possible():
        names = [*os.listdir(folder), *([".."] if pattern.startswith(".") else [])]
        return fnmatch.filter(names, pattern)
    return []


def _is_among(word: str, options: str) -> bool:
    """Whether a word is one of the options. Long ones may be cut short, and short ones may share a dash."""
    name = word.partition("=")[0]
    for option in options.split():
        if option.startswith("--"):
            if len(name) > 2 and option.startswith(name):
                return True
        elif word == option or (len(option) == 2 and re.match(rf"-\w*{option[1]}", word)):
            return True
    return False


def _is_computed(word: str) -> bool:
    rest = _HARMLESS_SUBSTITUTION.sub("", word)
    return "$(" in rest or bool(_BRACES.search(_bare(rest)))


def _bare(word: str) -> str:
    """Blanks out what is quoted, which leaves the parts of a word that bash expands."""
    return _QUOTED.sub("_", word)


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word
