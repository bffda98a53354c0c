"""A store from the text that names it on a command line."""

import logging
from pathlib import Path

from retinue.stores.base import TranscriptError
from retinue.stores.postgres import PostgresStore
from retinue.stores.sql_store import SqlStore
from retinue.stores.sqlite import FileStore


def open_store(text: str) -> SqlStore:
    """Opens a folder or a `postgresql://` address."""
    scheme, is_address, rest = text.partition("://")
    if not text:
        raise TranscriptError("a store is a folder or a postgresql:// address, and none was given")
    if not is_address:
        return FileStore(Path(text).expanduser())
    if scheme.lower() not in ("postgresql", "postgres"):
        raise TranscriptError(f"a store is a folder or a postgresql:// address, not {scheme}://")
    # The store's own error gives the cause, which the pool would also print.
    logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())
    try:
        return PostgresStore(f"postgresql://{rest}")
    except ImportError as error:
        raise TranscriptError(str(error)) from error
