"""The tables of `PostgresStore`, and its statements.

Each call is one statement that commits by itself and may be repeated, so no transaction waits for its client.
"""

VERSION = 1

READ_VERSION = "SELECT max(version) FROM retinue_version"

CREATE = f"""
SET LOCAL lock_timeout = 0;
SELECT pg_advisory_xact_lock(hashtext('retinue_version'));
CREATE TABLE IF NOT EXISTS retinue_version (version integer PRIMARY KEY);
CREATE TABLE IF NOT EXISTS retinue_conversations (
    id text COLLATE "C" PRIMARY KEY, updated timestamptz NOT NULL, unfinished boolean);
CREATE TABLE IF NOT EXISTS retinue_claims (
    conversation text COLLATE "C" PRIMARY KEY, writer text NOT NULL, serial bigint NOT NULL,
    expires timestamptz NOT NULL, UNIQUE (writer, serial));
CREATE TABLE IF NOT EXISTS retinue_lines (
    conversation text COLLATE "C", log text COLLATE "C", number bigint, data bytea NOT NULL,
    PRIMARY KEY (conversation, log, number));
CREATE TABLE IF NOT EXISTS retinue_blobs (
    conversation text COLLATE "C", key text COLLATE "C", data bytea NOT NULL,
    PRIMARY KEY (conversation, key));
INSERT INTO retinue_version VALUES ({VERSION}) ON CONFLICT DO NOTHING;
"""

# A writer may replace an earlier claim of its own: one whose release, or whose reply, did not get through.
CLAIM = """
WITH claimed AS (
    INSERT INTO retinue_claims AS old
    SELECT %(id)s, %(writer)s, %(serial)s, clock_timestamp() + %(lease)s
    WHERE NOT EXISTS (
        SELECT FROM retinue_claims
        WHERE conversation = %(id)s AND writer <> %(writer)s AND expires > clock_timestamp())
    ON CONFLICT (conversation) DO UPDATE
    SET writer = excluded.writer, serial = excluded.serial, expires = excluded.expires
    WHERE old.expires <= clock_timestamp() OR (old.writer = excluded.writer AND old.serial <= excluded.serial)
    RETURNING conversation
), made AS (
    INSERT INTO retinue_conversations SELECT conversation, clock_timestamp() FROM claimed
    ON CONFLICT DO NOTHING
)
SELECT FROM claimed
"""

# A client that stops within a statement's last few bytes does leave its transaction open.
END_STUCK_WRITER = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN retinue_claims ON application_name = writer
WHERE conversation = %(id)s AND expires <= clock_timestamp()
    AND backend_xid IS NOT NULL AND usename = current_user
"""

# Gives each claim that is still the writer's, and whether it was renewed. One being taken over is skipped.
RENEW = """
WITH renewed AS (
    UPDATE retinue_claims SET expires = clock_timestamp() + %(lease)s
    WHERE conversation = ANY(ARRAY(
        SELECT conversation FROM retinue_claims
        WHERE writer = %(writer)s AND serial = ANY(%(serials)s::bigint[]) FOR NO KEY UPDATE SKIP LOCKED))
    RETURNING serial
)
SELECT serial, serial IN (SELECT serial FROM renewed) FROM retinue_claims WHERE writer = %(writer)s
"""

RELEASE = "DELETE FROM retinue_claims WHERE writer = %(writer)s AND serial = ANY(%(serials)s::bigint[])"

# The fence: KEY SHARE makes a takeover, which changes the key, wait for this commit. A renewal need not wait.
APPEND = """
WITH held AS MATERIALIZED (
    SELECT serial, conversation FROM retinue_claims
    WHERE writer = %(writer)s AND serial = ANY(%(serials)s::bigint[]) FOR KEY SHARE
), lines AS (
    INSERT INTO retinue_lines
    SELECT conversation, log, number, data
    FROM unnest(%(line_serials)s::bigint[], %(logs)s::text[], %(numbers)s::bigint[], %(lines)b::bytea[])
        AS given (serial, log, number, data) JOIN held USING (serial)
    ON CONFLICT DO NOTHING
), blobs AS (
    INSERT INTO retinue_blobs
    SELECT conversation, key, data
    FROM unnest(%(blob_serials)s::bigint[], %(keys)s::text[], %(blobs)b::bytea[])
        AS given (serial, key, data) JOIN held USING (serial)
    ON CONFLICT (conversation, key) DO UPDATE SET data = excluded.data
), touched AS (
    UPDATE retinue_conversations SET updated = clock_timestamp(), unfinished = coalesce(state, unfinished)
    FROM unnest(%(serials)s::bigint[], %(states)s::boolean[])
        AS given (serial, state) JOIN held USING (serial)
    WHERE id = conversation
)
SELECT serial FROM held
"""

# Up to `count` lines, but no more once `bytes` are reached. The last column counts them before that cut.
_PAGE = """
SELECT number, data, found FROM (
    SELECT number, data, count(*) OVER () AS found,
        sum(octet_length(data)) OVER (ORDER BY number {order}) - octet_length(data) AS before
    FROM (
        SELECT number, data FROM retinue_lines
        WHERE conversation = %(id)s AND log = %(log)s AND number {beyond} %(place)s
        ORDER BY number {order} LIMIT %(count)s) AS counted
) AS measured WHERE before < %(bytes)s ORDER BY number {order}
"""
PAGE_FORWARD = _PAGE.format(order="ASC", beyond=">")
PAGE_BACKWARD = _PAGE.format(order="DESC", beyond="<")

LOGS = "SELECT DISTINCT log FROM retinue_lines WHERE conversation = %(id)s ORDER BY log"

BLOB = "SELECT data FROM retinue_blobs WHERE conversation = %(id)s AND key = %(key)s"

CONVERSATIONS = """
SELECT id, extract(epoch FROM updated)::float8, coalesce(expires > clock_timestamp(), false), unfinished
FROM retinue_conversations LEFT JOIN retinue_claims ON conversation = id
WHERE NOT %(unfinished)s OR unfinished IS NOT FALSE ORDER BY updated DESC
"""

DELETE = """
WITH held AS MATERIALIZED (
    SELECT conversation FROM retinue_claims WHERE writer = %(writer)s AND serial = %(serial)s FOR KEY SHARE
), lines AS (
    DELETE FROM retinue_lines WHERE conversation = (SELECT conversation FROM held)
), blobs AS (
    DELETE FROM retinue_blobs WHERE conversation = (SELECT conversation FROM held)
), conversations AS (
    DELETE FROM retinue_conversations WHERE id = (SELECT conversation FROM held)
)
SELECT FROM held
"""
