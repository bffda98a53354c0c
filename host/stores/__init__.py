"""Where conversations are kept."""

from retinue.stores.base import (
    Batch,
    Claim,
    ClaimLost,
    DailyUsage,
    Glance,
    InUse,
    Item,
    Line,
    NotFound,
    Standing,
    Store,
    Stored,
    StoreUnreachable,
)
from retinue.stores.postgres import PostgresStore
from retinue.stores.sqlite import FileStore

__all__ = [
    "Batch",
    "Claim",
    "ClaimLost",
    "DailyUsage",
    "FileStore",
    "Glance",
    "InUse",
    "Item",
    "Line",
    "NotFound",
    "PostgresStore",
    "Standing",
    "Store",
    "StoreUnreachable",
    "Stored",
]
