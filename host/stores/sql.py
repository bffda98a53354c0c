"""The tables and statements that SQLite and PostgreSQL share, and what a dialect must add to them.

A call is a script: statements that run as one transaction, with no decision between them. So it is one
round trip, and no transaction ever waits for its client. A dialect fills in the words in braces. `{given}`
is the table of a step's rows, `{held}` says that a row's claim is in force, and `{expiry}` is when a claim
made now runs out.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from retinue.protocol import Spent
from retinue.stores.base import Signal, State, TranscriptError

Row = tuple[Any, ...]
Values = Mapping[str, object]
Step = tuple[str, Values | list[Values]]
Hear = Callable[[str, bytes], None]


class Refused(TranscriptError):
    """A script's own check has failed, so it changed nothing."""


class Database(Protocol):
    """What a dialect gives the store.

    `lease` is how long a claim lasts unless it is renewed, or None if it lasts as long as its process.
    """

    lease: float | None

    def writer(self) -> str:
        """Gives a name for this process, without a dot, under which it may make claims."""

    def read(self, steps: Sequence[Step]) -> list[Row]:
        """Runs a script that only reads, and gives the rows of all its steps."""

    def write(self, steps: Sequence[Step], *, sync: bool = True) -> list[Row]:
        """Runs a script, perhaps twice. Without `sync`, the machine's crash may undo it."""

    def erase(self, conversation: str, steps: Sequence[Step]) -> None:
        """Runs a script, and then removes every other trace of the conversation."""

    def signal(self, signals: Sequence[Signal]) -> None:
        """Tells the listeners of other stores."""

    def listen(self, hear: Hear) -> Callable[[], None]:
        """Hears other stores' signals, until the call that this gives."""

    def close(self) -> None:
        """Lets go of its connections. It opens them again at its next use."""


VERSION = 2
MINUTE, DAY = 60, 86_400
NOBODY, EVERYBODY = "", "%"  # as owners: no name is escaped to either
FIGURES = Spent.__struct_fields__


def _each_figure(pattern: str) -> str:
    return ", ".join(pattern.replace("#", figure) for figure in FIGURES)


_FIGURES = _each_figure("#")
_FIGURE_COLUMNS = _each_figure("# bigint").replace("cost bigint", "cost double precision")

# `said` is the state that the holder gave, `mail_at` the time of the oldest item in the mailbox, `turn` a
# place in the queue of those that are due, and `writes` the number of the last write under `claim`.
# Usage is kept by the minute and by the day. Writers add to different shards, so as not to wait for a row.
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS retinue_version (version integer PRIMARY KEY);
CREATE TABLE IF NOT EXISTS retinue2_refusals (refusal integer CHECK (false));
CREATE TABLE IF NOT EXISTS retinue2_conversations (
    id {{text}} PRIMARY KEY, owner {{text}} NOT NULL, updated double precision NOT NULL,
    said text NOT NULL DEFAULT 'idle', wake_at double precision, asking_since double precision,
    mail_at double precision, turn bigint, claim text, expires double precision, writes bigint,
    {_FIGURE_COLUMNS},
    state text GENERATED ALWAYS AS (
        CASE WHEN said IN ('idle', 'waiting') AND mail_at IS NOT NULL THEN 'working' ELSE said END) STORED,
    due double precision GENERATED ALWAYS AS (
        CASE WHEN mail_at IS NULL OR wake_at < mail_at THEN wake_at ELSE mail_at END) STORED);
CREATE TABLE IF NOT EXISTS retinue2_lines (
    conversation {{text}}, log {{text}}, number bigint, data {{bytes}},
    PRIMARY KEY (conversation, log, number));
CREATE TABLE IF NOT EXISTS retinue2_blobs (
    conversation {{text}}, name {{text}}, data {{bytes}}, PRIMARY KEY (conversation, name));
CREATE TABLE IF NOT EXISTS retinue2_mail (
    conversation {{text}}, key {{bytes}}, number bigint, posted double precision, data {{bytes}},
    PRIMARY KEY (conversation, key));
