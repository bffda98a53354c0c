from dataclasses import dataclass

import pytest

from retinue import AgentLoop, Attachment, Child, Session, System, Tools
from retinue.protocol import Message
from retinue.transcript.history import size_of

from support.harness import Model, call, start, subagents, task, virtual_time
from support.model_media import pdf, png
from support.tenants import service, worker

guarantee = pytest.mark.guarantee
SHOT, PAPER = Attachment(png(), "image/png", name="shot.png"), Attachment(pdf(3), name="paper.pdf")


@dataclass
class Chart:
    title: str
    picture: bytes


@guarantee("media.whole")
@pytest.mark.parametrize(
    ("data", "media_type", "fault"),
    [
        (b"<svg/>", "image/svg+xml", "logo has the type image/svg"),
        (b"not a picture", "image/png", "content of logo is of no type"),
        (b"", "", "content of logo is of no type"),
        (png() + bytes(20 * 2**20), "image/png", "logo is larger than the limit of 20 MiB"),
    ],
    ids=["type", "content", "empty", "size"],
)
def test_what_no_model_takes_is_refused_by_name(data, media_type, fault):
    with pytest.raises(ValueError, match=fault):
        Attachment(data, media_type, name="logo")


def test_the_bytes_decide_the_type_and_a_missing_name(tmp_path):
    (tmp_path / "Photo.JPG").write_bytes(png())
    assert Attachment.from_path(tmp_path / "Photo.JPG") == Attachment(png(), "image/png", "Photo.JPG")
    assert Attachment(png(1)).name != Attachment(png(2)).name
    assert repr(SHOT) == f"<Attachment shot.png, image/png, {len(png())} bytes>"


@guarantee("media.whole")
@pytest.mark.parametrize(
    ("value", "text", "data"),
    [
        (SHOT, "", [png()]),
        (png(), "", [png()]),
        (["Two files.", SHOT, PAPER], "Two files.", [png(), pdf(3)]),
        ({"count": 1, "shots": [SHOT]}, '{"count":1,"shots":["shot.png"]}', [png()]),
        (Chart("Sales", png()), f'{{"title":"Sales","picture":"{Attachment(png()).name}"}}', [png()]),
        (["a", "b"], '["a","b"]', []),
    ],
    ids=["alone", "bytes", "beside-text", "in-a-dict", "in-a-dataclass", "none"],
)
@virtual_time
async def test_a_tools_picture_reaches_the_model_and_never_as_text(system, value, text, data):
    async def look():
        """Looks."""
        return value

    model = Model(call("look"))
    await AgentLoop([model], provider=Tools(look)).run("go").result
    [result] = model.seen("tool")
    assert (result.content, [each.data for each in result.attachments]) == (text, data)


@guarantee("media.whole")
@pytest.mark.parametrize(
    ("brief", "handed"),
    [
        ("What does shot.png show?", (SHOT,)),
        ("Compare `paper.pdf` with ./shot.png.", (SHOT, PAPER)),
        ("Find screenshot.png, old/shot.png and shot.png.bak", ()),
    ],
)
@virtual_time
async def test_a_brief_hands_a_child_the_attachments_that_it_names(system, brief, handed):
    model = Model(worker(brief))
    async with service(model, system) as host:
        await host.run("Look.", attachments=[SHOT, PAPER]).result
    parents, childs = (request.messages[-1].attachments for request in model.requests[:2])
    assert (parents, childs) == ((SHOT, PAPER), handed)


@virtual_time
async def test_spawn_is_given_the_latest_attachment_of_that_name(system):
    given, newer = [], Attachment(png(9), name="shot.png")

    def spawn(spec):
        given.append(spec.attachments)
        return Child(start(None))

    prompt = [Message("user", "Old.", attachments=(SHOT,)), Message("user", "New.", attachments=(newer,))]
    await start(subagents(system, spawn), task("Read shot.png"), prompt=prompt).result
    assert given == [(newer,)]


@guarantee("media.once")
def test_an_attachment_outlives_a_restart_and_counts_towards_the_window(tmp_path):
    model = Model()
    for prompt, attachments in ("Look.", [SHOT, PAPER]), ("Again.", []):
        with System() as system, Session(tmp_path / "log.jsonl") as session:
            loop = AgentLoop([model], system=system, session=session)
            assert loop.run(prompt, attachments=attachments).result.get().outcome == "completed"
    first = model.seen("user")[0]
    assert first.attachments == (SHOT, PAPER)
    assert size_of(first) > 4 * 4000


@virtual_time
async def test_a_path_in_place_of_an_attachment_is_refused(system):
    with pytest.raises(TypeError, match="from_path"):
        AgentLoop([Model()]).run("go", attachments=["shot.png"])
