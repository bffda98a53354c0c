"""What a project asks to be trusted with, and the user's memory of having agreed."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from retinue.catalog.places import user_folders

_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".php")
_FOLDER_VARIABLE = re.compile(r"""\$\{?CLAUDE_(?:PROJECT_DIR|PLUGIN_ROOT)\}?["']*/""")
_HOME_VARIABLE = re.compile(r"""\$\{?HOME\}?["']*/""")
_PATH = re.compile(r"~?[\w./@+-]+")


class Wish(NamedTuple):
    """One thing that a file grants or runs. Scripts that `text` names are looked for in `folders`."""

    file: Path
    text: str
    folders: tuple[Path, ...] = ()


def trust_folder() -> Path:
    return user_folders()[0] / "trusted"


class Trust:
    """The wishes of a project or a session, and whether the user has agreed to exactly those."""

    def __init__(self, project: Path, wishes: Sequence[Wish], kind: str = "project") -> None:
        self._project, self.wishes, self._kind = project, wishes, kind
        facts = sorted([str(wish.file), wish.text, *_script_digests(wish, project)] for wish in wishes)
        self._marker = trust_folder() / hashlib.sha256(json.dumps([str(project), facts]).encode()).hexdigest()

    def is_remembered(self) -> bool:
        return os.path.isfile(self._marker)

    def remember(self) -> None:
        self._marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._marker.write_text(f"{self.summary()}\n", encoding="utf-8")

    def summary(self) -> str:
        """Words the wishes for a person. Nothing is cut short, and nothing can move a terminal's cursor."""
        lines, last = [f"The {self._kind} in {self._project} asks for your trust."], None
        for file, text, _ in self.wishes:
            if file != last:
                lines.append(f"  {os.path.relpath(file, self._project)}")
            lines.append(f"    {text}")
            last = file
        return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)


def scripts_named(wish: Wish) -> Iterator[Path]:
    """Finds the scripts that a wish names, even those that do not exist yet."""
    names = {os.path.expanduser(name) for name in _PATH.findall(_in_plain_paths(wish.text))}
    for path in sorted({Path(os.path.abspath(folder / name)) for folder in wish.folders for name in names}):
        if path.suffix in _SCRIPT_SUFFIXES or (os.path.isfile(path) and os.access(path, os.X_OK)):
            yield path


def _in_plain_paths(command: str) -> str:
    return _HOME_VARIABLE.sub(" ~/", _FOLDER_VARIABLE.sub(" ", command))


def _script_digests(wish: Wish, project: Path) -> Iterator[str]:
    for path in scripts_named(wish):
        if path.is_relative_to(project) and os.path.isfile(path) and os.access(path, os.R_OK):
            with path.open("rb") as file:
                yield hashlib.file_digest(file, "sha256").hexdigest()
