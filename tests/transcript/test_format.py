import codecs
import contextlib
import json
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest

from retinue import AgentLoop, Session, TranscriptError
from retinue.protocol import Message, Reply, Spent
from retinue.protocol.records import PAYLOADS
from retinue.system.handle import core_of

from support.harness import Model, call, events_of, everywhere, of_type, records, start, subagents, task

pytestmark = pytest.mark.guarantee("transcript.format")
SAMPLE = Path(__file__).with_name("version-1.jsonl")  # files like it exist: never regenerate it
LATER_SAMPLE = SAMPLE.with_name("version-1-resumed.jsonl")  # nor this, which has the types added since


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def sample(path):
    return Path(shutil.copy(SAMPLE, path))


def add(path, data):
    path.write_bytes(path.read_bytes() + data)


def test_the_samples_have_every_type_and_each_reads_without_loss():
    files = sorted(SAMPLE.parent.rglob("*.jsonl"))
    read = [record for file in files for record in Session.read(file)]
    assert {record.type for record in read} == {*PAYLOADS, "ticket-updated"}
    for line in (line for file in files for line in records(file) if line["v"] == 2):
        if (kind := PAYLOADS.get(line["type"])) and "attachments" not in str(line):
            assert json.loads(msgspec.json.encode(msgspec.convert(line["payload"], kind))) == line["payload"]


def test_version_1_loses_nothing_as_it_is_converted():
    lines, read = records(LATER_SAMPLE), msgspec.to_builtins(Session.read(LATER_SAMPLE))
    changed = ("subagent-report", "subagent-settled", "checkpoint", "run-started")
    assert [each | {"v": 1} for each in read if each["type"] not in changed] == [
        line for line in lines if line["type"] not in changed
    ]
    assert [each["payload"]["result"] for each in read if each["type"] == "subagent-settled"] == [
        report["text"] for report in records(LATER_SAMPLE, "subagent-report")
    ]


def test_a_missing_line_is_named_and_left_alone(sample):
    lines = sample.read_bytes().splitlines(keepends=True)
    sample.write_bytes(before := b"".join(lines[:4] + lines[5:]))
    with pytest.raises(TranscriptError, match="has lost its line 5"):
        Session(sample)
    assert sample.read_bytes() == before


@everywhere
async def test_the_sample_opens_whole_and_goes_on(system, sample):
    model = Model(task())
    with Session(sample) as session:
        assert (session.meta, session.warnings) == ({"ticket": "T-12"}, [])
        stored = session.messages()
        await AgentLoop([model], provider=subagents(system), session=session).run("And now?").drained
    *history, prompt = model.requests[0].messages
    assert len(stored) == len(records(SAMPLE, "message"))
    assert [index for index, (a, b) in enumerate(zip(history, stored, strict=True)) if a != b] == [
        2
    ]  # elided
    assert prompt.content == "And now?"
    assert records(sample, "subagent-spawned")[-1]["agent-id"] == "worker-3"
    assert sample.read_bytes().startswith(SAMPLE.read_bytes())


@pytest.mark.parametrize("spoilt", [b'"type":"checkpoint"', b'"type":"summary"'], ids=str)
async def test_the_later_sample_opens_alike_from_its_checkpoint_and_from_its_records(path, spoilt):
    """Without the summaries, which come before it, only the checkpoint can give the right conversation."""
    requests = []
    path.write_bytes(LATER_SAMPLE.read_bytes())
    with Session(path) as session:
        core_of(session).checkpoint()
    for data in (whole := path.read_bytes(), whole.replace(spoilt, b'"type":"note"')):
        path.write_bytes(data)
        with Session(path) as session:
            await AgentLoop([model := Model()], session=session).run("And now?").drained
        requests += model.requests
    assert requests[0] == requests[1]
    assert [message.content for message in requests[0].messages[-2:]] == ["Branched.", "And now?"]


def test_each_record_is_one_line_and_on_disk_at_once(path):
    text, began = 'a\nb\r\n\u2028 "é" \0', time.time()
    with Session(path, meta={"ticket": 7}) as session:
        session.append("note", {"text": text})
        first, second = records(path)
    assert list(second) == ["v", "id", "ts", "type", "payload"]
    assert (first["id"], first["type"], first["payload"]) == (1, "session", {"meta": {"ticket": 7}})
    assert (second["v"], second["id"], second["payload"]) == (2, 2, {"text": text})
    assert began - 1 < second["ts"] < time.time() + 1
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with Session(path, meta={"ticket": 8}) as session:
        assert session.meta == {"ticket": 7}


def test_one_writer_at_a_time_and_any_number_of_readers(path, tmp_path):
    with Session(path) as session:
        os.symlink(path, tmp_path / "alias.jsonl")
        for name in (path, tmp_path / "alias.jsonl"):
            with pytest.raises(TranscriptError, match="in use"):
                Session(name)
        assert Session.read(path) == session.records()
    with pytest.raises(TranscriptError, match="closed"):
        session.append("note", 1)
    with Session(path) as second:
        session.close()
        second.append("note", 1)
    assert [line["id"] for line in records(path)] == [1, 2]


def test_threads_append_in_turn(path):
    with Session(path) as session, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: session.append("note", number), range(400)))
    assert [line["id"] for line in records(path)] == list(range(1, 402))
    assert sorted(records(path, "note")) == list(range(400))


