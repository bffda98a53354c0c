import contextlib
import hashlib
import queue
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from retinue import TranscriptError
from retinue.stores import (
    Batch,
    ClaimLost,
    InUse,
    Item,
    Line,
    PostgresStore,
    Standing,
    StoreUnreachable,
    postgres_wire,
)
from retinue.stores.base import POSTED
from retinue.stores.opening import open_store

from support.postgres import sql
from support.shortage import no_thread_for
from support.stores import claim, eventually, line, numbers, program, put, work_together

pytestmark = pytest.mark.postgres
LEASE = 1.5
DEEP_LOG = "/".join(
    hashlib.sha256(b"%d" % depth).hexdigest() for depth in range(200)
)  # too long for an index


@pytest.fixture
def replica(dsn):
    with contextlib.ExitStack() as stores:
        yield lambda **options: stores.enter_context(contextlib.closing(PostgresStore(dsn, **options)))


@pytest.mark.guarantee("tenant.guest")
@pytest.mark.parametrize("thread", ["retinue-claims", "retinue-worker"], ids=["renewal", "pool"])
def test_a_claim_that_fails_for_want_of_a_thread_can_be_made_later(replica, thread):
    store = replica()
    with no_thread_for(thread), pytest.raises(StoreUnreachable, match="thread"):
        claim(store, "a")
    assert claim(store, "a").held


def take_over(store, conversation="a"):
    def attempt():
        with contextlib.suppress(InUse):
            return claim(store, conversation)

    return eventually(attempt)


def test_replicas_that_start_together_make_the_tables_once(replica):
    stores, together = [replica() for _ in range(8)], threading.Barrier(8)

    def start(store):
        together.wait()
        with contextlib.suppress(InUse):
            return claim(store)

    with ThreadPoolExecutor(8) as threads:
        assert sum(map(bool, threads.map(start, stores))) == 1


def test_newer_tables_are_refused_by_version(replica, dsn):
    replica().conversations()
    sql(dsn, "INSERT INTO retinue_version VALUES (3)")
    with pytest.raises(TranscriptError, match="version 3") as refusal:
        claim(replica())
    assert not isinstance(refusal.value, StoreUnreachable)


def test_two_thousand_claims_outlast_their_lease_on_a_few_connections(replica, dsn):
    store = replica(lease=3)
    with ThreadPoolExecutor(16) as threads:
        claims = list(threads.map(lambda number: claim(store, f"c{number}"), range(2000)))
    [(expiry,)] = sql(dsn, "SELECT max(expires) FROM retinue2_conversations")
    eventually(lambda: sql(dsn, f"SELECT date_part('epoch', now()) > {expiry}") == [(True,)])
    assert store.append([Batch(each, [line(1)]) for each in claims]) == [None] * 2000
    [(connections,)] = sql(dsn, "SELECT count(*) FROM pg_stat_activity WHERE application_name ~ 'retinue'")
    assert 0 < connections <= 5
    with pytest.raises(InUse):
        claim(replica(), "c0")
    store.close()
    assert claim(replica(), "c0").held


def test_any_bytes_survive_and_a_long_log_comes_in_pages(replica):
    store = replica()
    lines = [Line("", number, bytes(range(256)) * 6000) for number in range(1, 9)]
    assert put(store, claim(store, "\0\udcff"), *lines) is None
    assert list(store.read("\0\udcff", "")) == [each.data for each in lines]
    assert len(list(store.read_back("\0\udcff", ""))) == 8
    assert [stored.id for stored in store.conversations()] == ["\0\udcff"]


def test_a_batch_that_the_server_refuses_fails_no_other(replica):
    store = replica()
    bad, good = Batch(claim(store), [line(1), line(1, DEEP_LOG)]), Batch(claim(store, "b"), [line(1)])
    failures = store.append([bad, good])
    assert [type(failure) for failure in failures] == [TranscriptError, type(None)]
    assert (numbers(store), numbers(store, "b")) == ([], [1])


WRITER = """
    import threading
    store, lost = PostgresStore(sys.argv[1], lease=float(sys.argv[2])), threading.Event()
    held, number = store.claim("a", lost.set), 1
    lines = lambda: (line(number, "", "old"), line(number, "child"))
    while not isinstance(failure := put(store, held, *lines()), ClaimLost):
        if failure is None:
            print(number)
            number += 1
    print("lost", lost.wait(5), held.held)
"""


@pytest.mark.guarantee("store.fenced")
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_writer_that_falls_silent_is_taken_over_and_writes_no_more(replica, dsn, fate):
    store = replica()
    with program(WRITER, dsn, LEASE) as writer:
        acknowledged = [int(writer.stdout.readline()) for _ in range(20)]
        writer.send_signal(fate)
        ours = take_over(store)
        taken = numbers(store)
        assert put(store, ours, line(len(taken) + 1, "", "new")) is None
        writer.send_signal(signal.SIGCONT)
        rest = writer.stdout.read().splitlines()
    if fate == signal.SIGSTOP:
        assert rest.pop() == "lost True False"
    assert len(acknowledged + rest) <= len(taken)
    assert numbers(store, log="child") == taken == list(range(1, len(taken) + 1))
    assert list(store.read("a", "", len(taken))) == [line(len(taken) + 1, "", "new").data]


