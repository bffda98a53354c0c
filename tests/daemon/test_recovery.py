"""Going on after SIGKILL, and from transcripts cut at every line."""

import asyncio
import json
import random
import shutil

import pytest

from retinue import Catalog

from support import mixed_run
from support.crashing import NEVER, crasher
from support.mixed_run import (
    MODES,
    Snapshot,
    check_recovery,
    go_on,
    mixed_host,
    transcripts,
    write_agent_files,
)

POINTS = 40  # for each mode

pytestmark = pytest.mark.guarantee("transcript.recovery")


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    return write_agent_files(tmp_path_factory.mktemp("project") / "agents")


@pytest.fixture(scope="module")
def live(agents, tmp_path_factory):
    with crasher(mixed_run, agents, tmp_path_factory.mktemp("warm") / "session.jsonl", "agent") as live:
        yield lambda session, mode, kill_at=None: live(agents, session, mode, kill_at=kill_at)


@pytest.fixture(scope="module")
def length(live, tmp_path_factory):
    """How many function calls a whole run makes."""
    return {
        mode: live(tmp_path_factory.mktemp("whole") / "session.jsonl", mode, NEVER)["calls"] for mode in MODES
    }


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(POINTS))
@pytest.mark.parametrize("mode", MODES)
def test_a_killed_process_is_resumed(tmp_path, live, length, mode, seed):
    """Every second one is killed twice more, while it resumes."""
    session, draw = tmp_path / "run" / "session.jsonl", random.Random(f"{mode} {seed}").random
    point = length[mode] * (seed + draw()) / POINTS
    session.parent.mkdir()
    while live(session, mode, 1 + int(point)):  # the threads' timing made this run a shorter one
        point *= 0.95
        shutil.rmtree(session.parent)
        session.parent.mkdir()
    crashes = [Snapshot.of(session)]
    for _ in range(2 * (seed % 2)):
        live(session, mode, 1 + int(0.6 * length[mode] * draw()))
        crashes.append(Snapshot.of(session))
    report = live(session, mode)
    assert report["detail"] is None
    check_recovery(session, mode, crashes, report["text"], report["tokens"])


def lines_in_order_of_writing(session):
    lines = [
        (path.relative_to(session.parent), line)
        for path in transcripts(session)
        for line in path.read_bytes().splitlines(keepends=True)
    ]
    return sorted(lines, key=lambda each: json.loads(each[1])["ts"])


def restore(folder, lines):
    folder.mkdir()
    for name, line in lines:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("ab") as file:
            file.write(line)
    return folder / "session.jsonl"


async def resume(session, catalog, mode):
    async with asyncio.timeout(20):
        return await go_on(mixed_host(session.parent, catalog, mode), session)


@pytest.mark.sweep
@pytest.mark.parametrize("torn", [False, True], ids=["between lines", "in mid-line"])
@pytest.mark.parametrize("mode", MODES)
async def test_the_transcripts_of_a_tree_can_be_cut_anywhere(tmp_path, agents, mode, torn):
    catalog, whole = Catalog([agents], builtins=False), restore(tmp_path / "whole", [])
    await resume(whole, catalog, mode)
    lines = lines_in_order_of_writing(whole)
    assert len(lines) > 60
    for count, (name, line) in enumerate(lines):
        part = [(name, line[: random.Random(count).randrange(1, len(line) - 1)])] if torn else []
        session = restore(tmp_path / f"before-line-{count}", lines[:count] + part)
        crash = Snapshot.of(session)
        result = await resume(session, catalog, mode)
        assert result.outcome == "completed", (session, result)
        check_recovery(session, mode, [crash], result.text, result.spent.total_tokens if result.spent else 0)


async def test_a_resumed_run_can_be_cut_anywhere(tmp_path, agents):
    """The grandchild has finished, and its parent, which has not heard that, is being continued."""
    catalog, whole = Catalog([agents], builtins=False), restore(tmp_path / "whole", [])
    await resume(whole, catalog, "agent")
    lines = lines_in_order_of_writing(whole)
    first_life = 1 + next(count for count, (_, line) in enumerate(lines) if b"ANSWER[leaf]" in line)
    resumed = restore(tmp_path / "resumed", lines[:first_life])
    await resume(resumed, catalog, "agent")
    lines = lines_in_order_of_writing(resumed)
    assert len(lines) > first_life + 15
    for count in range(first_life, len(lines)):
        session = restore(tmp_path / f"before-line-{count}", lines[:count])
        crash = Snapshot.of(session)
        result = await resume(session, catalog, "agent")
        check_recovery(session, "agent", [crash], result.text, result.spent.total_tokens)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sweep
async def test_a_parents_transcript_can_be_cut_while_its_childrens_are_whole(tmp_path, agents, mode):
    """As after a power cut. A new child must not inherit the file of one that its parent has forgotten."""
    catalog, whole = Catalog([agents], builtins=False), restore(tmp_path / "whole", [])
    await resume(whole, catalog, mode)
    lines = lines_in_order_of_writing(whole)
    own = [each for each in lines if each[0].name == whole.name]
    for count in range(len(own)):
        session = restore(tmp_path / f"line-{count}", own[:count] + [x for x in lines if x not in own])
        crash = Snapshot.of(session)
        result = await resume(session, catalog, mode)
        crash.finished = {job for job in crash.finished if f"/{job}-" in str(crash.records.get(session))}
        check_recovery(session, mode, [crash], result.text, None)
        for path, records in Snapshot.of(session).records.items():
            assert path == session or records == crash.records.get(path, records), path
