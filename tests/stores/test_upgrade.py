"""Stores that the first release with stores wrote. `support/first_stores.py` has their story."""

import contextlib
import fcntl
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from retinue import TranscriptError
from retinue.stores import FileStore, InUse, upgrade
from retinue.stores.base import EVENTS
from retinue.stores.opening import open_store
from retinue.stores.session_files import SessionFiles

from support.first_stores import REPORT, story
from support.postgres import sql
from support.stores import claim, line

SAMPLES = Path(__file__).with_name("first")
CUT, CUT_FILE = "cut/short", "cut%2Fshort.jsonl"
LOGS = ["", EVENTS, "worker-1", "worker-2", "worker-3"]

pytestmark = pytest.mark.guarantee("store.upgrade")


def contents(folder):
    """What it has from before the upgrade, but for claims."""
    files = [path for path in folder.rglob("*") if path.suffix in (".jsonl", ".log", ".txt")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


class Folder:
    def __init__(self, tmp_path):
        self.place = shutil.copytree(SAMPLES / "folder", tmp_path / "state")

    def old_lines(self, id, log):
        files = SessionFiles(self.place / (CUT_FILE if id == CUT else f"{id}.jsonl"))
        return list(files.read(id, log))

    def old_ids(self):
        return {path.name.partition(".")[0] for path in self.place.glob("*.jsonl*")}

    @contextlib.contextmanager
    def held(self):
        with open(self.place / f"{CUT_FILE}.writer") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)
            yield


class Tables:
    def __init__(self, dsn):
        self.place = dsn
        sql(dsn, (SAMPLES / "tables.sql").read_text() + "UPDATE retinue_claims SET expires = now()")

    def old_lines(self, id, log):
        which = f"conversation = '{id.replace('/', '%2F')}' AND log = '{log}'"
        return [
            row[0] for row in sql(self.place, f"SELECT data FROM retinue_lines WHERE {which} ORDER BY number")
        ]

    def old_ids(self):
        tables = "SELECT conversation FROM retinue_lines UNION SELECT conversation FROM retinue_blobs"
        return {id for (id,) in sql(self.place, f"{tables} UNION SELECT id FROM retinue_conversations")}

    @contextlib.contextmanager
    def held(self):
        sql(self.place, "UPDATE retinue_claims SET expires = now() + '1 hour'")
        yield
        sql(self.place, "UPDATE retinue_claims SET expires = now()")


@pytest.fixture(params=["folder", pytest.param("tables", marks=pytest.mark.postgres)])
def old(request, tmp_path):
    return Folder(tmp_path) if request.param == "folder" else Tables(request.getfixturevalue("dsn"))


@pytest.fixture
def opened(old):
    with contextlib.ExitStack() as stores:
        yield lambda: stores.enter_context(contextlib.closing(open_store(str(old.place))))


def check_whole(store, old):
    listed = {each.id: (each.state, each.spent.total_tokens) for each in store.conversations()}
    assert (listed, store.usage().total_tokens) == ({"done": ("idle", 9), CUT: ("suspended", 5)}, 14)
    for id in listed:
        assert store.logs(id) == LOGS
        assert [list(store.read(id, log)) for log in LOGS] == [old.old_lines(id, log) for log in LOGS]
        assert store.blob(id, "result-2ebf46a0bcc32000.txt").decode() == REPORT


def test_replicas_that_start_together_copy_everything_once(old, opened):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda store: check_whole(store, old), [opened() for _ in range(4)]))
    assert [held.conversation for held in opened().claim_due(9, print)] == [CUT]


async def test_one_that_was_killed_goes_on_to_the_right_end(old, opened):
    effects, asked, before = [], [], len(old.old_lines(CUT, EVENTS))

    async def permit(request):
        asked.append(request.tool)
        return "later"

    async with story(opened(), effects, permit) as host:
        [run] = await host.resume_all()
        async with host.conversation(id=CUT) as chat:
            [prompt] = await chat.prompts()
            assert prompt.tool == "pay" and await chat.answer(prompt.id, "once")
            assert (await run.result).text == "ANSWER[quick] ANSWER[payer] ANSWER[doer] heron"
            cursors = []
            async for event in chat.events(after=str(before - 1)):
                cursors.append(int(event.cursor))
                if len(cursors) == 5:
                    break
    assert cursors == list(range(before, before + 5))
    assert ([each for each in effects if each != "request"], "deploy" in asked) == (["pay", "deploy"], False)
    assert (opened().usage().total_tokens, opened().find(CUT).state) == (18, "idle")


def test_an_upgrade_that_is_cut_short_after_any_step_goes_on(old, opened, monkeypatch):
    adopt = upgrade.adopt

    def dying_after(count):
        def dying(run, conversations):
            steps = itertools.count()

            def run_some(script):
                if next(steps) == count:
                    run([*script, ("SELECT power_cut()", {})])
                return run(script)

            adopt(run_some, conversations)

        return dying

    for count in (0, 1):
        for _ in range(2):
            monkeypatch.setattr(upgrade, "adopt", dying_after(count))
            with pytest.raises(TranscriptError, match="power_cut"):
                opened().conversations()
    monkeypatch.undo()
    check_whole(opened(), old)


def test_while_an_old_process_has_a_conversation_the_store_is_refused_by_name(old, opened):
    store = opened()
    with old.held(), pytest.raises(TranscriptError, match="earlier Retinue has the conversation 'cut/short'"):
        claim(store, "done")
    check_whole(store, old)


def test_deleting_takes_the_old_data_too(old, opened):
    opened().delete(CUT)
    assert (old.old_ids(), [each.id for each in opened().conversations()]) == ({"done"}, ["done"])


@pytest.mark.postgres
def test_an_old_replica_can_claim_nothing_afterwards(dsn):
    with contextlib.closing(open_store(Tables(dsn).place)) as store:
        store.conversations()
    with pytest.raises(psycopg.IntegrityError, match="newer_retinue"):
        sql(dsn, "INSERT INTO retinue_claims VALUES ('done', 'old', 1, now())")


@pytest.mark.parametrize("way", ["store", "session"])
def test_a_write_that_a_crash_had_torn_is_completed_from_the_journal(tmp_path, way):
    folder = Folder(tmp_path).place
    (folder / CUT_FILE).write_bytes((folder / CUT_FILE).read_bytes()[:-700])
    shutil.rmtree(folder / f"{CUT_FILE}.d")
    with contextlib.closing(
        FileStore(folder) if way == "store" else SessionFiles(folder / CUT_FILE)
    ) as store:
        claim(store, CUT)
    assert contents(folder) == contents(SAMPLES / "folder")
    assert not list(folder.glob("*.writer"))


def test_a_session_is_in_use_while_an_old_store_has_it(tmp_path):
    old = Folder(tmp_path)
    with old.held(), pytest.raises(InUse):
        claim(SessionFiles(old.place / CUT_FILE), CUT)


def test_other_files_are_left_alone_and_a_transcript_of_unknown_state_is_due(tmp_path):
    others = {"data.jsonl": b'{"id": 1}\n', "notes.jsonl": b"\xff my notes", "empty.jsonl": b""}
    for name, data in {**others, "a.jsonl": b'\xef\xbb\xbf%b\r\n{"v":1,"id' % line(1).data}.items():
        (tmp_path / name).write_bytes(data)
    with contextlib.closing(FileStore(tmp_path)) as store:
        assert [(each.id, each.state) for each in store.conversations()] == [("a", "suspended")]
        assert list(store.read("a", "")) == [line(1).data]
        for id in ("a", "data", "notes", "empty"):
            store.delete(id)
    assert contents(tmp_path) == others