def test_the_server_refuses_a_writer_that_does_not_know_it_was_replaced(replica, dsn):
    old, new, lost = replica(lease=600), replica(), []
    stale = old.claim("a", lambda: lost.append(1))
    sql(dsn, "UPDATE retinue2_conversations SET expires = 0")
    claim(new).release()
    assert stale.held
    for _ in range(2):
        assert isinstance(put(old, stale, line(1), blobs={"key": b"x"}), ClaimLost)
    assert (lost, stale.held, new.logs("a"), new.blob("a", "key")) == ([1], False, [], None)


def test_a_quick_restart_goes_unnoticed(replica, postgres):
    store = replica(lease=600)
    held = claim(store)
    assert put(store, held, line(1)) is None
    postgres.stop()
    postgres.start()
    assert put(store, held, line(2)) is None
    assert numbers(store) == [1, 2]


@pytest.mark.guarantee("store.reconnect")
def test_an_outage_longer_than_the_lease_loses_no_line_and_no_claim(replica, postgres):
    store, lost = replica(lease=LEASE), []
    held = store.claim("a", lambda: lost.append(1))
    assert put(store, held, line(1)) is None
    postgres.stop()
    assert isinstance(put(store, held, line(2)), StoreUnreachable)
    eventually(lambda: not held.held)
    assert isinstance(put(store, held, line(2)), StoreUnreachable)
    with pytest.raises(StoreUnreachable):
        numbers(store)
    time.sleep(LEASE / 5)  # the rest of the lease
    postgres.start()
    eventually(lambda: held.held)
    assert put(store, held, line(2), line(3)) is None
    assert (numbers(store), lost) == ([1, 2, 3], [])


def test_a_claim_released_in_an_outage_is_free_to_its_own_store_at_once(replica, postgres):
    store = replica(lease=600)
    held = claim(store)
    postgres.stop()
    held.release()
    postgres.start()
    assert not held.held and claim(store).held


def test_a_frozen_server_is_given_up_on_and_nothing_is_stored_twice(replica, postgres, monkeypatch):
    monkeypatch.setattr("retinue.stores.postgres._WRITE_SECONDS", 0.5)
    store = replica(lease=600)
    held = claim(store)
    with postgres.frozen():
        failure = put(store, held, line(1))
    assert isinstance(failure, StoreUnreachable) and "no reply" in str(failure)
    monkeypatch.undo()
    assert put(store, held, line(1), line(2)) is None
    assert numbers(store) == [1, 2]


def test_a_forked_child_leaves_the_parents_claims_and_connections_alone(dsn):
    code = """
        store = PostgresStore(sys.argv[1])
        held = claim(store)
        if not os.fork():
            print(held.held, type(put(store, held, line(1))).__name__, put(store, claim(store, "b"), line(1)))
            held.release()
            store.close()
            sys.exit()
        os.wait()
        print(put(store, held, line(1)), numbers(store), numbers(store, "b"))
    """
    with program(code, dsn) as process:
        assert process.stdout.read() == "False ClaimLost None\nNone [1] [1]\n"


@pytest.mark.parametrize("password", ["wrong-s3cret", "x@s3cret", "x/s3cret", "s3cret%zz", "s3cret x"])
def test_no_error_shows_the_password(dsn, postgres, password):
    with pytest.raises(TranscriptError, match="PostgreSQL") as refusal:
        claim(open_store(dsn.replace(postgres.password, password)))
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))
    assert postgres.password not in repr(open_store(dsn))


@pytest.mark.guarantee("store.acknowledged")
@pytest.mark.parametrize("log", ["", "child"], ids=["the same log", "another log"])
def test_a_lost_tail_is_noticed_at_the_next_write(replica, postgres, log):
    store, lost = replica(lease=600), []
    held = store.claim("a", lambda: lost.append(1))
    assert put(store, held, line(1)) is None
    with postgres.losing_commits():
        assert put(store, held, line(2)) is None
    assert isinstance(put(store, held, line(1, log) if log else line(3)), ClaimLost)
    assert (lost, store.logs("a"), numbers(store)) == ([1], [""], [1])
    assert put(store, claim(store), line(2)) is None


def test_sessions_that_the_server_has_ended_go_unnoticed_and_the_listener_comes_back(replica, dsn):
    ours, other, heard = replica(), replica(), queue.SimpleQueue()
    ours.listen(lambda *signal: heard.put(signal))
    held = claim(ours)
    sessions = "FROM pg_stat_activity WHERE application_name = 'retinue'"
    ended = ",".join(str(pid) for pid, _ in sql(dsn, f"SELECT pid, pg_terminate_backend(pid) {sessions}"))
    eventually(lambda: not sql(dsn, f"SELECT pid {sessions} AND pid IN ({ended})"))
    assert put(ours, held, line(1)) is None
    eventually(lambda: other.signal(("a", b"again")) or not heard.empty())


