import contextlib
import itertools
import queue
import random
import sqlite3
import stat
import subprocess
import threading

import pytest

from retinue import TranscriptError
from retinue.protocol import Spent
from retinue.stores import Batch, FileStore, InUse, Item, Standing
from retinue.stores.base import POSTED
from retinue.stores.sqlite import in_memory

from support.stores import claim, eventually, line, numbers, output, program, put, work_together


@pytest.fixture
def opened(tmp_path):
    with contextlib.ExitStack() as stores:
        yield lambda **options: stores.enter_context(contextlib.closing(FileStore(tmp_path / "s", **options)))


def test_reading_makes_nothing_and_what_writing_makes_is_private(opened):
    store = opened()
    assert (store.conversations(), store.find("a"), store.next_due(), numbers(store)) == ([], None, None, [])
    assert not store.folder.exists()
    store.listen(print)
    put(store, claim(store), line(1))
    made = [store.folder, *store.folder.rglob("*")]
    assert len(made) == 7 and {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o600, 0o700}
    store.close()
    assert sorted(path.name for path in store.folder.rglob("*")) == ["retinue.db", "retinue.db-processes"]


@pytest.mark.guarantee("store.acknowledged")
@pytest.mark.parametrize(("options", "level"), [({}, "FULL"), ({"sync": False}, "NORMAL")])
def test_an_append_or_a_post_is_one_commit_which_is_synced_by_default(opened, monkeypatch, options, level):
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **rest):
        connection = connect(*arguments, **rest)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    store = opened(**options)
    claims = [claim(store, f"c{number}") for number in range(10)]
    statements.clear()
    store.append([Batch(each, [line(1, f"x-{n}") for n in range(10)]) for each in claims])
    store.post("a", Item("k", b""))
    commits = [each for each in statements if each.startswith(("PRAGMA", "COMMIT"))]
    assert commits == [f"PRAGMA synchronous = {level}", "COMMIT"] * 2


@pytest.mark.guarantee("store.atomic")
def test_a_writer_that_is_killed_leaves_whole_batches_and_no_claim(opened):
    code = """
        import itertools
        store = FileStore(sys.argv[1])
        held = claim(store)
        for n in itertools.count(1):
            put(store, held, line(n), line(n, "x-1"), blobs={"n": b"%d" % n}, spent=Spent(input_tokens=n))
            print(n)
    """
    store = opened()
    with program(code, store.folder) as process:
        acknowledged = [process.stdout.readline() for _ in range(30)]
        with pytest.raises(InUse):
            claim(store)
        process.kill()
        acknowledged += process.stdout.readlines()
    claim(store)
    last = numbers(store)[-1]
    assert last >= len(acknowledged) and numbers(store, log="x-1") == list(range(1, last + 1))
    assert (store.blob("a", "n"), store.usage()) == (b"%d" % last, Spent(input_tokens=last))


