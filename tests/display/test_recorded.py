"""Trees and timelines from the transcripts of real runs."""

import asyncio
import json
import math
import re
import shutil
from html.parser import HTMLParser

import pytest

from retinue import AgentLoop, Catalog, Host, Session, Tools
from retinue.cli.places import Place
from retinue.display import dialogue, rows, timeline
from retinue.display.stored import read_stored
from retinue.protocol import Reply, Spent
from retinue.stores.session_files import SessionFiles
from retinue.testing import Scripted

from support.command import call
from support.harness import Model, virtual_time
from support.projects import Cast
from support.tenants import later, open_prompt, service, worker

HOSTILE = '"><script>alert(1)</script><img src=x>\x1b[2J\u202e'
TEN = Spent(input_tokens=7, output_tokens=3, cost=0.01)


def read_recording(path):
    place = Place(files := SessionFiles(path), files.id)
    return place.recording(live=place.find().held)


async def record(path, while_deep=lambda: None):
    """main starts a child, which asks a question and then starts a grandchild."""

    async def model(request):
        prompt = next(message.content for message in request.messages if message.role == "user")
        turn = sum(message.role == "assistant" for message in request.messages)
        child = {"agent-id": "general-purpose-1"}
        if prompt == "leaf":
            while_deep()
            turns = []
        elif prompt.startswith("middle"):
            turns = [
                [call("ask_parent", question=f"Which? {HOSTILE}")],
                [call("agent", subagent_type="Explore", description="Look", prompt="leaf")],
            ]
        else:
            turns = [
                [call("agent", description=HOSTILE, prompt=f"middle {HOSTILE}")],
                [call("task_answer", **child, answer=f"Blue {HOSTILE}"), call("task_wait", **child)],
            ]
        return Reply("", tuple(turns[turn]), TEN) if turn < len(turns) else Reply(f"End {HOSTILE}", (), TEN)

    async with Host(Scripted(model), root=path.parent, catalog=Catalog()) as host:
        run = host.run(f"top {HOSTILE}", session=path)
        await run.drained
    return await run.result


@pytest.fixture
def session(tmp_path):
    asyncio.run(record(tmp_path / "s.jsonl"))
    return tmp_path / "s.jsonl"


def summary(recording):
    return [
        (node.name, node.status, node.spent and node.spent.total_tokens) for node in recording.root.walk()
    ]


def test_a_finished_run(session):
    recording = read_recording(session)

    assert summary(recording) == [
        ("main", "done", 30),
        ("general-purpose-1", "done", 30),
        ("Explore-2", "done", 10),
    ]
    assert not recording.notes
    (exchange,) = recording.root.children["general-purpose-1"].exchanges
    assert (exchange.question, exchange.answer) == (f"Which? {HOSTILE}", f"Blue {HOSTILE}")


@pytest.mark.parametrize("damage", ["deleted", "garbled", "a loop"])
def test_without_the_childrens_files_the_total_is_the_same(session, damage):
    child = session.parent / "s.jsonl.d/general-purpose-1.jsonl"
    child.unlink()
    if damage == "garbled":
        child.write_text("not\na transcript\n")
    elif damage == "a loop":
        child.symlink_to(session)

    recording = read_recording(session)

    assert summary(recording) == [("main", "done", 30), ("general-purpose-1", "done", 40)]
    assert "1 agent" in recording.notes[0]


async def test_a_live_run_then_its_crash_then_its_resume_a_day_later(tmp_path):
    live, copy = tmp_path / "live/s.jsonl", tmp_path / "copy/s.jsonl"
    live.parent.mkdir()
    seen = []

    def look():
        seen.append(read_recording(live))
        shutil.copytree(live.parent, copy.parent)  # what a kill at this moment would leave

    await record(live, look)
    assert [node.status for node in seen[0].root.walk()] == ["waiting", "waiting", "working"]
    assert seen[0].notes == ["It is still running."]

    for file in copy.parent.rglob("*.jsonl"):
        records = [json.loads(line) for line in file.read_bytes().splitlines()]
        file.write_text("".join(json.dumps({**each, "ts": each["ts"] - 86400}) + "\n" for each in records))
    crashed = read_recording(copy)
    assert [node.status for node in crashed.root.walk()] == ["interrupted"] * 3
    assert "retinue resume" in crashed.notes[0]

    await record(copy)
    resumed = read_recording(copy)
    assert [node.status for node in resumed.root.walk()] == ["done", "interrupted", "interrupted"]
    assert all(node.seconds(resumed.now) < 3600 for node in resumed.root.walk())
    assert set(re.findall(r"Resumed after (\d+)h", timeline.page(resumed, "s"))) == {"24"}