CREATE TABLE IF NOT EXISTS retinue2_usage (
    owner {{text}}, span integer, start bigint, shard integer, {_FIGURE_COLUMNS},
    PRIMARY KEY (owner, span, start, shard));

CREATE INDEX IF NOT EXISTS retinue2_by_state ON retinue2_conversations (state, updated, id);
CREATE INDEX IF NOT EXISTS retinue2_by_owner ON retinue2_conversations (owner, state, updated, id)
    WHERE owner <> '';
CREATE INDEX IF NOT EXISTS retinue2_asking ON retinue2_conversations (state, asking_since, id)
    WHERE asking_since IS NOT NULL;
CREATE INDEX IF NOT EXISTS retinue2_asking_owner ON retinue2_conversations (owner, state, asking_since, id)
    WHERE asking_since IS NOT NULL;
CREATE INDEX IF NOT EXISTS retinue2_due ON retinue2_conversations (due)
    WHERE due IS NOT NULL AND turn IS NULL;
CREATE INDEX IF NOT EXISTS retinue2_turns ON retinue2_conversations (turn, due, id) WHERE turn IS NOT NULL;
CREATE INDEX IF NOT EXISTS retinue2_owner_turns ON retinue2_conversations (owner, turn)
    WHERE turn IS NOT NULL;
CREATE INDEX IF NOT EXISTS retinue2_claimed ON retinue2_conversations (claim) WHERE claim IS NOT NULL;
CREATE INDEX IF NOT EXISTS retinue2_untaken ON retinue2_mail (conversation, number) WHERE data IS NOT NULL;
CREATE INDEX IF NOT EXISTS retinue2_usage_times ON retinue2_usage (span, start);
"""

# Claims

# Both lock the row, so the rest of the script sees what other writers have done to the conversation.
MAKE = """
INSERT INTO retinue2_conversations AS old (id, owner, updated) VALUES (:id, :owner, :now)
ON CONFLICT (id) DO UPDATE SET owner = excluded.owner WHERE old.owner = '' AND excluded.owner <> ''
"""
LOCK = "UPDATE retinue2_conversations SET owner = coalesce(nullif(owner, ''), :owner) WHERE id = :id"
_OWNED = "id = :id AND :owner IN ('', owner)"
_TAKE = "UPDATE retinue2_conversations SET claim = :claim, expires = {expiry}, writes = 0, turn = NULL"
CLAIM = f"{_TAKE} WHERE {_OWNED} AND NOT {{held}}"
CLAIMANT = f"SELECT claim, owner, {_FIGURES} FROM retinue2_conversations WHERE {_OWNED}"

# Fair queueing: what has come due goes behind its owner's others, and an owner with none joins at the front.
QUEUE_DUE = """
UPDATE retinue2_conversations AS c SET turn = queued.turn FROM (
    SELECT id, row_number() OVER (PARTITION BY owner ORDER BY due, id) + coalesce(
        (SELECT max(turn) FROM retinue2_conversations WHERE owner = fresh.owner AND turn IS NOT NULL),
        (SELECT min(turn) - 1 FROM retinue2_conversations WHERE turn IS NOT NULL), 0) AS turn
    FROM (
        SELECT id, owner, due FROM retinue2_conversations WHERE due <= :now AND turn IS NULL AND NOT {held}
        ORDER BY due LIMIT 1000 {skip_locked}) AS fresh
) AS queued WHERE c.id = queued.id
"""
CLAIM_DUE = f"""
WITH first AS {{materialized}} (
    SELECT id FROM retinue2_conversations WHERE turn IS NOT NULL ORDER BY turn, due, id
    LIMIT :most {{skip_locked}})
{_TAKE} WHERE id IN (SELECT id FROM first)
"""
CLAIMED = f"SELECT id, owner, {_FIGURES} FROM retinue2_conversations WHERE claim = :claim ORDER BY due, id"

NEXT_DUE = """
SELECT (SELECT due FROM retinue2_conversations WHERE turn IS NOT NULL ORDER BY turn, due LIMIT 1)
UNION ALL SELECT (
    SELECT due FROM retinue2_conversations WHERE due IS NOT NULL AND turn IS NULL AND NOT {held}
    ORDER BY due LIMIT 1)
