import dataclasses
import json

import pytest
from msgspec.structs import replace

from retinue import AgentLoop, Tools
from retinue.backends import from_spec
from retinue.backends.transport.client import Client
from retinue.protocol import Message, ToolCall

from support.asking import HELLO, ask, failure_of, stored
from support.model_server import Answer, Failure, ModelServer, Raw, in_turn
from support.model_wire import WIRES

guarantee = pytest.mark.guarantee
WIRE = WIRES["responses"]
THINKS = Answer("I will look.", [ToolCall("call_1", "now")], thinking="Hm")


@pytest.fixture
def server(monkeypatch):
    """Whatever host a backend is made for, its requests come here."""
    connect = Client.__init__
    with ModelServer() as server:

        def to_loopback(client, settings, *rest):
            connect(client, dataclasses.replace(settings, url=server.base_url("openai")), *rest)

        monkeypatch.setattr(Client, "__init__", to_loopback)
        monkeypatch.setenv("OPENAI_API_KEY", "made-up")
        yield server


@guarantee("model.responses")
@pytest.mark.parametrize(
    ("prefix", "url", "options", "wire"),
    [
        ("openai", None, None, "responses"),
        ("openai", "https://eu.api.openai.com/v1", None, "responses"),
        ("openai", None, {"seed": 1}, "openai"),
        ("openai", "https://gateway.invalid/v1", None, "openai"),
        ("openai", "https://a.invalid/openai/responses?api-version=2025-04-01-preview", None, "responses"),
        ("openai", "https://a.openai.azure.com/openai/v1", None, "responses"),
        ("openai", "https://a.openai.azure.com/openai/deployments/gpt-5", None, "openai"),
        ("openai-chat", None, None, "openai"),
        ("openai-responses", "https://gateway.invalid/v1", None, "responses"),
    ],
)
async def test_the_spec_and_the_host_choose_the_protocol(server, prefix, url, options, wire):
    backend = from_spec(f"{prefix}:gpt-5", base_url=url, options=options)
    await ask(backend)
    assert (server.requests[0].wire, backend.name) == (wire, f"{prefix}:gpt-5")
    assert backend.native_calls == (url is None or ".openai.com" in url)
    assert ("prompt_cache_key" in server.requests[0].body) == (wire == "responses" or backend.native_calls)


async def test_options_written_for_chat_completions_still_work(server):
    options = {"reasoning_effort": "low", "max_completion_tokens": 99, "stream_options": None}
    await ask(from_spec("openai:gpt-5", options=options))
    body = server.requests[0].body
    assert (body["reasoning"], body["max_output_tokens"]) == ({"effort": "low"}, 99)


@pytest.mark.parametrize(
    ("model", "url", "field", "sent"),
    [
        ("deepseek-flash", "https://api.deepseek.com", '"reasoning_content": ""', True),
        ("deepseek-r1", "https://api.groq.com/openai/v1", "reasoning_content", False),
        (
            "gemini-3-pro",
            "https://generativelanguage.googleapis.com/v1beta/openai",
            "thought_signature",
            True,
        ),
        ("mistral-large", "https://api.mistral.ai/v1", "call_1", False),
        ("gpt-5", "https://gateway.invalid/v1", "reasoning_content", False),
    ],
)
async def test_a_fallback_in_mid_tool_use_gets_what_it_insists_on(server, model, url, field, sent):
    turn = Message("assistant", "", THINKS.calls), Message("tool", "Noon.", tool_call_id="call_1")
    await ask(from_spec(f"openai:{model}", base_url=url), HELLO, *turn)
    assert (field in json.dumps(server.requests[0].body)) == sent


@guarantee("model.responses")
async def test_nothing_is_stored_and_reasoning_goes_back_as_it_came():
    events = WIRE.events(THINKS, finish=True)
    reasoning, message, call = events[-1]["response"]["output"]
    message["phase"] = "commentary"
    with ModelServer(in_turn(Raw(events), "Done")) as server:
        backend = server.backend("responses", "gpt-5")
        await ask(backend, HELLO, *stored(await ask(backend)))
    body = server.requests[1].body
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])
    assert body["input"][1:4] == [reasoning, {**message, "status": "completed"}, call]
    assert [tool["strict"] for tool in body["tools"]] == [False, False]


async def test_reasoning_is_left_out_for_another_model_or_a_changed_message():
    with ModelServer(THINKS) as server:
        backend = server.backend("responses", "gpt-5")
        turn, result = stored(await ask(backend))
        await ask(backend.with_model("gpt-4.1"), HELLO, turn, result)
        await ask(backend, HELLO, replace(turn, content="(shortened)"), result)
    assert ["encrypted:" in json.dumps(seen.body) for seen in server.requests] == [False] * 3
    assert "include" not in server.requests[1].body


