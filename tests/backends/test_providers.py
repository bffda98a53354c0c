"""Azure, Bedrock, Vertex and Pydantic AI, each replayed on loopback with made-up credentials."""

import importlib.util
import itertools
import json
import sys

import pytest

from retinue import AgentLoop, Attachment, Tools
from retinue.backends import ConfigurationError, from_spec
from retinue.protocol import ToolCall

from support.asking import all_wires, ask, failure_of
from support.model_media import png
from support.model_server import Answer, CutOff, Failure, ModelServer, Raw, in_turn

SPECS = {
    "azure": "azure:gpt-5",
    "bedrock": "bedrock:us.anthropic.claude-sonnet-5-6",
    "vertex": "vertex:sonnet",
    "pydantic-ai": "pydantic-ai:anthropic:claude-haiku-4-5",
}
every_provider = pytest.mark.parametrize("provider", SPECS)


@pytest.fixture
def server(monkeypatch):
    with ModelServer() as server:
        for name, value in {
            "AZURE_OPENAI_ENDPOINT": server.url,
            "AZURE_OPENAI_API_KEY": "azure-key",
            "ANTHROPIC_BEDROCK_BASE_URL": server.url,
            "AWS_REGION": "eu-west-1",
            "AWS_ACCESS_KEY_ID": "MADEUP",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_EC2_METADATA_DISABLED": "true",
            "ANTHROPIC_VERTEX_BASE_URL": f"{server.url}/v1",
            "CLOUD_ML_REGION": "europe-west1",
            "ANTHROPIC_VERTEX_PROJECT_ID": "acme",
            **server.env,
        }.items():
            monkeypatch.setenv(name, value)
        yield server
    assert not server.rejected


def backend(provider, **settings):
    """Vertex always gets a token, or its client would look for Google's metadata service."""
    return from_spec(SPECS[provider], **{"api_key": "token" if provider == "vertex" else None, **settings})


@every_provider
async def test_a_run_thinks_calls_a_tool_sees_its_picture_and_is_priced(server, provider):
    async def look() -> bytes:
        """Takes a picture."""
        return png()

    server.handler = in_turn(Answer("Looking.", [ToolCall("call_1", "look")], thinking="Hm"), "A square.")
    model = backend(provider)
    result = await AgentLoop([model], provider=Tools(look), instructions="Be brief.").run("go").result
    await model.aclose()
    assert (result.text, result.spent.total_tokens) == ("A square.", 30) and result.spent.cost > 0
    seen = server.requests[1]
    assert [each for message in seen.messages for each in message.attachments] == [Attachment(png())]
    assert seen.system == "Be brief." and "Hm" in json.dumps(seen.body)


@pytest.mark.parametrize(
    ("provider", "path", "header", "credential"),
    [
        ("azure", "/openai/v1/responses", "api-key", "azure-key"),
        (
            "bedrock",
            "/model/us.anthropic.claude-sonnet-5-6/invoke-with-response-stream",
            "authorization",
            "AWS4-HMAC-SHA256 Credential=MADEUP/",
        ),
        (
            "vertex",
            "/v1/projects/acme/locations/europe-west1/publishers/anthropic/models/"
            "claude-sonnet-5-6:streamRawPredict",
            "authorization",
            "Bearer token",
        ),
    ],
)
async def test_a_cloud_gets_its_own_path_and_credentials_only(server, provider, path, header, credential):
    await ask(backend(provider))
    [seen] = server.requests
    assert seen.path == path and seen.headers[header].startswith(credential)
    assert "test-key" not in str(seen.headers)


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("/", "/openai/v1/responses"),
        ("/openai", "/openai/responses"),
        ("?api-version=2025-04-01-preview", "/openai/responses?api-version=2025-04-01-preview"),
        ("/openai/v1/chat/completions", "/openai/v1/chat/completions"),
        ("/openai/deployments/d?api-version=1", "/openai/deployments/d/chat/completions?api-version=1"),
    ],
)
async def test_azure_takes_any_address_that_its_portal_shows(server, given, path):
    await ask(backend("azure", base_url=server.url + given))
    assert server.requests[0].path == path


@every_provider
@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Failure(503, headers={"x-should-retry": "false"}), "transient"),
        (Failure(400, "Input is too long for requested model."), "overflow"),
        (Failure(403), "permanent"),
        (CutOff("Half", clean=True), "transient"),
    ],
)
async def test_a_failure_has_its_kind(server, provider, reply, kind):
    server.handler, model = reply, backend(provider)
    assert (await failure_of(model)).kind == kind
    await model.aclose()


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("throttlingException", "rate-limit"),
        ("serviceUnavailableException", "transient"),
        ("validationException", "permanent"),
    ],
)
async def test_bedrocks_errors_in_mid_stream(server, fault, kind):
    server.handler = Raw([{"exception": fault}])
    assert (await failure_of(backend("bedrock"))).kind == kind


@pytest.mark.parametrize("spec", ["openai:m", "anthropic:m", *list(SPECS.values())[:3]])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_key_may_be_a_function_that_is_asked_each_time(server, spec, is_async):
    tokens = (f"expiring-token-{number}" for number in itertools.count())

    async def later():
        return next(tokens)

    model = from_spec(spec, api_key=later if is_async else lambda: next(tokens))
    await ask(model)
    server.handler = Failure(403, "expiring-token-1 has no access")
    assert "expiring" not in str(await failure_of(model))
    sent = [seen.headers["authorization"] for seen in server.requests]
    assert sent == ["Bearer expiring-token-0", "Bearer expiring-token-1"]
    assert not {"api-key", "x-api-key"} & server.requests[1].headers.keys()


@all_wires
async def test_a_key_function_that_fails_is_tried_again_and_not_quoted(wire):
    def broken():
        raise OSError("the secret is swordfish")

    with ModelServer() as server:
        error = await failure_of(server.backend(wire, api_key=broken))
    assert (error.kind, server.count) == ("transient", 0) and "swordfish" not in str(error)


@pytest.mark.parametrize(
    ("spec", "url", "advice"),
    [
        ("azure:m", None, "AZURE_OPENAI_ENDPOINT"),
        ("azure:m", "https://a.invalid", "AZURE_OPENAI_API_KEY"),
        ("bedrock:sonnet", None, "global.anthropic.claude-sonnet"),
        ("vertex:sonnet", None, "CLOUD_ML_REGION and ANTHROPIC_VERTEX_PROJECT_ID"),
        ("pydantic-ai:gemini", None, "name the provider"),
    ],
)
def test_missing_settings_are_named(spec, url, advice):
    with pytest.raises(ConfigurationError, match=advice):
        from_spec(spec, base_url=url)


def test_pydantic_ai_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigurationError, match=r"pip install pydantic-ai-slim$"):
        from_spec("pydantic-ai:openai-chat:m")


async def test_the_package_that_a_provider_of_pydantic_ai_lacks_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "groq", None)
    with pytest.raises(ImportError, match=r"pydantic-ai-slim\[groq\]"):
        await ask(from_spec("pydantic-ai:groq:m", base_url=server.url, api_key="made-up"))
