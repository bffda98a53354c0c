"""Transcripts that release 0.1.0 wrote, which must never be written again by a later one."""

import contextlib
import shutil
from pathlib import Path

import pytest

from retinue import Host, Session
from retinue.stores import FileStore
from retinue.testing import Scripted

from support.harness import forever
from support.model_wire import check_pairs
from support.released import ESSAY, JOBS, MODES, story

SAMPLES = Path(__file__).with_name("released")

pytestmark = pytest.mark.guarantee("transcript.recovery")


@pytest.fixture
def folder(tmp_path):
    yield (folder := shutil.copytree(SAMPLES, tmp_path / "state"))
    for sample in SAMPLES.rglob("*.jsonl"):
        assert (folder / sample.relative_to(SAMPLES)).read_bytes().startswith(sample.read_bytes())


@pytest.mark.parametrize("dialect", MODES)
async def test_a_finished_one_gives_its_answer_and_goes_on(folder, tmp_path, dialect):
    asked, session = [], folder / f"finished-{dialect}.jsonl"
    async with story(tmp_path, dialect, asked, []) as host, host.conversation(session=session) as chat:
        assert ((await chat.resume().result).text, asked) == ("All done.", [])
        result = await chat.run("Tell me a story.").result
    assert (result.text, result.spent.total_tokens) == (ESSAY, 1)


@pytest.mark.parametrize("dialect", MODES)
async def test_a_killed_one_resumes_its_children_and_repeats_no_effect(folder, tmp_path, dialect):
    asked, effects, session = [], [], folder / f"killed-{dialect}.jsonl"
    async with story(tmp_path, dialect, asked, effects) as host, host.conversation(session=session) as chat:
        result = await chat.resume().result
        check_pairs(chat.messages[:-1])
        heard = "".join(message.content for message in chat.messages)
    assert (result.text, effects) == ("All done.", [])
    assert [heard.count(f"ANSWER[{job}]") for job in JOBS] == [1, 1, 1]
    assert [asked.count(job) for job in JOBS] == [0, 1, 1]
    messages = [r.payload for path in folder.glob(f"{session.name}.d/*.jsonl") for r in Session.read(path)]
    assert sum("outcome is unknown" in str(each) for each in messages) == 1
    messages += [record.payload for record in Session.read(session)]
    assert result.spent.total_tokens == sum(
        each.get("message", {}).get("role") == "assistant" for each in messages
    )


async def test_one_that_had_filled_its_window_goes_on(folder, tmp_path):
    session = folder / "overflow-agent.jsonl"
    assert Session.read(session)[-1].payload["reason"] == "context-overflow"
    async with story(tmp_path, "agent", [], []) as host, host.conversation(session=session) as chat:
        assert [(await chat.run("Tell me another.").result).text for _ in range(6)] == [ESSAY] * 6


async def test_a_store_finds_the_killed_ones_where_they_lie(folder):
    with contextlib.closing(FileStore(folder)) as store:
        async with Host(Scripted(forever), store=store, workspace=False) as host:
            assert sorted(await host.unfinished()) == ["killed-agent", "killed-task"]
