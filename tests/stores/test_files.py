import codecs
import fcntl
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue import TranscriptError
from retinue.stores import FileStore, InUse, log_files, names
from retinue.stores.base import EVENTS
from retinue.stores.opening import open_store

from support.stores import claim, line, numbers, program, put


@pytest.fixture
def store(tmp_path):
    store = FileStore(tmp_path / "state")
    yield store
    store.close()


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def saved(tmp_path, data):
    (tmp_path / "a.jsonl").write_bytes(data)
    return FileStore(tmp_path)


def test_the_files_are_private_and_a_release_leaves_no_journal(store):
    held = claim(store)
    put(store, held, *(line(1, log) for log in ("", "x-1", "x-1/y-2", EVENTS)), blobs={"r.txt": b"r"})
    held.release()
    below = ["events.log", "results/r.txt", "x-1.jsonl", "x-1.jsonl.d/y-2.jsonl"]
    assert files(store.folder) == ["a.jsonl", *(f"a.jsonl.d/{name}" for name in below), "a.jsonl.lock"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in [store.folder, *store.folder.rglob("*")]} == {
        0o600,
        0o700,
    }
    assert store.locate("a", "x-1/y-2") == store.folder / "a.jsonl.d/x-1.jsonl.d/y-2.jsonl"
    assert store.locate("a", blob="r.txt").read_bytes() == b"r"
    store.delete("a")
    assert list(store.folder.iterdir()) == []


@given(st.text(st.sampled_from("./\\%2Ee\0\n é\udcff\ud800"), min_size=1, max_size=12))
def test_an_id_becomes_one_plain_name_and_comes_back(id):
    name = names.escape(id)
    assert names.unescape(name) == id
    assert not name.startswith(".") and not {"/", "\0"} & set(name)


@pytest.mark.parametrize("id", ["", "x" * 201, "/" * 67])
def test_an_id_of_the_wrong_length_is_refused(store, id):
    with pytest.raises(TranscriptError, match="1 to 200 bytes"):
        claim(store, id)
    assert claim(store, "x" * 200).held


def test_where_letter_case_is_ignored_two_ids_never_share_a_file(store, monkeypatch):
    claim(store, "Ann").release()
    exists = os.path.exists
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(os.path, "exists", lambda path: exists(str(path).replace("/ann.", "/Ann.")))
    with pytest.raises(TranscriptError, match="spelt differently"):
        claim(store, "ann")
    assert claim(store, "Ann").held


@pytest.mark.parametrize("name", ["run.jsonl", "notes.txt", ".hidden", "100%.jsonl"])
def test_a_file_of_any_name_is_a_store(tmp_path, name):
    store, id = FileStore.of_file(tmp_path / "new" / name)
    assert (store.conversations(), numbers(store, id), list(tmp_path.iterdir())) == ([], [], [])
    assert put(store, claim(store, id), line(1)) is None
    assert [(stored.id, stored.held) for stored in store.conversations()] == [(id, True)]
    store.close()
    assert files(tmp_path / "new") == [name, f"{name}.lock"]


@pytest.mark.parametrize("first", ["folder", "root", "child"])
def test_every_way_to_a_tree_excludes_every_other(store, first):
    held = claim(store)
    put(store, held, line(1), line(1, "x-1"))
    held.release()
    ways = {
        "folder": lambda: (FileStore(store.folder), "a"),
        "root": lambda: FileStore.of_file(store.locate("a")),
        "child": lambda: FileStore.of_file(store.locate("a", "x-1")),
    }
    owner, id = ways[first]()
    assert put(owner, claim(owner, id), line(2)) is None
    for way in ways.values():
        assert way()[0].conversations()[0].held
        with pytest.raises(InUse, match="is in use: another process or Session"):
            claim(*way())
    owner.close()
    assert numbers(store, log="x-1" if first == "child" else "") == [1, 2]
    assert claim(store).held


def test_the_lock_of_release_0_1_is_honoured_both_ways(tmp_path):
    store, id = FileStore.of_file(tmp_path / "a.jsonl")
    with open(tmp_path / "a.jsonl.lock", "w") as old:
        fcntl.flock(old, fcntl.LOCK_EX)
        for each in (store, FileStore(tmp_path)):
            with pytest.raises(InUse):
                claim(each, id)
        fcntl.flock(old, fcntl.LOCK_UN)
        claim(store, id)
        with pytest.raises(BlockingIOError):
            fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_claims_work_without_hard_links(store, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    for id in "ab":
        assert put(store, claim(store, id), line(1)) is None
        with pytest.raises(InUse):
            claim(FileStore(store.folder), id)


def test_finished_is_remembered_until_someone_else_adds_to_the_file(store):
    held = claim(store)
    put(store, held, line(1), unfinished=False)
    held.release()
    claim(store).release()
    assert FileStore(store.folder).conversations(unfinished=True) == []
    with open(store.locate("a"), "ab") as file:
        file.write(line(2).data + b"\n")
    assert [stored.unfinished for stored in store.conversations(unfinished=True)] == [None]


def test_a_childs_result_from_release_0_1_is_found(store):
    results = store.folder / "a.jsonl.d/x-1.jsonl.d/results"
    results.mkdir(parents=True)
    (results / "result-1.txt").write_text("old")
    (store.folder / "a.jsonl.d/x-1.jsonl").touch()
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
        b'{"v":2,"id":1}',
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
    store = FileStore(tmp_path)
    for _ in range(2):  # the first refusal must not keep the lock
        with pytest.raises(TranscriptError, match=r"cannot open .*a\.jsonl: Is a directory"):
            claim(store)
    with pytest.raises(TranscriptError, match=r"cannot read .*a\.jsonl: Is a directory"):
        numbers(store)


def test_a_copy_of_a_folder_in_use_opens(store, tmp_path):
    put(store, claim(store), line(1))
    copy = FileStore(shutil.copytree(store.folder, tmp_path / "copy"))
    assert (put(copy, claim(copy), line(2)), numbers(copy), numbers(store)) == (None, [1, 2], [1])


def test_a_store_is_opened_from_its_name_and_loads_no_driver_for_a_folder(tmp_path):
    assert open_store("~/state").folder == Path.home().resolve() / "state"
    for text in ("", "mysql://me:s3cret@127.0.0.1/db"):
        with pytest.raises(TranscriptError, match="a folder or a postgresql") as refusal:
            open_store(text)
        assert "s3cret" not in str(refusal.value)
    code = """
        from retinue.stores.opening import open_store
        print("psycopg" in sys.modules)
        sys.modules["psycopg"] = None
        try:
            open_store("postgres://127.0.0.1/db")
        except Exception as error:
            print(error)
    """
    with program(code) as process:
        assert (
            process.stdout.read() == "False\nPostgresStore needs psycopg: pip install 'retinue[postgres]'\n"
        )
