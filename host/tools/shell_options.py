"""What Retinue knows of everyday commands: which only read, and which options make them do more."""

import fnmatch
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_MOST_PATHS = 2000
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
_GIT_CONFIGURING = re.compile(r"-c.*|--config-env.*|--exec-path=.*|--no-replace-objects", re.DOTALL)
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
        while arguments and (option := _unquoted(arguments[0])).startswith("-"):
            if _GIT_CONFIGURING.fullmatch(option):
                found.append(arguments[0])
            del arguments[: 2 if option in _GIT_TAKES_VALUE else 1]
        command = [_unquoted(word) for word in arguments[:2]]
        if not any(map(_GIT_READING.fullmatch, command if "stash" in command else command[:1])):
            return []
        if command[0] == "grep":
            listed += " -O"
    for word in arguments:
        # A file named `-delete` is an option once `*` has found it.
        names = _matching(root, _unquoted(word).partition("/")[0]) if _WILD.search(_bare(word)) else []
        if _is_computed(word) or any(_is_among(each, listed) for each in (_unquoted(word), *names)):
            found.append(word)
    return found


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
            if len(arguments) != 1 or not paths or len(folders) > 8:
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
    with suppress(OSError):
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