def test_signals_reach_other_replicas_once_and_no_other_schema(replica, postgres):
    ours, other, heard = replica(), replica(), queue.SimpleQueue()
    ours.listen(lambda *signal: heard.put(signal))
    with contextlib.closing(PostgresStore(postgres.new_dsn())) as stranger:
        stranger.signal(("a", b""))
    ours.signal(("a", b"own"))
    other.post("a", Item("k", b""))
    other.signal(("'" * 200, bytes(range(256)) * 16))
    expected = [("a", b"own"), ("a", POSTED), ("'" * 200, bytes(range(256)) * 16)]
    assert [heard.get(timeout=10) for _ in expected] == expected


def test_a_silent_holders_work_is_due_when_its_lease_ends_but_not_to_itself(replica, dsn):
    old, new = replica(lease=600), replica()
    held = claim(old)
    put(old, held, standing=Standing("working", 1.0))
    assert (new.claim_due(1, print), old.next_due()) == ([], None)
    assert new.next_due() == pytest.approx(time.time() + 600, abs=60)
    for store, taken in ((old, []), (new, ["a"])):
        held.trusted_until = 0
        sql(dsn, "UPDATE retinue2_conversations SET expires = 0")
        assert [each.conversation for each in store.claim_due(1, print)] == taken


def test_busy_replicas_take_each_item_once_and_their_usage_adds_up(replica):
    work_together([replica() for _ in range(3)])


def test_behind_a_pooler_it_works_and_leaves_nothing_in_a_session(postgres, dsn):
    with postgres.pooled() as (pooled, direct), contextlib.ExitStack() as stores:
        ours = stores.enter_context(contextlib.closing(PostgresStore(pooled, listen=direct)))
        other = stores.enter_context(contextlib.closing(PostgresStore(pooled)))
        heard = queue.SimpleQueue()
        ours.listen(lambda *signal: heard.put(signal))
        other.listen(lambda *signal: None)
        other.signal(("a", b"hello"))
        assert heard.get(timeout=10) == ("a", b"hello")
        work_together([ours, other])
        left = """
            SELECT name FROM pg_settings WHERE source = 'session'
            AND setting <> reset_val AND name !~ 'application'
            UNION ALL SELECT pg_listening_channels() UNION ALL SELECT name FROM pg_prepared_statements
            UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory'
        """
        assert sql(pooled, left) == []


def test_a_plan_that_was_made_for_a_small_table_does_not_last(replica, dsn, monkeypatch):
    monkeypatch.setattr(postgres_wire, "_PLAN_SECONDS", 0)
    store = replica()
    # A plan belongs to one connection, so the pool gets only the one that it keeps for urgent work.
    monkeypatch.setattr(postgres_wire, "_CONNECTIONS", 0)
    store.post("a", Item("k", b""))
    sql(
        dsn,
        "ALTER TABLE retinue2_conversations SET (autovacuum_enabled = off); ANALYZE retinue2_conversations",
    )

    def plan():
        store.post("a", Item("k", b""))
        asked = "SELECT name FROM pg_prepared_statements WHERE statement ~ 'AS\\s+UPDATE.*SET mail_at'"
        [(name,)] = store._postgres.read([(asked, {})])
        return str(store._postgres.read([(f"EXPLAIN EXECUTE {name}('[]');", {})]))

    assert "Index Cond: (id =" not in plan()
    sql(
        dsn, "INSERT INTO retinue2_conversations (id, owner, updated) SELECT generate_series(1, 20000), '', 0"
    )
    assert "Index Cond: (id =" in plan()


@pytest.mark.parametrize(
    "setting",
    [
        "extra_float_digits%3D0",
        "bytea_output%3Descape",
        "standard_conforming_strings%3Doff",
        "client_encoding%3DLATIN1",
        "array_nulls%3Doff",
        "transform_null_equals%3Don",
    ],
)
def test_a_servers_own_way_of_writing_values_changes_nothing(dsn, setting):
    with contextlib.closing(PostgresStore(f"{dsn}%20-c{setting}")) as store:
        ids, data, since = ["a\\'", "审查", "c"], bytes(range(256)), 1_800_000_000.123456
        for id in ids:
            held, lines = claim(store, id), (Line("", 1, data),)
            assert store.append([Batch(held, lines, standing=Standing("waiting", None, since))]) == [None]
            assert list(store.read(id, "")) == [data]
        listed = store.conversations(asking=True, limit=1)
        for _ in ids:
            listed += store.conversations(asking=True, limit=1, after=listed[-1].cursor)
        assert sorted((each.id, each.asking_since) for each in listed) == sorted((id, since) for id in ids)


def test_a_listing_misses_no_conversation_that_changes_its_state_meanwhile(replica):
    reader, writer, stop = replica(), replica(), threading.Event()
    held = claim(writer)

    def change_for_ever():
        while not stop.is_set():
            for state in ("idle", "blocked"):
                writer.append([Batch(held, (), standing=Standing(state))])

    with ThreadPoolExecutor(1) as thread:
        changing = thread.submit(change_for_ever)
        try:
            pages = [reader.conversations() for _ in range(1000)]
        finally:
            stop.set()
        changing.result()
    assert {len(page) for page in pages} == {1} and {page[0].state for page in pages} == {"idle", "blocked"}
