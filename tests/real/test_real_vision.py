"""A real vision model reads a picture that a scripted parent hands to its child."""

import asyncio
import io
import json
import os

import pytest

from retinue import AgentType, Attachment, Host

from support.harness import Model
from support.model_server import ModelServer
from support.tenants import worker

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.skipif(
        not os.environ.get("TEST_REAL_SERVER_URL"), reason="needs a real model: run `make test-real`"
    ),
]


def picture_of(word):
    from PIL import Image, ImageDraw

    image, file = Image.new("RGB", (512, 512), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((256, 256), word, fill="black", anchor="mm", font_size=90)
    image.save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It gives the engine each request's messages just as they came over the wire."""
    import mistralrs

    from retinue.backends.local.weights import download

    folder = tmp_path_factory.mktemp("model")
    for file in download("HuggingFaceTB/SmolVLM-256M-Instruct", print).iterdir():
        if file.name == "preprocessor_config.json":  # One tile in place of seventeen is enough for a word.
            one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | one_tile))
        else:
            (folder / file.name).symlink_to(file)
    which = mistralrs.Which.MultimodalPlain(model_id=str(folder), dtype=mistralrs.ModelDType.F32)
    runner = mistralrs.Runner(which, token_source="none")

    async def handler(seen):
        messages = [each for each in seen.body["messages"] if each["role"] != "system"]
        request = mistralrs.ChatCompletionRequest(messages, "default", max_tokens=24, temperature=0)
        response = await asyncio.to_thread(runner.send_chat_completion_request, request)
        return response.choices[0].message.content

    with ModelServer(handler) as server:
        yield server


@pytest.mark.parametrize("word", ["HARBOR", "violin"])
async def test_a_child_reads_the_word_in_a_picture_that_it_is_handed(server, word):
    parent = Model(worker("What word is written in sign.png?"), lambda request: request.messages[-1].content)
    reader = AgentType("worker", "Reads pictures.", model=server.backend())
    async with Host(parent, workspace=False, agents=[reader]) as host, host.conversation() as chat:
        result = await chat.run(
            "Read it.", attachments=[Attachment(picture_of(word), name="sign.png")]
        ).result
    print(result.text)
    assert word.lower() in result.text.lower()
