"""A project's standing instructions for agents."""

import os
from pathlib import Path

from retinue.catalog.files import CatalogError, entry_named, printable_path, read_text


def project_memory(project_root: str | os.PathLike[str]) -> str:
    """The text of `AGENTS.md`, then that of `CLAUDE.md` if it differs. Empty if there is neither.

    Raises `CatalogError` for a file that is there but cannot be read.
    """
    texts = []
    for name in ("AGENTS.md", "CLAUDE.md"):
        if file := entry_named(Path(project_root), name):
            try:
                texts.append(read_text(file).strip())
            except CatalogError as error:
                raise CatalogError(f"{printable_path(file)}: {error}") from error
    return "\n\n".join(dict.fromkeys(filter(None, texts)))