"""
NEXT_EXPIRY = """
SELECT min(greatest(due, expires - {clock} + :now)) FILTER (WHERE due IS NOT NULL)
FROM retinue2_conversations WHERE claim IS NOT NULL AND split_part(claim, '.', 1) <> :writer
"""

# A row that is locked is being written, which renews it too, or taken over.
RENEW = """
UPDATE retinue2_conversations SET expires = {expiry}, turn = NULL WHERE id = ANY(ARRAY(
    SELECT id FROM retinue2_conversations JOIN {given} USING (id, claim) {skip_locked}))
RETURNING id, claim, true
"""
STILL_CLAIMED = "SELECT id, claim, false FROM retinue2_conversations JOIN {given} USING (id, claim)"

IS_DUE = "SELECT id FROM retinue2_conversations WHERE id = :id AND due IS NOT NULL"
RELEASE = "UPDATE retinue2_conversations SET claim = NULL, expires = NULL WHERE id = :id AND claim = :claim"

# Writing

# The fence. With fewer `writes` than were acknowledged the database has lost some, and with more than
# `attempt` this is a write that was given up and has arrived after its successor.
FENCE = """
UPDATE retinue2_conversations AS c
SET writes = given.attempt, expires = {expiry}, turn = NULL, updated = given.now,
    said = coalesce(given.state, c.said),
    wake_at = CASE WHEN given.state IS NULL THEN c.wake_at ELSE given.wake_at END,
    asking_since = CASE WHEN given.state IS NULL THEN c.asking_since ELSE given.asking_since END
FROM {given}
WHERE c.id = given.id AND c.claim = given.claim AND c.writes BETWEEN given.acknowledged AND given.attempt
"""
# `number` is that of the line which the batch's first in that log must follow.
REFUSE_UNFENCED = """
INSERT INTO retinue2_refusals SELECT 1 FROM {given}
WHERE (SELECT writes FROM retinue2_conversations WHERE id = given.id AND claim = given.claim)
        {differs_from} given.attempt
    OR given.number > 0 AND (
        SELECT 1 FROM retinue2_lines
        WHERE conversation = given.id AND log = given.log AND number = given.number) IS NULL
"""
ADD_LINES = """
INSERT INTO retinue2_lines SELECT id, log, number, data FROM {given} WHERE true ON CONFLICT DO NOTHING
"""
PUT_BLOBS = """
INSERT INTO retinue2_blobs SELECT id, name, data FROM {given} WHERE true
ON CONFLICT (conversation, name) DO UPDATE SET data = excluded.data
"""
# It adds what the given totals have beyond the stored ones. The order keeps two writers from a deadlock.
ADD_USAGE = f"""
INSERT INTO retinue2_usage AS old
SELECT coalesce(whose, c.owner), span, given.second / span * span, given.shard,
    {_each_figure("sum(given.# - coalesce(c.#, 0))")}
FROM {{given}} JOIN retinue2_conversations AS c ON c.id = given.id,
    (SELECT {MINUTE} AS span UNION ALL SELECT {DAY}) AS spans,
    (SELECT '{EVERYBODY}' AS whose UNION ALL SELECT NULL) AS owners
GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4
ON CONFLICT (owner, span, start, shard) DO UPDATE
SET {_each_figure("# = coalesce(old.# + excluded.#, old.#, excluded.#)")}
"""
SET_SPENT = f"""
UPDATE retinue2_conversations AS c SET {_each_figure("# = coalesce(given.#, c.#)")}
FROM {{given}} WHERE c.id = given.id
"""

# The mailbox. An item that has been taken keeps only its key.

WAS_POSTED = f"""
SELECT (SELECT count(*) FROM retinue2_mail WHERE conversation = :id AND key = :key)
FROM retinue2_conversations WHERE {_OWNED}
"""
POST = f"""
INSERT INTO retinue2_mail SELECT id, :key, (
    SELECT coalesce(max(number), 0) + 1 FROM retinue2_mail WHERE conversation = :id AND data IS NOT NULL
), :now, :data FROM retinue2_conversations WHERE {_OWNED} ON CONFLICT DO NOTHING
"""
TAKE_MAIL = """
UPDATE retinue2_mail AS m SET data = NULL FROM {given} WHERE m.conversation = given.id AND m.key = given.key
"""
NOTE_MAIL = """
UPDATE retinue2_conversations AS c SET mail_at = (
    SELECT posted FROM retinue2_mail WHERE conversation = c.id AND data IS NOT NULL ORDER BY number LIMIT 1)
FROM {given} WHERE c.id = given.id
"""
MAIL = "SELECT key, data FROM retinue2_mail WHERE conversation = :id AND data IS NOT NULL ORDER BY number"

DELETE = (
    MAKE,
    "DELETE FROM retinue2_conversations WHERE id = :id",
    *(f"DELETE FROM retinue2_{table} WHERE conversation = :id" for table in ("lines", "blobs", "mail")),
)

# Reading


def _page(beyond: str, order: str) -> str:
    """Gives the statement for up to `count` lines, but no more once `bytes` are reached."""
    return f"""
SELECT number, (SELECT data FROM retinue2_lines WHERE conversation = :id AND log = :log AND number = m.number)
FROM (
    SELECT number, sum(size) OVER (ORDER BY number {order}) - size AS earlier FROM (
        SELECT number, length(data) AS size FROM retinue2_lines
        WHERE conversation = :id AND log = :log AND number {beyond} :place
        ORDER BY number {order} LIMIT :count) AS counted
) AS m WHERE earlier < :bytes ORDER BY number {order}
"""


PAGE_FORWARD, PAGE_BACKWARD = _page(">", "ASC"), _page("<", "DESC")
# A long line is left out, so that the reply stays small.
NEWEST = """
SELECT log, number, CASE WHEN length(data) < 16384 THEN data END FROM retinue2_lines
WHERE conversation = :id AND log BETWEEN :first AND :last ORDER BY log DESC, number DESC LIMIT :count
"""
LOGS = "SELECT DISTINCT log FROM retinue2_lines WHERE conversation = :id ORDER BY log"
BLOB_KEYS = "SELECT name FROM retinue2_blobs WHERE conversation = :id"
BLOB = "SELECT data FROM retinue2_blobs WHERE conversation = :id AND name = :name"

_STORED = f"SELECT id, updated, {{held}}, state, owner, asking_since, {_FIGURES} FROM retinue2_conversations"
FIND = f"{_STORED} WHERE id = :id"


def listing(states: Iterable[State], *, of_owner: bool, asking: bool) -> str:
    """Gives the statement for a page of each state. Several would miss a conversation that changes state."""
    whose = "AND owner = :owner AND owner <> ''" if of_owner else ""
    if asking:
        page = "asking_since IS NOT NULL AND (asking_since, id) > (:time, :id) ORDER BY asking_since, id"
    else:
        page = "(updated, id) < (:time, :id) ORDER BY updated DESC, id DESC"
    pages = (f"{_STORED} WHERE state = '{state}' {whose} AND {page} LIMIT :limit" for state in states)
    return " UNION ALL ".join(f"SELECT * FROM ({each}) AS page" for each in pages)


def usage(*, of_owner: bool) -> str:
    """Gives the statement for the sums of each day and owner, from the rows of one span."""
    whose = "owner = :owner" if of_owner else f"owner <> '{EVERYBODY}'"
    return f"""
SELECT start / {DAY}, owner, {_each_figure("sum(#)")} FROM retinue2_usage
WHERE {whose} AND span = :span AND start >= :first AND start < :end GROUP BY 1, 2
"""
