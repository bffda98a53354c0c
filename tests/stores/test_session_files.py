import codecs
import os
import stat

import pytest

from retinue import TranscriptError
from retinue.stores import ClaimLost, InUse, disk, log_files
from retinue.stores.base import EVENTS
from retinue.stores.session_files import SessionFiles

from support.stores import claim, line, numbers, output, put


@pytest.fixture
def store(tmp_path):
    store = SessionFiles(tmp_path / "state/a.jsonl")
    yield store
    store.close()


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def saved(tmp_path, data):
    (tmp_path / "a.jsonl").write_bytes(data)
    return SessionFiles(tmp_path / "a.jsonl")


def test_the_files_are_private(store):
    held = claim(store)
    put(store, held, *(line(1, log) for log in ("", "x-1", "x-1/y-2", EVENTS)), blobs={"r.txt": b"r"})
    held.release()
    below = ["events.log", "results/r.txt", "x-1.jsonl", "x-1.jsonl.d/y-2.jsonl"]
    assert files(store.path.parent) == ["a.jsonl", *(f"a.jsonl.d/{name}" for name in below), "a.jsonl.lock"]
    assert {
        stat.S_IMODE(path.stat().st_mode) for path in [store.path.parent, *store.path.parent.rglob("*")]
    } == {
        0o600,
        0o700,
    }
    assert store.locate("a", "x-1/y-2") == store.path.parent / "a.jsonl.d/x-1.jsonl.d/y-2.jsonl"
    assert store.locate("a", blob="r.txt").read_bytes() == b"r"


def test_a_childs_result_from_release_0_1_is_found(store):
    results = store.path.parent / "a.jsonl.d/x-1.jsonl.d/results"
    results.mkdir(parents=True)
    (results / "result-1.txt").write_text("old")
    (store.path.parent / "a.jsonl.d/x-1.jsonl").touch()
    assert store.blob("a", "result-1.txt") == b"old"
    assert store.blob("a", "../x-1.jsonl") is None


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\n\n", b"\r\n \r\n"])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("last_end", [True, False])
def test_a_file_saved_by_an_editor_reads_like_a_clean_one(tmp_path, end, mark, last_end):
    clean = [line(number, text="x" * (number * 37 % 900)).data for number in range(1, 801)]
    store = saved(tmp_path, mark + end.join(clean) + end * last_end)
    for after in (0, 1, 400, 799, 800):
        assert list(store.read("a", "", after)) == clean[after:]
    assert list(store.read_back("a", "")) == clean[::-1]
    held = claim(store)
    assert (held.mend(""), put(store, held, line(801)), numbers(store)[-2:]) == (None, None, [800, 801])


def test_a_place_is_found_without_reading_what_is_before_and_no_file_stays_open(tmp_path, monkeypatch):
    store = saved(tmp_path, b"".join(line(number).data + b"\n" for number in range(1, 50_001)))
    looked, head = [], log_files._head
    monkeypatch.setattr(log_files, "_head", lambda data: looked.append(data) or head(data))
    open_before = os.listdir("/dev/fd")
    readers = [store.read("a", "", 30_000), store.read_back("a", "")]
    assert [next(reader) for reader in readers] == [line(30_001).data, line(50_000).data]
    assert len(looked) < 200 and os.listdir("/dev/fd") == open_before


def test_a_last_line_torn_at_any_byte_is_read_as_it_is_and_mended(tmp_path):
    lines = [line(1).data, line(2, text="é").data]
    whole = b"\n".join(lines)
    for size in range(1, len(whole) + 1):
        store, pieces = saved(tmp_path, whole[:size]), whole[:size].split()
        assert list(store.read("a", "")) == pieces
        held, kept = claim(store), [piece for piece in pieces if piece in lines]
        assert bool(held.mend("")) == (kept != pieces)
        assert put(store, held, line(len(kept) + 1)) is None
        assert list(store.read("a", "")) == [*kept, line(len(kept) + 1).data]
        store.close()


@pytest.mark.parametrize(
    "data",
    [
        b"my notes",
        b"my\nnotes\n",
        b'{"role": "user"}\n',
        b'{"v":3,"id":1}',
        b'{"v":1,"id":1}\r{"v":1,"id":2}\r',
    ],
)
def test_a_file_that_is_no_transcript_is_left_alone(tmp_path, data):
    store = saved(tmp_path, data)
    held = claim(store)
    assert held.mend("") is None
    assert "not a transcript" in str(put(store, held, line(1)))
    assert (tmp_path / "a.jsonl").read_bytes() == data


def test_a_path_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "a.jsonl").mkdir()
    store = SessionFiles(tmp_path / "a.jsonl")
    for _ in range(2):  # the first refusal must not keep the lock
        with pytest.raises(TranscriptError, match=r"cannot open .*a\.jsonl: Is a directory"):
            claim(store)
    with pytest.raises(TranscriptError, match=r"cannot read .*a\.jsonl: Is a directory"):
        numbers(store)


@pytest.mark.parametrize("name", ["run.jsonl", "notes.txt", ".hidden", "100%.jsonl"])
def test_a_file_may_have_any_name(tmp_path, name):
    store = SessionFiles(tmp_path / "new" / name)
    assert (store.is_held, numbers(store, store.id), list(tmp_path.iterdir())) == (False, [], [])
    assert (put(store, claim(store, store.id), line(1)), store.is_held) == (None, True)
    store.close()
    assert files(tmp_path / "new") == [name, f"{name}.lock"]