def test_a_childs_transcript_has_one_writer_and_stays_in_the_folder(path):
    with Session(path) as session:
        for child in (session.child("../plugin:worker-1"), session.child("../plugin:worker-1")):
            child.append("note", 1)
    assert child.path.parent == path.with_name("run.jsonl.d")
    assert [line["id"] for line in records(child.path)] == [1, 2, 3]
    with pytest.raises(TranscriptError, match="closed"):
        child.append("note", 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("审查", "测试"),
        (type("Name", (str,), {})("caf\udce9"), "café"),
        ("a_b", "a.b"),
        ("a" + "x" * 100, "b" + "x" * 100),
    ],
)
def test_two_children_never_share_a_transcript(path, first, second):
    for note in (1, 2):
        with Session(path) as session:
            child = session.child(first)
            child.append("note", note)
            with pytest.raises(TranscriptError, match=f"'{second}' would share .* with '{first[:3]}"):
                session.child(second)
    assert records(child.path, "note") == [1, 2]


@pytest.mark.parametrize(
    ("kind", "payload"), [("message", {"text": "hi"}), (7, 1), ("note", object())], ids=type
)
def test_a_record_that_would_spoil_the_file_is_refused(path, kind, payload):
    with Session(path) as session, pytest.raises((ValueError, TypeError)):
        session.append(kind, payload)
    with Session(path) as session:
        assert len(session.records()) == 1


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ([Message("user", [{"type": "text", "text": "go"}])], "ok"),
        ([Message("human", "go")], "ok"),
        ("go", Reply(None, (call("look"),))),
        ("go", Reply("ok", spent=Spent(cost=Decimal("0.5")))),
        ("go", Reply("ok", spent=Spent(input_tokens=10.0))),
    ],
)
@everywhere
async def test_a_value_of_the_wrong_type_cannot_make_the_file_unreadable(system, path, prompt, reply):
    with Session(path) as session, contextlib.suppress(TypeError, ValueError):
        await start(None, reply, prompt=prompt, session=session).drained
    with Session(path) as session:
        assert (await start(None, session=session).result).outcome == "completed"


def test_keys_are_left_out_and_lone_surrogates_do_no_harm(path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-this-test")
    with Session(path) as session:
        session.append("note", "key made-up-for-this-test")
        session.append("note", "name \udcff")
    assert records(path, "note") == ["key [key removed]", "name ?"]


def test_unknown_types_and_keys_are_kept_and_skipped(sample):
    message = {"message": {"role": "user", "content": "hi", "mood": "good"}, "via": "chat"}
    for number, (kind, payload) in enumerate([("from-the-future", [1]), ("message", message)], 35):
        line = {"v": 1, "id": number, "ts": 0, "type": kind, "payload": payload, "host": "a"}
        add(sample, json.dumps(line).encode() + b"\n")
    before = sample.read_bytes()
    with Session(sample) as session:
        assert session.messages()[-1].content == "hi"
        session.append("note", 1)
    assert sample.read_bytes().startswith(before)
    assert [record.id for record in Session.read(sample)[-3:]] == [35, 36, 37]


@pytest.mark.parametrize("opens", [Session, Session.read])
def test_a_newer_version_is_refused_by_name_and_left_alone(sample, opens):
    add(sample, b'{"v":3,"shape":"new"}\n')
    before = sample.read_bytes()
    for _ in range(2):  # the first refusal must not keep the lock
        with pytest.raises(TranscriptError, match="version 3"):
            opens(sample)
    assert sample.read_bytes() == before


def test_a_last_line_torn_at_any_byte_is_dropped_with_a_warning(path):
    with Session(path) as session:
        session.append("note", "é")
    whole = path.read_bytes()
    boundary = whole.index(b"\n") + 1
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with Session(path) as session:
            assert bool(session.warnings) == (size not in (boundary - 1, boundary, len(whole) - 1))
            session.append("note", "next")
        assert records(path, "note") == ["é"] * (size == len(whole) - 1) + ["next"]
        assert records(path)[0]["type"] == "session"


@everywhere
async def test_the_warning_reaches_the_next_run_and_a_reader_changes_nothing(system, sample):
    add(sample, b'{"v":1,"id":')
    assert Session.read(sample) == Session.read(SAMPLE)
    assert sample.read_bytes().endswith(b'"id":')
    with Session(sample) as session:
        [log] = of_type(await events_of(start(None, session=session)), "log")
    assert log.level == "warning" and "cut short" in log.message


@pytest.mark.parametrize(
    ("data", "line"), [(b"my notes", 1), (b'{"role": "user"}\n', 1), (b"%b\n{oops\n%b\n", 2)], ids=str
)
def test_a_file_that_is_not_a_transcript_is_refused_and_left_alone(path, data, line):
    data = data.replace(b"%b", SAMPLE.read_bytes().splitlines()[0])
    path.write_bytes(data)
    with pytest.raises(TranscriptError, match=f"line {line}"):
        Session(path)
    assert path.read_bytes() == data


def test_a_file_saved_by_an_editor_reads_like_a_clean_one(path):
    path.write_bytes(codecs.BOM_UTF8 + SAMPLE.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    with Session(path) as session:
        session.append("note", 1)
        assert session.records()[:-1] == Session.read(SAMPLE) and not session.warnings


def test_a_path_that_cannot_be_used_is_named(tmp_path):
    for use, target in ((Session, tmp_path), (Session.read, tmp_path / "missing.jsonl")):
        with pytest.raises(TranscriptError, match=target.name):
            use(target)
