import asyncio
import json
import socket
import time
import traceback
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from retinue.backends import from_spec

from support.asking import all_wires, failure_of
from support.model_server import Failure, ModelServer, Raw

KEY = "sk-made-up-0123456789"


async def failure_for(reply, wire="openai", **options):
    with ModelServer(reply) as server:
        error = await failure_of(server.backend(wire, **options))
    assert server.count == 1, "one call is one attempt"
    return error


@all_wires
@pytest.mark.parametrize(
    ("status", "kind"),
    [
        *((status, "permanent") for status in (400, 403, 404, 422)),
        *((status, "transient") for status in (408, 409, 500, 503, 529)),
        (413, "overflow"),
        (429, "rate-limit"),
    ],
)
async def test_a_status_has_its_kind(wire, status, kind):
    error = await failure_for(Failure(status, "first line\nsecond \x1b[31mline"), wire)
    assert (error.kind, error.retry_after, bool(error.down)) == (kind, None, status in (429, 503, 529))
    assert str(status) in str(error)
    assert "first line second" in str(error)
    assert "\x1b" not in str(error)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "2", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        ({"Retry-After": "-3"}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "nan"}, None),
    ],
)
async def test_retry_after(headers, seconds):
    assert (await failure_for(Failure(429, headers=headers))).retry_after == seconds


@all_wires
async def test_retry_after_a_date(wire):
    date = formatdate(time.time() + 3600, usegmt=True)
    error = await failure_for(Failure(503, headers={"Retry-After": date}), wire)
    assert 3500 < error.retry_after <= 3600


async def test_an_exhausted_quota_is_permanent_but_a_quota_for_each_minute_is_not():
    message = "You exceeded your current quota"
    assert (await failure_for(Failure(429, message, "insufficient_quota"))).kind == "permanent"
    assert (await failure_for(Failure(429, message, "RESOURCE_EXHAUSTED"))).kind == "rate-limit"


@all_wires
@pytest.mark.parametrize(
    "failure",
    [
        Failure(400, "Too many tokens.", "context_length_exceeded"),
        Failure(429, "Request too large for gpt-5 in organization x on tokens per min (TPM): Limit 30000"),
        Failure(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        Failure(400, "request (5000 tokens) exceeds the available context size (4096 tokens)"),
        Failure(500, "Context size has been exceeded."),
        Failure(400, body={"object": "error", "message": "This model's maximum context length is 4096"}),
        Failure(400, body={"error": "the input length exceeds the context length"}),
    ],
)
async def test_context_overflow(wire, failure):
    assert (await failure_for(failure, wire)).kind == "overflow"


@all_wires
@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("overloaded_error", "transient"),
        ("rate_limit_error", "rate-limit"),
        ("invalid_request_error", "permanent"),
        ("exceed_context_size_error", "overflow"),
    ],
)
async def test_an_error_inside_a_stream(wire, code, kind):
    error = await failure_for(Raw([{"type": "error", "error": {"type": code, "message": "Sorry"}}]), wire)
    assert error.kind == kind
    assert "Sorry" in str(error)


@all_wires
async def test_a_web_page_is_not_a_model(wire):
    page = {"body": b"<html>" + b"x" * 9000, "headers": {"content-type": "text/html"}}
    wrong_url = await failure_for(Failure(200, **page), wire)
    assert wrong_url.kind == "permanent"
    assert "base URL" in str(wrong_url)
    gateway = await failure_for(Failure(502, **page), wire)
    assert gateway.kind == "transient"
    assert len(str(gateway)) <= 500


@all_wires
@pytest.mark.parametrize("status", [400, 401])
async def test_errors_hold_no_key(wire, status):
    error = await failure_for(Failure(status, f"Bad key {KEY}"), wire, api_key=KEY)
    assert KEY not in "".join(traceback.format_exception(error))
    variable = "ANTHROPIC_API_KEY" if wire == "anthropic" else "OPENAI_API_KEY"
    assert (f"set {variable}" in str(error)) == (status == 401)


@pytest.mark.guarantee("sandbox.secrets")
async def test_errors_hold_no_token_of_the_address_or_a_header():
    with ModelServer(lambda _: Failure(400, "Neither in-the-query nor in-a-header is valid")) as server:
        url = f"{server.base_url('openai')}?key=in-the-query"
        error = await failure_of(server.backend(base_url=url, headers={"X-Gateway": "Bearer in-a-header"}))
    assert "Neither [key removed] nor [key removed] is valid" in str(error)


@pytest.mark.parametrize(
    ("prefix", "variable"),
    [("openai", "OPENAI_BASE_URL"), ("anthropic", "ANTHROPIC_BASE_URL"), ("ollama", "OLLAMA_HOST")],
)
async def test_an_unreachable_endpoint_says_what_to_do(prefix, variable, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        monkeypatch.setenv(variable, f"http://me:{KEY}@{address}")
        error = await failure_of(from_spec(f"{prefix}:m"))
    assert error.kind == "transient"
    assert f"http://{address}" in str(error)
    assert variable in str(error)
    assert "Timeout" not in str(error)
    assert KEY not in str(error)


@pytest.mark.parametrize(
    ("said", "window"),
    [
        ("Please reduce the length of the messages or completion.", None),
        ("This model's maximum prompt length is 131072 but the request contains 537812 tokens.", 131072),
        ("Input is too long for requested model.", None),
        ("prompt is too long: 210000 tokens > 200000 maximum", 200000),
        ("input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000, decrease", 200000),
        ("This model's maximum context length is 128,000 tokens. However, you requested 130000", 128000),
        ("request (5000 tokens) exceeds the available context size (4096 tokens)", 4096),
        ("The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).", 1048575),
        ("Input length 300000 exceeds the maximum allowed input length of 262144 tokens.", 262144),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context length", 32768),
    ],
)
async def test_an_overflow_gives_the_window_that_it_names(said, window):
    error = await failure_for(Failure(400, said))
    assert (error.kind, error.window) == ("overflow", window)


@pytest.mark.parametrize(
    ("status", "cause", "kind"),
    [
        (400, "tools.0.name: bad pattern", "permanent"),
        (400, "prompt is too long: 9000 tokens > 8000 maximum", "overflow"),
        (429, "Slow down", "rate-limit"),
        (502, "Overloaded", "transient"),
    ],
)
async def test_openrouter_gives_the_real_cause(status, cause, kind):
    metadata = {"provider_name": "Upstream", "raw": json.dumps({"error": {"message": cause}})}
    body = {"error": {"code": status, "message": "Provider returned error", "metadata": metadata}}
    for reply in (Failure(status, body=body), Failure(200, body=body), Raw([body])):
        error = await failure_for(reply)
        assert error.kind == kind and f"Upstream: {cause}" in str(error)


@all_wires
async def test_a_server_that_does_not_speak_http(wire):
    def greet(reader, writer):
        writer.write(b"220 ready\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        error = await failure_of(ModelServer.backend(SimpleNamespace(base_url=lambda wire: url), wire))
    assert error.kind == "transient" and url in str(error)
