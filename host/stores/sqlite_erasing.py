"""Deleting from a SQLite file so that no copy of the text stays in it.

`secure_delete` zeroes a row that is deleted. But to delete or enlarge a row makes SQLite move its neighbours
to other pages, and it does not zero the places that they leave. So a row with text in it never moves: it is
added at the end of its table, and blanked where it would be deleted. The file is rebuilt when half is waste.
"""

import sqlite3
import time

from retinue.stores.base import StoreUnreachable

_TABLES = ("retinue2_lines", "retinue2_blobs", "retinue2_mail")
_LEAST_WASTE = 2**20

# What a row has beyond one page is in pages of its own, which are zeroed and used again.
_BLANKING = """
CREATE TRIGGER {table}_blanking BEFORE DELETE ON {table} WHEN old.conversation IS NOT NULL BEGIN
    UPDATE retinue2_waste SET bytes = bytes + 100 + min(coalesce(length(old.data), 0), 4000);
    UPDATE {table} SET conversation = NULL, data = NULL WHERE rowid = old.rowid;
    SELECT RAISE(IGNORE);
END;
"""
SCHEMA = f"""
CREATE TABLE retinue2_waste AS SELECT 0 AS bytes;
{"".join(_BLANKING.format(table=table) for table in _TABLES)}
CREATE TRIGGER retinue2_blobs_replacing BEFORE INSERT ON retinue2_blobs BEGIN
    DELETE FROM retinue2_blobs WHERE conversation = new.conversation AND name = new.name;
END;
"""

_IS_WASTEFUL = f"""
SELECT bytes > max({_LEAST_WASTE}, page_count * page_size / 2)
FROM retinue2_waste, pragma_page_count, pragma_page_size
"""
_DROP_BLANKS = "".join(f"DELETE FROM {table} WHERE conversation IS NULL;" for table in _TABLES)


def clear_away(connection: sqlite3.Connection, seconds: float) -> None:
    """Clears what a deletion left. The waste is forgotten last, so an interrupted rebuild is redone."""
    if connection.execute(_IS_WASTEFUL).fetchall()[0][0]:
        try:
            connection.executescript(
                f"{_DROP_BLANKS} PRAGMA temp_store = FILE; VACUUM; UPDATE retinue2_waste SET bytes = 0"
            )
        finally:
            connection.execute("PRAGMA temp_store = MEMORY")
    deadline = time.monotonic() + seconds
    while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
        if time.monotonic() > deadline:
            raise StoreUnreachable("cannot empty SQLite's write-ahead log: another program is reading it")
        time.sleep(0.01)