async def nap(seconds: int) -> str:
    """Sleeps."""
    await asyncio.sleep(seconds)
    return "Done"


@virtual_time
async def test_calls_that_ran_together_each_have_their_own_duration(system, tmp_path):
    model = Model([call("nap", seconds=9), call("nap", seconds=4)])
    with Session(tmp_path / "s.jsonl") as session:
        loop = AgentLoop([model], provider=Tools(nap), concurrent_tools=["nap"], session=session)
        await loop.run("go").drained
    root = read_recording(tmp_path / "s.jsonl").root
    assert [root.seconds(*reversed(each.ran)) for each in root.calls()] == pytest.approx([9, 4], abs=0.1)


@virtual_time
async def test_a_tree_s_sleep_is_marked_and_not_counted(system):
    async def pay() -> str:
        """Pays."""
        return await nap(2)

    cast = Cast([call("nap", seconds=9), call("nap", seconds=4)], worker("pay"), pay=[call("pay")])
    options = {"tools": Tools(nap, pay), "allow": ["nap"], "on_permission": later}
    async with service(cast, system, **options) as host, host.conversation(id="c") as chat:
        run = chat.send("go")
        prompt = await open_prompt(chat)
        await asyncio.sleep(86_400)
        asleep = read_stored(host.store, "c", live=True).root
        await chat.answer(prompt.id, "once")
        await run.drained
    root = read_stored(host.store, "c").root

    assert [(node.status, node.running) for node in asleep.walk()] == [("waiting", False)] * 2
    seconds = [node.seconds(*reversed(each.ran)) for node in root.walk() for each in node.calls()]
    assert seconds == pytest.approx([9, 4, 2, 2], abs=0.6)
    story = "\n".join(dialogue.as_text(root.children["worker-1"], math.inf))
    assert "Fell asleep" in story and "Resumed after 2" in story and "died" not in story


def test_a_transcript_cut_anywhere_can_be_shown(session):
    whole = session.read_bytes()
    ends = [match.end() for match in re.finditer(b"\n", whole)]
    for size in [*ends[:-1], *(end - 9 for end in ends[1:])]:
        session.write_bytes(whole[:size])
        recording = read_recording(session)
        assert not any(node.running for node in recording.root.walk())
        assert rows.draw(recording.root, recording.now, width=80)[-1].plain.startswith("total")
        assert timeline.page(recording, "s").count('class="lane"') == len(summary(recording))


def test_the_page_stands_alone_and_text_stays_text(session):
    tags, attributes, words = set(), set(), []

    class Page(HTMLParser):
        def handle_starttag(self, tag, given):
            tags.add(tag)
            attributes.update(name for name, _ in given)

        def handle_data(self, data):
            words.append(data)

    source = timeline.page(read_recording(session), HOSTILE)
    Page().feed(source)

    assert not tags & {"script", "img"} and "url(" not in source
    assert not [name for name in attributes if name == "src" or name.startswith("on")]
    links = set(re.findall(r'href="([^"]*)"', source)) - {"data:,"}
    assert links and all(link[0] == "#" and f'id="{link[1:]}"' in source for link in links)
    assert not set(source) & set("\x1b\u202e")
    for start in ("top", "middle", "Which?", "Blue", "End"):
        assert f'{start} "><script>alert(1)</script>' in "".join(words)
    places = re.findall(r"left:([\d.]+)%;width:([\d.]+)%", source)
    assert len(places) > 6 and all(float(left) + float(width) <= 100.02 for left, width in places)
