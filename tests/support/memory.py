"""The SQL store in memory, as a class that a test can subclass and copy."""

from retinue.stores.sql_store import SqlStore
from retinue.stores.sqlite import InMemory


class MemoryStore(SqlStore):
    def __init__(self):
        super().__init__(InMemory())

    def copy_to(self, other):
        """`other` gets what the next process would find if this one died now."""
        source, target = (each._database for each in (self, other))
        with source._connection.lock:
            source._connection.opened(source._connect).backup(target._connection.opened(target._connect))
        target.write([("UPDATE retinue2_conversations SET claim = NULL, expires = NULL", {})])
        return other


class Silent(MemoryStore):
    """Every signal is lost."""

    def signal(self, *signals):
        pass
