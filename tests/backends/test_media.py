"""Images and PDFs on every protocol."""

import base64
import json

import pytest

from retinue import Attachment
from retinue.backends import from_spec
from retinue.protocol import Message, ToolCall

from support.asking import HELLO, TOOLS, all_wires, ask, failure_of
from support.model_media import pdf, png
from support.model_server import Failure, ModelServer
from support.ollama_server import OllamaServer, done, said

pytestmark = pytest.mark.guarantee("media.whole")

SHOT, CHART = Attachment(png(1), name="shot.png"), Attachment(png(2), name="chart.png")
PAPER = Attachment(pdf(), name="paper.pdf")
CONVERSATION = (
    Message("user", "", attachments=(SHOT, PAPER)),
    Message("assistant", "", (ToolCall("a", "now"), ToolCall("b", "now"))),
    Message("tool", "", tool_call_id="a", is_error=True, attachments=(CHART,)),
    Message("tool", "Noon.", tool_call_id="b"),
    HELLO,
)


def shown(seen):
    return [each.data for message in seen.messages for each in message.attachments]


def text(seen):
    return "\n".join(message.content for message in seen.messages)


@all_wires
@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["tools", "no-tools"])
async def test_they_arrive_as_what_they_are_and_by_name(wire, tools):
    with ModelServer() as server:
        await ask(server.backend(wire), *CONVERSATION, tools=tools)
    [seen] = server.requests
    assert shown(seen) == [SHOT.data, PAPER.data, CHART.data]
    assert all(f"[Attached: {each.name}]" in text(seen) for each in (SHOT, PAPER, CHART))
    assert base64.b64encode(CHART.data).decode() not in text(seen)


@all_wires
@pytest.mark.parametrize("refused", [[PAPER], [CHART], [SHOT, PAPER, CHART]], ids=["pdf", "newest", "all"])
async def test_a_model_is_told_in_words_of_those_that_its_server_refuses(wire, refused):
    def handler(seen):
        return Failure(400, "Not supported.") if {each.data for each in refused} & {*shown(seen)} else "Seen"

    with ModelServer(handler) as server:
        backend = server.backend(wire)
        assert (await ask(backend, *CONVERSATION)).text == "Seen"
        count = server.count
        await ask(backend, *CONVERSATION)
    assert server.count == count + 1, "what was refused is remembered"
    seen = server.requests[-1]
    assert shown(seen) == [each.data for each in (SHOT, PAPER, CHART) if each not in refused]
    assert all(
        f"{each.name} ({each.media_type}) is attached, but you cannot" in text(seen) for each in refused
    )


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_server_that_speaks_of_images_loses_the_model_none(status):
    busy = Failure(status, "Limit reached on input-images per min.")
    with ModelServer(lambda seen: busy if shown(seen) else "Blind") as server:
        backend = server.backend()
        assert (await failure_of(backend, *CONVERSATION)).kind in ("rate-limit", "transient")
        server.handler = "Seen"
        await ask(backend, *CONVERSATION)
    assert [len(shown(seen)) for seen in server.requests] == [3, 3]


async def test_a_refusal_for_another_cause_is_raised_and_hides_nothing_later():
    with ModelServer(Failure(400, "Bad option.")) as server:
        backend = server.backend()
        assert "Bad option." in str(await failure_of(backend, *CONVERSATION))
        server.handler = "Seen"
        await ask(backend, *CONVERSATION)
    assert len(shown(server.requests[-1])) == 3


@pytest.mark.parametrize(("capability", "images"), [("vision", [SHOT, CHART]), ("tools", [])])
async def test_ollama_is_sent_pictures_if_its_model_sees(capability, images):
    with OllamaServer([said("Seen"), done()]) as server:
        server.shown[1]["capabilities"] = ["completion", capability]
        await ask(from_spec("ollama:m", base_url=server.url), *CONVERSATION)
    messages = server.bodies[0]["messages"]
    sent = [base64.b64decode(image) for message in messages for image in message.get("images", ())]
    assert sent == [each.data for each in images]
    assert json.dumps(messages).count("you cannot see it") == 3 - len(images)
