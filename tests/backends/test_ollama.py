import asyncio
import itertools
import json
import socket
from urllib.parse import urlsplit

import pytest

from retinue.backends import Anthropic, ConfigurationError, OpenAI, from_spec
from retinue.protocol import Message, Spent, ToolCall, ToolSpec

from support.asking import HELLO, ask, failure_of, stored
from support.model_server import ModelServer, Raw
from support.ollama_server import OllamaServer, called, done, said

HI = [said("H"), said("i"), done()]


def ollama(server, model="m", **settings):
    return from_spec(f"ollama:{model}", base_url=server.url, **settings)


@pytest.mark.guarantee("model.untruncated")
async def test_the_window_is_set_and_nothing_may_be_dropped():
    with OllamaServer((400, "the input length exceeds the context length")) as server:
        error = await failure_of(ollama(server))

    (body,) = server.bodies
    assert (body["truncate"], body["shift"], body["options"]) == (False, False, {"num_ctx": 16_384})
    assert (error.kind, error.window) == ("overflow", 16_384)


@pytest.mark.guarantee("model.untruncated")
async def test_an_address_with_only_the_openai_routes_is_sent_no_conversation():
    with ModelServer("Hi") as server:
        error = await failure_of(ollama(server))
    assert error.kind == "permanent" and "use openai:NAME" in str(error)
    assert not any("messages" in request.body for request in server.requests)


