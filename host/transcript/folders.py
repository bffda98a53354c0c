"""Where a transcript's children and over-long results are kept."""

from pathlib import Path


def folder_of(transcript: Path) -> Path:
    return transcript.with_name(f"{transcript.name}.d")


def results_folder(transcript: Path) -> Path:
    return folder_of(transcript) / "results"


def top_of_tree(transcript: Path) -> Path:
    """The transcript of the root, if this one is a descendant's."""
    while transcript.parent.suffix == ".d" and (above := transcript.parent.with_suffix("")).is_file():
        transcript = above
    return transcript


def make_private_folder(folder: Path) -> None:
    """`mkdir(parents=True)` would give the mode to the last folder only."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