def test_thousands_of_claims_need_few_descriptors_and_end_with_their_process(opened):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        store, working = FileStore(sys.argv[1]), Standing("working", 1.0)
        print(set(store.append([Batch(claim(store, f"c{n}"), [], standing=working) for n in range(2000)])))
        if not os.fork():
            print("forked")
        sys.stdin.read()
    """
    store = opened()
    with program(code, store.folder) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["{None}\n", "forked\n"]
        assert (store.claim_due(1, print), store.next_due(), store.find("c7").held) == ([], None, True)
        process.kill()
        process.wait()
        assert (store.next_due(), store.find("c7").held, len(store.claim_due(500, print))) == (1, False, 500)


def test_a_full_disk_fails_only_the_batch_that_does_not_fit(opened):
    code = """
        import resource
        store = FileStore(sys.argv[1])
        claims = [claim(store, id) for id in "abc"]
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        lines = [line(1)], [line(1, "x-1"), line(1, text="x" * 2**21)], [line(1)]
        print(*(type(failure).__name__ for failure in store.append(list(map(Batch, claims, lines)))))
        print(store.logs("b"), put(store, claims[1], line(1)))
    """
    store = opened()
    assert output(code, store.folder) == "NoneType TranscriptError NoneType\n[] None\n"
    assert [numbers(store, id) for id in "abc"] == [[1]] * 3


def test_a_forked_child_has_its_own_claims_and_its_writes_outlast_the_parents_close(opened):
    code = """
        store = FileStore(sys.argv[1])
        held, (child_waits, parent_says), (parent_waits, child_says) = claim(store), os.pipe(), os.pipe()
        if not os.fork():
            print(held.held, type(put(store, held, line(1))).__name__)
            held.release()
            own = claim(store, "b")
            os.write(child_says, b"!"), os.read(child_waits, 1)
            print(put(store, own, line(1)))
            os._exit(0)
        os.read(parent_waits, 1)
        print(put(store, held, line(1)), store.find("b").held)
        store.close()
        os.write(parent_says, b"!"), os.wait()
    """
    store = opened()
    assert output(code, store.folder) == "False ClaimLost\nNone True\nNone\n"
    assert (numbers(store), numbers(store, "b")) == ([1], [1])


def test_signals_reach_other_processes_and_a_dead_listener_is_forgotten(opened):
    code = """
        store = FileStore(sys.argv[1])
        store.listen(lambda id, data: data == b"posted" or store.signal((id, b"posted")))
        print("listening")
        sys.stdin.read()
    """
    store, heard = opened(), queue.SimpleQueue()
    store.listen(lambda *signal: heard.put(signal))
    with program(code, store.folder) as process:
        process.stdout.readline()
        store.signal(("a/\n", b"\n" * 4096))
        assert [heard.get(timeout=10) for _ in range(2)] == [("a/\n", b"\n" * 4096), ("a/\n", POSTED)]
    store.signal(("a", b""))
    assert len(list(store.folder.rglob("*.pipe"))) == 1


def test_stores_that_start_together_take_each_item_once(opened):
    work_together([opened(sync=False) for _ in range(3)])


@pytest.mark.guarantee("fleet.erase")
def test_nothing_of_a_deleted_conversation_is_left_in_any_file(opened):
    """Short rows among deletions are what makes SQLite move rows, and leave copies of them behind."""
    store, choose, names, live = opened(sync=False), random.Random(1), itertools.count(), {}
    for _ in range(2500):
        while len(live) < 30:
            live[claim(store, f"c{next(names)}")] = 0
        held = choose.choice(list(live))
        said = f"<said in {held.conversation}>"
        if choose.random() < 0.04:
            store.delete(held.conversation)
            assert files_with(said, store.folder) == ""
            del live[held]
            continue
        said *= choose.choice([1, 2, 3, 5, 8, 8, 20, 400])
        number = live[held] = live[held] + 1
        store.post(held.conversation, Item(str(number), said.encode()))
        rest = {"blobs": {f"k{number % 3}": said.encode()}, "taken": [str(number - 2)]}
        assert put(store, held, line(number, text=said), **rest) is None
    assert all(len(numbers(store, held.conversation)) == last for held, last in live.items())


def test_the_space_of_deleted_conversations_comes_back(opened):
    store = opened(sync=False)
    for id in "abcd":
        put(store, claim(store, id), *(line(number, text="x" * 1000) for number in range(1, 1001)))
    sizes = []
    for id in "abc":
        store.delete(id)
        sizes.append((store.folder / "retinue.db").stat().st_size)
    assert sizes[-1] < sizes[0] / 3 and len(numbers(store, "d")) == 1000


def files_with(text, folder):
    """In another process, since to close the database's file here would drop SQLite's locks on it."""
    return subprocess.run(["grep", "-rlF", text, folder], capture_output=True, text=True, check=False).stdout


def test_a_file_that_is_no_database_or_a_newer_one_is_refused_and_left_alone(opened):
    store = opened()
    claim(store)
    store.close()
    path = store.folder / "retinue.db"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("INSERT INTO retinue_version VALUES (3)")
    with pytest.raises(TranscriptError, match=r"retinue\.db have version 3"):
        claim(store)
    path.write_text("my notes" * 100)
    with pytest.raises(TranscriptError, match=r"retinue\.db: file is not a database"):
        claim(store)
    assert path.read_text() == "my notes" * 100


def test_usage_is_counted_from_a_minute_and_by_the_day_in_utc(monkeypatch):
    store, midnight = in_memory(), 1_798_761_600
    held = store.claim("a", print, "acme")
    for number, second in enumerate((-61, -60, -1, 0, 86_400), 1):
        monkeypatch.setattr("time.time", lambda second=second: midnight + second)
        put(store, held, spent=Spent(output_tokens=number))
    since = [store.usage(since=midnight + second).output_tokens for second in (-61, -60, -1, 0, 60, 86_460)]
    assert since == [5, 4, 4, 2, 1, None]
    days = [(day.owner, day.day, day.spent.output_tokens) for day in store.daily_usage(since=midnight - 60)]
    assert days == [("acme", "2026-12-31", 2), ("acme", "2027-01-01", 1), ("acme", "2027-01-02", 1)]


def test_the_store_in_memory_starts_no_thread_and_keeps_its_data_when_closed():
    threads, store = set(threading.enumerate()), in_memory()
    store.listen(lambda *signal: None)
    put(store, claim(store), line(1), standing=Standing("working", 1.0))
    assert set(threading.enumerate()) <= threads
    store.close()
    assert ([held.conversation for held in store.claim_due(1, print)], numbers(store)) == (["a"], [1])


@pytest.mark.guarantee("store.outage")
def test_a_release_that_met_a_locked_database_is_made_later_though_its_process_is_idle(tmp_path, monkeypatch):
    monkeypatch.setattr("retinue.stores.sqlite.BUSY_SECONDS", 0.01)
    with contextlib.closing(FileStore(tmp_path)) as store:
        claim = store.claim("c", None)
        with contextlib.closing(sqlite3.connect(tmp_path / "retinue.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            claim.release()
            assert store.find("c").held
        eventually(lambda: not store.find("c").held)
