"""What a call is about, as far as a rule can name it: a command, a path, a domain, an agent or a skill."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import takewhile
from urllib.parse import urlsplit

from retinue.protocol import ToolCall
from retinue.protocol.names import READING, STARTING, TYPE_KEYS
from retinue.protocol.text import decode_object
from retinue.tools import shell_commands
from retinue.tools.rules_paths import follow_links_afresh, path_allowed, path_restricted
from retinue.tools.rules_syntax import EDITING, Rule
from retinue.tools.shell_options import acting_options, reads_another_repository

_WILDCARD = re.compile(r"(?<!\\)\*")
_WRAPPERS = re.compile(
    r"\w+=.*|env|sudo|doas|time|timeout|nice|nohup|stdbuf|setsid|xargs|command|builtin|exec|eval|(ba|da|z)?sh",
    re.DOTALL,
)
_WRAPPED_WORDS = 12
# An alias gives any of git's commands another name.
_DEFINES_ALIAS = re.compile(r"""(-c\s+|--config-env[=\s]+)['"]?alias\.""", re.IGNORECASE)
# "Always" grants these with any further arguments, and every other command only as it stands.
_EVERYDAY = re.compile(
    r"(git (diff|log|show|status|blame|add)|(cargo|go) (build|test)|npm test|pytest|ls)(?= |\Z)"
)


class Subject:
    """What a call is about. This base class is for a call whose arguments say nothing that a rule names."""

    understood = False

    def __init__(self, tool: str) -> None:
        self._tool = tool

    def restricted_by(self, rules: Sequence[Rule]) -> bool:
        return False

    def lacking(self, rules: Sequence[Rule]) -> tuple[str, ...]:
        """Gives the narrow rules that the call needs beyond these. If there are none, these allow it."""
        return (self._tool,)


def subject_of(call: ToolCall, root: str | os.PathLike[str]) -> Subject:
    tool = call.name
    try:
        given = decode_object(call.arguments or "{}")
        if tool == "bash":
            return _Command(_text(given["command"]), os.fspath(root))
        if tool in READING or tool in EDITING:
            path = _text(given.get("path", "."))
            if tool == "glob":  # the pattern's leading folders move the search
                path = os.path.join(path, os.path.dirname(re.split(r"[*?\[{]", _text(given["pattern"]))[0]))
            return _File(tool, path, os.path.realpath(root))
        if tool == "web_fetch":
            return _Domain(domain_of(_text(given["url"])))
        if tool in STARTING:
            named = given.get(TYPE_KEYS[tool]) or ""
            return _Name(tool, _text(named).strip() or "general-purpose")
        if tool == "skill":
            return _Name(tool, _text(given.get("name") or given["skill"]).strip())
    except (ValueError, KeyError, RecursionError):
        pass
    return Subject(tool)


def domain_of(url: str) -> str:
    """Gives an address's host, in lower case and ASCII. It raises `ValueError` if there is none."""
    host = (urlsplit(url.strip()).hostname or "").rstrip(".").encode("idna").decode()
    if not re.fullmatch(r"[\w.:-]+", host):
        raise ValueError("it names no host")
    return host


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("not text")
    return value


def _fits(pattern: str, text: str) -> bool:
    return fnmatchcase(text, _as_glob(pattern))


@lru_cache(maxsize=4096)
def _as_glob(pattern: str) -> str:
    """Translates a rule's pattern, in which `*` stands for any text and `\\*` for a star."""
    parts = (re.sub(r"[*?\[]", r"[\g<0>]", part.replace("\\*", "*")) for part in _WILDCARD.split(pattern))
    return "*".join(parts)


def _arguments(rules: Sequence[Rule]) -> Iterator[str]:
    return (rule.argument for rule in rules if rule.argument)


def _command_patterns(rules: Sequence[Rule]) -> set[str]:
    """Gives each pattern both with and without its escapes.

    Claude Code saves `f(x)` as `f\\(x\\)`, while in `find . \\(` the backslash belongs to the command.
    """
    return {form for each in _arguments(rules) for form in (each, re.sub(r"\\([\\()])", r"\1", each))}


class _Command(Subject):
    """A command line. A rule that restricts is tried on the whole, and on each command in it."""

    def __init__(self, line: str, root: str) -> None:
        self._line, self._root = line.strip(" \t\n"), root
        self._script = shell_commands.parse(line)
        self.understood = self._script.parsed and not _DEFINES_ALIAS.search(line)

    def restricted_by(self, rules: Sequence[Rule]) -> bool:
        if not rules:
            return False
        forms = {self._line, *(form for words in self._script.commands for form in _forms(words))}
        return any(
            command_fits(pattern, shorter)
            for pattern in _command_patterns(rules)
            for form in forms
            for shorter in _without_leading_options(form, pattern)
        )

    def lacking(self, rules: Sequence[Rule]) -> tuple[str, ...]:
        patterns, whole = _command_patterns(rules), self._line.replace("*", "\\*")
        if whole in patterns:
            return ()
        if not self._script.plain or reads_another_repository(self._script.commands, self._root):
            return (f"Bash({whole})",)
        needed = []
        for words in self._script.commands:
            text = " ".join(words)
            # `Bash(npm*)` is about a program, not about `npm_config=1 rm x`.
            usable = [each for each in patterns if "=" not in words[0] or "=" in each.partition(" ")[0]]
            acting = acting_options(words, self._root)
            if not any(command_fits(pattern, text) and _spells_out(pattern, acting) for pattern in usable):
                everyday = None if acting else _EVERYDAY.match(text)
                needed.append(f"{everyday[0]}:*" if everyday else text.replace("*", "\\*"))
        return tuple(f"Bash({each})" for each in dict.fromkeys(needed))


def _spells_out(pattern: str, options: list[str]) -> bool:
    """Whether a pattern names each of the options, as `Bash(sed -i:*)` does `-i`."""
    if not options or not _WILDCARD.search(pattern):
        return True
    named = {word.partition("=")[0] for word in pattern.removesuffix(":*").split()} - {"*"}
    return all(option.partition("=")[0] in named for option in options)


def _without_leading_options(command: str, pattern: str) -> Iterator[str]:
    """Gives the command, and also `git commit` for `git -C . commit`. An option may have a value."""
    yield command
    program, *wanted = pattern.removesuffix(":*").split(" ")
    if not command.startswith(f"{program} ") or " -" not in command:
        return
    words, places, matched = command.split(" "), {1}, [program]
    for word in takewhile(lambda each: "*" not in each, wanted):
        for place in range(1, len(words)):
            if place in places and (words[place].startswith("-") or words[place - 1].startswith("-")):
                places.add(place + 1)
        places = {place + 1 for place in places if words[place : place + 1] == [word]}
        matched.append(word)
        yield from (" ".join(matched + words[place:]) for place in places)


def command_fits(pattern: str, text: str) -> bool:
    if pattern.endswith((":*", " *")):
        return _fits(pattern[:-2], text) or _fits(f"{pattern[:-2]} *", text)
    return _fits(pattern, text)


def _forms(words: list[str], depth: int = 0) -> Iterator[str]:
    """Gives a command as written, and without the quotes, folder and wrappers that hide it from a rule."""
    yield " ".join(words)
    bare = [re.sub(r"""[\\'"]""", "", word).strip() for word in words]
    wraps = bool(bare and _WRAPPERS.fullmatch(bare[0] if "=" in bare[0] else os.path.basename(bare[0])))
    for start, word in enumerate(bare[: _WRAPPED_WORDS if wraps else 1]):
        yield " ".join([os.path.basename(word), *bare[start + 1 :]])
        # A value with a space in it stays one word, as in `git -c 'user.name=A B' commit`.
        yield " ".join(
            [os.path.basename(word), *(each.replace(" ", "_") or "_" for each in bare[start + 1 :])]
        )
        if start and " " in word and depth < 2:  # as in `bash -c "cd x; rm y"`
            for inner in shell_commands.parse(word).commands:
                yield from _forms(inner, depth + 1)


class _File(Subject):
    understood = True

    def __init__(self, tool: str, path: str, root: str) -> None:
        follow_links_afresh()
        self._tool, self._root = tool, root
        self._named = os.path.normpath(os.path.join(root, path))
        self._real = os.path.realpath(os.path.join(root, path))

    def restricted_by(self, rules: Sequence[Rule]) -> bool:
        return any(path_restricted(rules, path, self._root) for path in (self._named, self._real))

    def lacking(self, rules: Sequence[Rule]) -> tuple[str, ...]:
        path = self._real if self._tool in EDITING or not os.path.isdir(self._real) else f"{self._real}/"
        return () if path_allowed(rules, path, self._root) else (self._tool,)


class _Domain(Subject):
    understood = True

    def __init__(self, domain: str) -> None:
        self._domain = domain

    def restricted_by(self, rules: Sequence[Rule]) -> bool:
        return any(_fits(pattern, self._domain) for pattern in _arguments(rules))

    def lacking(self, rules: Sequence[Rule]) -> tuple[str, ...]:
        shown = f"[{self._domain}]" if ":" in self._domain else self._domain
        return () if self.restricted_by(rules) else (f"WebFetch(domain:{shown})",)


class _Name(Subject):
    understood = True

    def __init__(self, tool: str, name: str) -> None:
        self._tool, self._name = tool, name

    def restricted_by(self, rules: Sequence[Rule]) -> bool:
        """Whether a rule names it, with or without its plugin's name, however it is spelled."""
        plugin, _, name = _loosely(self._name).rpartition(":")
        for listed in self._listed(rules):
            of_plugin, _, pattern = _loosely(listed).rpartition(":")
            if _fits(pattern, name) and (_fits(of_plugin or "*", plugin) or (not plugin and pattern != "*")):
                return True
        return False

    def lacking(self, rules: Sequence[Rule]) -> tuple[str, ...]:
        allowed = any(_fits(listed.lower(), self._name.lower()) for listed in self._listed(rules))
        return () if allowed else (self._tool,)

    @staticmethod
    def _listed(rules: Sequence[Rule]) -> Iterator[str]:
        return (each.strip() for argument in _arguments(rules) for each in argument.split(","))


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())
