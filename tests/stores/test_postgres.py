import contextlib
import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from retinue import TranscriptError
from retinue.stores import Batch, ClaimLost, InUse, Line, PostgresStore, StoreUnreachable
from retinue.stores.opening import open_store

from support.stores import claim, eventually, line, numbers, program, put

pytestmark = pytest.mark.postgres
LEASE = 1.5


@pytest.fixture
def replica(dsn):
    with contextlib.ExitStack() as stores:
        yield lambda **options: stores.enter_context(contextlib.closing(PostgresStore(dsn, **options)))


def take_over(store, conversation="a"):
    def attempt():
        with contextlib.suppress(InUse):
            return claim(store, conversation)

    return eventually(attempt)


def sql(dsn, statement):
    with psycopg.connect(dsn, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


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
    sql(dsn, "INSERT INTO retinue_version VALUES (2)")
    with pytest.raises(TranscriptError, match="version 2") as refusal:
        claim(replica())
    assert not isinstance(refusal.value, StoreUnreachable)


def test_two_thousand_claims_outlast_their_lease_on_a_few_connections(replica, dsn):
    store = replica(lease=3)
    with ThreadPoolExecutor(16) as threads:
        claims = list(threads.map(lambda number: claim(store, f"c{number}"), range(2000)))
    [(expiry,)] = sql(dsn, "SELECT max(expires) FROM retinue_claims")
    eventually(lambda: sql(dsn, f"SELECT now() > '{expiry}'") == [(True,)])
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
    bad, good = Batch(claim(store), [line(1), line(2**63)]), Batch(claim(store, "b"), [line(1)])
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
    sql(dsn, "UPDATE retinue_claims SET expires = now()")
    claim(new).release()
    assert stale.held
    for _ in range(2):
        assert isinstance(put(old, stale, line(1), blobs={"key": b"x"}), ClaimLost)
    assert (lost, stale.held, new.logs("a"), new.blob("a", "key")) == ([1], False, [], None)


def test_a_writer_stuck_in_a_transaction_does_not_block_the_takeover(replica, dsn):
    claim(replica(lease=600))
    [(name,)] = sql(dsn, "UPDATE retinue_claims SET expires = now() RETURNING writer")
    with contextlib.closing(psycopg.connect(dsn, application_name=name)) as stuck:
        stuck.execute("SELECT FROM retinue_claims FOR KEY SHARE")
        assert claim(replica()).held
        with pytest.raises(psycopg.OperationalError):
            stuck.commit()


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
    monkeypatch.setattr("retinue.stores.postgres._APPEND_SECONDS", 0.5)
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
        print(put(store, held, line(2)), numbers(store), numbers(store, "b"))
    """
    with program(code, dsn) as process:
        assert process.stdout.read() == "False ClaimLost None\nNone [2] [1]\n"


@pytest.mark.parametrize("password", ["wrong-s3cret", "x@s3cret", "x/s3cret", "s3cret%zz", "s3cret x"])
def test_no_error_shows_the_password(dsn, postgres, password):
    with pytest.raises(TranscriptError, match="PostgreSQL") as refusal:
        claim(open_store(dsn.replace(postgres.password, password)))
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))
    assert postgres.password not in repr(open_store(dsn))