@guarantee("model.responses")
async def test_a_conversation_moves_between_all_protocols():
    async def now() -> str:
        """Tell the time."""
        return "Noon."

    class Rotating:
        name = "rotating"

        async def complete(self, request, on_text):
            return await server.backend(wires.pop()).complete(request, on_text)

    wires = ["responses", "anthropic", "openai", "responses", "openai", "anthropic", "responses"]
    with ModelServer(lambda seen: THINKS if wires else "Done") as server:
        loop = AgentLoop([Rotating()], provider=Tools(now), identical_call_exempt=["now"])
        assert (await loop.run("go").result).text == "Done"
    assert not server.rejected and server.requests[-1].results == ["Noon."] * 6


async def test_text_that_reached_the_cap_is_truncated_whatever_the_status():
    with ModelServer(Answer("One, two,", output_tokens=5)) as server:
        assert (await ask(server.backend("responses", max_output_tokens=5))).truncated


async def test_a_server_that_lists_its_items_in_one_place_only():
    events = WIRE.events(THINKS, finish=True)
    only_at_the_end = events[-1:]
    not_at_the_end = [*events[:-1], {"type": "response.completed", "response": {"output": []}}]
    for each in (only_at_the_end, not_at_the_end):
        with ModelServer(Raw(each)) as server:
            reply = await ask(server.backend("responses"))
        assert (reply.text, list(reply.tool_calls)) == (THINKS.text, THINKS.calls)


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("server_error", "transient"),
        ("rate_limit_exceeded", "rate-limit"),
        ("context_length_exceeded", "overflow"),
        ("invalid_prompt", "permanent"),
    ],
)
async def test_a_failed_response_gives_its_cause(code, kind):
    cause = {"code": code, "message": "Sorry"}
    for event in ({"type": "response.failed", "response": {"error": cause}}, {"type": "error", **cause}):
        with ModelServer(Raw([event])) as server:
            error = await failure_of(server.backend("responses"))
        assert error.kind == kind and "Sorry" in str(error)


async def test_a_conversation_keeps_one_cache_key_of_its_own(server):
    backend = from_spec("openai:gpt-5")
    await ask(backend, HELLO, *stored(await ask(backend)), HELLO)
    await ask(backend, Message("user", "Another"))
    first, second, other = (seen.body["prompt_cache_key"] for seen in server.requests)
    assert first == second != other


def saying(*messages):
    """A response of messages, each a phase and a part."""
    items = [
        {"type": "message", "id": f"msg_{number}", "role": "assistant", "phase": phase, "content": [part]}
        for number, (phase, part) in enumerate(messages)
    ]
    events = [event for item in items for event in WIRE.item(item)]
    return Raw(
        [*events, {"type": "response.completed", "response": {"status": "completed", "output": items}}]
    )


REMARK = ("commentary", {"type": "output_text", "text": "Let me see."})
ANSWER = ("final_answer", {"type": "output_text", "text": "42"})


@guarantee("model.refusal")
@pytest.mark.parametrize("replies", [[saying(REMARK, ANSWER)], [saying(REMARK), saying(ANSWER)]])
async def test_commentary_is_not_the_answer_but_goes_back_to_the_model(replies):
    with ModelServer(in_turn(*replies)) as server:
        loop = AgentLoop([server.backend("responses")])
        assert (await loop.run("go").result).text == "42"
        await loop.run("again").result
    sent = [
        (item["phase"], item["content"][0]["text"])
        for item in server.requests[-1].body["input"]
        if "phase" in item
    ]
    assert sent == [("commentary", "Let me see."), ("final_answer", "42")]


@guarantee("model.refusal")
@pytest.mark.parametrize("wire", ["openai", "responses"])
async def test_a_refusal_fails_the_run_and_is_quoted(wire):
    chunk = WIRES["openai"].chunk
    replies = {
        "openai": Raw([chunk({"refusal": "I cannot "}), chunk({"refusal": "help."}), chunk({}, "stop")]),
        "responses": saying((None, {"type": "refusal", "refusal": "I cannot help."})),
    }
    with ModelServer(replies[wire]) as server:
        result = await AgentLoop([server.backend(wire)]).run("go").result
    assert (result.outcome, result.text, server.count) == ("failed", "", 1)
    assert "I cannot help." in result.detail


@pytest.mark.parametrize("in_stream", [False, True])
async def test_reasoning_that_can_no_longer_be_read_is_left_out_from_then_on(in_stream):
    def handler(seen):
        if "encrypted:Hm" not in json.dumps(seen.body):
            return Answer("Fine", thinking="New")
        error = {"type": "error", "code": "invalid_encrypted_content", "message": "Could not be verified."}
        return Raw([error]) if in_stream else Failure(400, error["message"], error["code"])

    with ModelServer(THINKS) as server:
        backend = server.backend("responses", "gpt-5")
        messages = [HELLO, *stored(await ask(backend))]
        server.handler = handler
        messages += [*stored(await ask(backend, *messages)), HELLO]
        assert (await ask(backend, *messages)).text == "Fine"
    assert server.count == 4 and "encrypted:New" in json.dumps(server.requests[-1].body)
