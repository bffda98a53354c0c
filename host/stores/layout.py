"""Where the parts of a conversation lie. Each one's name is that of the root's file, and a suffix."""

import os
from collections.abc import Iterator
from pathlib import Path

from retinue.stores.base import EVENTS
from retinue.stores.names import check_key, check_log, is_log
from retinue.system.shortage import patiently

TRANSCRIPT = ".jsonl"
FOLDER = ".d"
BLOBS = f"{FOLDER}/results"
LOCK = ".lock"
_EVENTS_FILE = "events.log"


def log_suffix(log: str) -> str:
    check_log(log)
    if log == EVENTS:
        return f"{FOLDER}/{_EVENTS_FILE}"
    return log and f"{FOLDER}/{log.replace('/', f'{TRANSCRIPT}{FOLDER}/')}{TRANSCRIPT}"


def blob_suffix(key: str) -> str:
    check_key(key)
    return f"{BLOBS}/{key}"


def top_of_tree(transcript: Path) -> Path:
    """Gives the transcript of the root, if this one is a descendant's."""
    while transcript.parent.suffix == FOLDER and (above := transcript.parent.with_suffix("")).is_file():
        transcript = above
    return transcript


def names_in(folder: str) -> list[str]:
    try:
        return patiently(os.listdir, folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def descendants(transcript: str) -> Iterator[str]:
    """Yields the names of the logs below a transcript."""
    for name in names_in(transcript + FOLDER):
        child, _, ending = name.partition(".")
        if not (child and is_log(child)):
            continue
        if f".{ending}" == TRANSCRIPT:
            yield child
        elif f".{ending}" == TRANSCRIPT + FOLDER:
            yield from (f"{child}/{below}" for below in descendants(transcript + log_suffix(child)))
