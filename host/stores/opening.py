"""A store from the text that names it on a command line."""

from pathlib import Path

from retinue.stores.base import Store, TranscriptError
from retinue.stores.files import FileStore
from retinue.stores.postgres import PostgresStore


def open_store(text: str) -> Store:
    """`text` is a folder or a `postgresql://` address."""
    scheme, is_address, rest = text.partition("://")
    if not text:
        raise TranscriptError("a store is a folder or a postgresql:// address, and none was given")
    if not is_address:
        return FileStore(Path(text).expanduser())
    if scheme.lower() not in ("postgresql", "postgres"):
        raise TranscriptError(f"a store is a folder or a postgresql:// address, not {scheme}://")
    try:
        return PostgresStore(f"postgresql://{rest}")
    except ImportError as error:
        raise TranscriptError(str(error)) from error
