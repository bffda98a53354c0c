"""Where conversations are kept."""

from retinue.stores.base import Batch, Claim, ClaimLost, InUse, Line, Store, Stored, StoreUnreachable
from retinue.stores.files import FileStore
from retinue.stores.postgres import PostgresStore

__all__ = [
    "Batch",
    "Claim",
    "ClaimLost",
    "FileStore",
    "InUse",
    "Line",
    "PostgresStore",
    "Store",
    "StoreUnreachable",
    "Stored",
]