@pytest.mark.parametrize("first", ["", "x-1"])
def test_a_tree_has_one_writer_whichever_of_its_files_is_opened(store, first):
    put(store, claim(store), line(1), line(1, "x-1"))
    store.close()
    writer = SessionFiles(store.locate("a", first))
    assert put(writer, claim(writer, writer.id), line(2)) is None
    for log in ("", "x-1"):
        other = SessionFiles(store.locate("a", log))
        with pytest.raises(InUse, match="is in use: another process or Session"):
            claim(other, other.id)
    writer.close()
    assert (numbers(store, log=first), claim(store).held) == ([1, 2], True)


@pytest.mark.guarantee("store.acknowledged")
def test_a_repeat_is_stored_once_and_a_gap_never(store):
    held = claim(store)
    assert [put(store, held, line(1)), put(store, held, line(1), line(2))] == [None, None]
    assert isinstance(put(store, held, line(3), line(2, "x-1")), ClaimLost)
    assert (store.logs("a"), numbers(store)) == ([""], [1, 2])
    store.path.write_bytes(line(1).data + b"\n")
    assert isinstance(put(store, held, line(3)), ClaimLost)
    assert numbers(store) == [1]


@pytest.mark.guarantee("store.acknowledged")
def test_every_file_that_is_written_is_synced_and_so_is_each_folder_that_gains_one(store, monkeypatch):
    held, synced = claim(store), set()
    monkeypatch.setattr(disk, "sync_file", lambda file: synced.add(os.fstat(file).st_ino))
    put(store, held, line(1), line(1, "x-1/y-2"), blobs={"key": b"x"})
    made = [path for path in (store.path.parent, *store.path.parent.rglob("*")) if path.suffix != ".lock"]
    assert synced == {path.stat().st_ino for path in made}
    synced.clear()
    put(store, held, line(2))
    assert synced == {store.path.stat().st_ino}


def test_a_crash_in_any_write_leaves_a_prefix_of_the_batch(tmp_path):
    code = """
        import itertools
        def write_until(point):
            store = SessionFiles(f"{sys.argv[1]}/{point}/a.jsonl")
            writes, pwrite = itertools.count(), os.pwrite
            def dying(file, data, offset):
                if next(writes) == point:
                    pwrite(file, data[: len(data) // 2], offset)
                    os._exit(1)
                return pwrite(file, data, offset)
            os.pwrite = dying
            put(store, claim(store), line(1), line(1, "x-1"), line(2), blobs={"key": b"whole"})
            os._exit(0)
        for point in itertools.count():
            if not os.fork():
                write_until(point)
            if not os.wait()[1]:
                break
    """
    output(code, tmp_path)
    left = []
    for folder in sorted(tmp_path.iterdir()):
        store = SessionFiles(folder / "a.jsonl")
        held = claim(store)
        held.mend(""), held.mend("x-1")
        left.append((store.blob("a", "key"), numbers(store), numbers(store, log="x-1")))
    lines = [([], []), ([1], []), ([1], [1]), ([1, 2], [1])]
    assert left == [(None, [], []), *((b"whole", *each) for each in lines)]


def test_a_write_that_does_not_fit_leaves_no_line_of_its_batch(tmp_path):
    code = """
        import resource
        store = SessionFiles(sys.argv[1])
        held = claim(store)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        print(put(store, held, line(1), line(1, "x-1"), line(2, text="x" * 20_000)), store.logs("a"))
        print(put(store, held, line(1)), numbers(store))
    """
    path = tmp_path / "a.jsonl"
    assert output(code, path) == f"cannot write {path}: File too large []\nNone [1]\n"


def test_running_out_of_descriptors_is_waited_out(tmp_path):
    code = """
        import contextlib, resource, threading
        from retinue.system import shortage
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        store, hoard = SessionFiles(sys.argv[1]), []
        def starved(work, relief=True):
            with contextlib.suppress(OSError):
                while True:
                    hoard.append(os.dup(0))
            if relief:
                threading.Timer(0.05, lambda: [os.close(hoard.pop()) for _ in range(3)]).start()
            return work()
        held = starved(lambda: claim(store))
        print(starved(lambda: put(store, held, line(1))), starved(lambda: numbers(store)))
        shortage.TRIES = 5
        print(type(starved(lambda: put(store, held, line(2)), relief=False)).__name__)
        os.close(hoard.pop())
        print(put(store, held, line(2)), numbers(store))
    """
    assert output(code, tmp_path / "a.jsonl") == "None [1]\nStoreUnreachable\nNone [1, 2]\n"


def test_a_forked_child_leaves_the_parents_claim_alone(tmp_path):
    code = """
        store = SessionFiles(sys.argv[1])
        held = claim(store)
        if not os.fork():
            print(held.held, type(put(store, held, line(1))).__name__)
            store.close()
            sys.exit()
        os.wait()
        print(store.is_held, put(store, held, line(1)))
    """
    assert output(code, tmp_path / "a.jsonl") == "False ClaimLost\nTrue None\n"