AS_OPENAI = Raw(
    [{"system_fingerprint": "fp_ollama", "choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}]
)


@pytest.mark.guarantee("model.untruncated")
async def test_its_openai_route_is_refused_while_the_window_is_unknown():
    with ModelServer(AS_OPENAI) as server:
        error = await failure_of(server.backend())
    assert error.kind == "permanent" and "Use ollama:NAME" in str(error)


@pytest.mark.guarantee("model.untruncated")
@pytest.mark.parametrize(("options", "variable"), [({"num_ctx": 100}, ""), ({}, "100")])
async def test_its_openai_route_works_within_a_window_that_is_given(options, variable, monkeypatch):
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", variable)
    with ModelServer(AS_OPENAI) as server:
        backend = server.backend(options=options)
        error = await failure_of(backend, Message("user", "word " * 100))
        assert (await ask(backend)).text == "Hi"
    assert (error.kind, error.window, backend.context_window) == ("overflow", 100, 100)


@pytest.mark.guarantee("model.untruncated")
@pytest.mark.parametrize("kind", ["anthropic", "responses"])
async def test_the_routes_on_which_it_does_not_name_itself_need_the_window_at_its_port(kind, monkeypatch):
    with ModelServer("Hi") as server:
        monkeypatch.setattr("retinue.backends.ollama_window.OLLAMA_PORT", urlsplit(server.url).port)
        assert "Use ollama:NAME" in str(await failure_of(server.backend(kind)))
        monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "100")
        assert (backend := server.backend(kind)).context_window == 100
        assert (await failure_of(backend, Message("user", "word " * 100))).kind == "overflow"
        assert (await ask(backend)).text == "Hi"
    assert len(server.requests) == 1


def on_route(kind):
    """Gives a reply with an id of the form that Ollama uses there."""
    if kind == "responses":
        item = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
        events = [{"type": "response.completed", "response": {"id": "resp_482913", "output": [item]}}]
    else:
        events = [
            {"type": "message_start", "message": {"id": "msg_" + "5e" * 12}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hi"}},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
            {"type": "message_stop"},
        ]
    return [f"data: {json.dumps(event)}\n\n".encode() for event in events]


def as_another(server, kind, **settings):
    if kind == "responses":
        return OpenAI("m", base_url=f"{server.url}/v1", api="responses", **settings)
    return Anthropic("m", base_url=server.url, **settings)


@pytest.mark.guarantee("model.untruncated")
@pytest.mark.parametrize("kind", ["anthropic", "responses"])
async def test_at_another_port_it_is_known_by_its_first_reply(kind):
    with OllamaServer(on_route(kind)) as server:
        unbounded, bounded = as_another(server, kind), as_another(server, kind, options={"num_ctx": 100})
        for _ in range(2):
            assert "Use ollama:NAME" in str(await failure_of(unbounded))
            assert (await failure_of(bounded, Message("user", "word " * 100))).kind == "overflow"
        assert (await ask(bounded)).text == "Hi"
    assert (len(server.bodies), server.times_shown, bounded.context_window) == (3, 2, 100)


@pytest.mark.parametrize("shown", [(404, {"error": "no such route"}), (200, {"status": "ok"})])
@pytest.mark.parametrize("kind", ["anthropic", "responses"])
async def test_a_server_whose_ids_only_look_like_ollamas_is_asked_once(kind, shown):
    with OllamaServer(on_route(kind)) as server:
        server.shown, backend = shown, as_another(server, kind)
        assert [(await ask(backend)).text for _ in range(2)] == ["Hi", "Hi"]
    assert server.times_shown == 1


@pytest.mark.guarantee("model.untruncated")
async def test_one_that_is_too_busy_to_say_what_it_is_gets_asked_again():
    with OllamaServer(on_route("responses")) as server:
        usual, server.shown = server.shown, (503, {"error": "server busy"})
        await ask(backend := as_another(server, "responses"))
        server.shown = usual
        assert "Use ollama:NAME" in str(await failure_of(backend))


async def test_a_gateways_other_models_are_not_taken_for_ollamas():
    with ModelServer(lambda seen: AS_OPENAI if seen.model == "small" else "Hello") as server:
        await failure_of(small := server.backend(model="small"))
        assert (await ask(small.with_model("large"))).text == "Hello"


async def test_ollamas_variable_binds_no_other_server(monkeypatch):
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "100")
    with ModelServer("Hi") as server:
        backend = server.backend()
        assert (await ask(backend, Message("user", "word " * 100))).text == "Hi"
    assert backend.context_window is None


@pytest.mark.parametrize(
    ("model", "options", "variable", "window"),
    [
        ({"trained": 8192}, {}, "", 8192),
        ({"parameters": 'stop "x"\nnum_ctx          40960'}, {}, "", 40_960),
        ({"parameters": "num_ctx 40960"}, {}, "64000", 64_000),
        ({}, {"num_ctx": 2048}, "64000", 2048),
    ],
)
async def test_the_window_is_the_users_choice_within_the_models_limit(
    model, options, variable, window, monkeypatch
):
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", variable)
    with OllamaServer(HI, **model) as server:
        backend = ollama(server, options=options)
        await ask(backend)
    assert server.bodies[0]["options"]["num_ctx"] == backend.context_window == window


@pytest.mark.parametrize("window", [0, -1, "big", 1.5, True])
def test_a_bad_window_is_refused(window):
    with pytest.raises(ConfigurationError, match="num_ctx"):
        from_spec("ollama:m", options={"num_ctx": window})


async def test_text_streams_and_is_priced():
    pieces = []
    with OllamaServer(HI) as server:
        reply = await ask(ollama(server, price=(1e6, 2e6)), on_text=pieces.append)
    assert "".join(pieces) == "Hi"
    assert (reply.text, reply.spent) == ("Hi", Spent(input_tokens=10, output_tokens=2, cost=14))


@pytest.mark.guarantee("model.priced")
@pytest.mark.parametrize(("model", "cost"), [("m", 0), ("gpt-oss:120b-cloud", None)])
async def test_a_model_on_this_machine_is_free(model, cost):
    with OllamaServer(HI) as server:
        assert (await ask(ollama(server, model))).spent.cost == cost


async def test_calls_and_thinking_go_back_as_they_came():
    with OllamaServer([said(thinking="Hm."), called("read_file", path="é"), done()]) as server:
        backend = ollama(server)
        reply = await ask(backend)
        await ask(backend, Message("user", "Hello \ud83d"), *stored(reply))

    assert reply.tool_calls == (ToolCall("call_1", "read_file", '{"path": "é"}'),)
    _, turn, result = server.bodies[1]["messages"]
    assert turn["thinking"] == "Hm."
    assert turn["tool_calls"][0]["function"] == {"name": "read_file", "arguments": {"path": "é"}}
    assert (result["tool_name"], result["tool_call_id"]) == ("read_file", "call_1")


async def test_options_go_where_ollama_reads_them(monkeypatch):
    monkeypatch.setenv("OLLAMA_API_KEY", "made-up")
    with OllamaServer(HI) as server:
        await ask(ollama(server, options={"think": False, "temperature": 0, "max_tokens": 9, "seed": None}))
    assert server.bodies[0]["think"] is False
    assert server.bodies[0]["options"] == {"temperature": 0, "num_predict": 9, "num_ctx": 16_384}
    assert server.headers[0]["authorization"] == "Bearer made-up"


async def test_a_nested_argument_keeps_its_fields():
    place = {"type": "object", "properties": {"city": {"type": "string"}}}
    schema = {"type": "object", "properties": {"to": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": place}}
    with OllamaServer(HI) as server:
        await ask(ollama(server), tools=[ToolSpec("go", "Goes.", schema)])
    assert server.bodies[0]["tools"][0]["function"]["parameters"]["properties"] == {"to": place}


async def test_only_the_call_at_the_cap_is_dropped():
    last = done("length") | {"message": called("now")["message"]}
    with OllamaServer([called("read_file", path="a"), last]) as server:
        reply = await ask(ollama(server))
    assert reply.truncated
    assert [call.name for call in reply.tool_calls] == ["read_file"]


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        ([said("Half"), done("length", 16_000, 384)], "overflow", "context window"),
        ([said("Half")], "transient", "no finish signal"),
        ([done("unload")], "transient", "unload"),
        ([said("Half"), {"error": "the runner stopped"}], "transient", "the runner stopped"),
        ([b"[1]\n"], "transient", "unreadable"),
        ([json.dumps(said(7)).encode()], "transient", "unreadable"),
        ((503, "server busy"), "transient", "server busy"),
        ((429, "slow down"), "rate-limit", "slow down"),
        ((401, "unauthorized"), "permanent", "OLLAMA_API_KEY"),
        ((400, "m does not support tools"), "permanent", "does not support tools"),
        (itertools.repeat(b"x" * 2**20), "permanent", "over 16 MiB"),
        (itertools.repeat(said("x" * 2**20)), "permanent", "a reply of over"),
    ],
)
async def test_a_failure_has_its_kind_and_cause(reply, kind, words):
    with OllamaServer(reply) as server:
        error = await failure_of(ollama(server))
    assert error.kind == kind
    assert words in str(error)


async def test_a_missing_model_says_how_to_get_it():
    with OllamaServer(HI) as server:
        assert "ollama pull absent" in str(await failure_of(ollama(server, "absent")))


async def test_a_reply_ends_at_its_finish_signal():
    with OllamaServer(HI, hold=True) as server:
        assert (await ask(ollama(server))).text == "Hi"


async def test_a_cancel_hangs_up():
    heard = asyncio.Event()
    with OllamaServer([said("Half")], hold=True) as server:
        asking = asyncio.create_task(ask(ollama(server), HELLO, on_text=lambda text: text and heard.set()))
        await heard.wait()
        asking.cancel()
        assert await asyncio.to_thread(server.hung_up.wait, 30)
    assert asking.cancelled()


async def test_loopback_bypasses_a_proxy(monkeypatch):
    with socket.socket() as refusing, OllamaServer(HI) as server:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert (await ask(ollama(server))).text == "Hi"
