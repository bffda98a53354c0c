import pickle
import subprocess
import sys
from typing import get_args

import pytest

from retinue.backends import Anthropic, ConfigurationError, OpenAI, from_spec
from retinue.backends.aliases import ANTHROPIC_ALIASES

from support.asking import ask, both_wires
from support.model_server import ModelServer
from support.ollama_server import OllamaServer, done


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: from_spec("gpt-5"), "openai:NAME"),
        (lambda: from_spec("openai: "), "openai:NAME"),
        (lambda: from_spec("other\n:model"), "ollama:NAME"),
        (lambda: from_spec("openai:gpt-5"), "OPENAI_API_KEY"),
        (lambda: from_spec("anthropic:sonnet"), "ANTHROPIC_API_KEY"),
        (lambda: from_spec("openai:m", base_url="localhost:8080"), "http or https"),
        (lambda: from_spec("openai:m", base_url="http://localhost:port"), "http or https"),
        (lambda: OpenAI("m", api_key="sk-one\ntwo"), "OPENAI_API_KEY"),
        (lambda: OpenAI("", api_key="k"), "no name"),
        (lambda: OpenAI("m", api_key="k", max_output_tokens=0), "max_output_tokens"),
        (lambda: OpenAI("m", api_key="k", options={"stream": False}), "remove stream"),
        (lambda: OpenAI("m", api_key="k", options={"seed": object()}), "JSON"),
        (lambda: OpenAI("m", api_key="k", headers={"X-Team": "blå"}), "X-Team"),
    ],
)
def test_bad_settings_say_what_to_set(make, advice):
    with pytest.raises(ConfigurationError, match=advice) as caught:
        make()
    assert "\n" not in str(caught.value)


def test_aliases_name_models_that_the_sdk_lists(monkeypatch):
    from anthropic.types import Model

    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    for alias, model in ANTHROPIC_ALIASES.items():
        assert model in get_args(get_args(Model)[0])
        assert from_spec(f"Anthropic:{alias.title()}").name == f"anthropic:{model}"


def test_first_party_is_anthropics_own_host_only(monkeypatch):
    assert Anthropic("opus", api_key="unused").first_party
    assert Anthropic("opus", api_key="unused", base_url="https://api.anthropic.com/").first_party
    assert not Anthropic("opus", base_url="https://api.anthropic.com.example").first_party
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:8080")
    assert not Anthropic("opus").first_party


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("box", "http://box:11434/v1"),
        (":9", "http://127.0.0.1:9/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("https://box/", "https://box/v1"),
        ("http://box:9/v1/", "http://box:9/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_writes_it(host, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert repr(from_spec("ollama:qwen3:8b")) == f"<ollama:qwen3:8b at {url}>"


@pytest.mark.parametrize(
    ("wire", "variable"),
    [("openai", "OPENAI_API_KEY"), ("anthropic", "ANTHROPIC_API_KEY"), ("anthropic", "ANTHROPIC_AUTH_TOKEN")],
)
async def test_the_environment_gives_the_endpoint_and_key(wire, variable, monkeypatch):
    with ModelServer() as server:
        monkeypatch.setenv(f"{wire.upper()}_BASE_URL", server.base_url(wire))
        monkeypatch.setenv(variable, "made-up\r\n")
        await ask(from_spec(f"{wire}:m"))
    assert server.requests[0].headers["authorization"] == "Bearer made-up"


@both_wires
async def test_a_compatible_endpoint_needs_no_key(wire):
    with ModelServer("Hi") as server:
        assert (await ask(from_spec(f"{wire}:m", base_url=server.base_url(wire)))).text == "Hi"


@both_wires
async def test_a_new_backend_can_be_sent_to_another_process(wire):
    with ModelServer("Hi") as server:
        assert (await ask(pickle.loads(pickle.dumps(server.backend(wire))))).text == "Hi"


async def test_ollama_is_not_sent_openais_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "made-up")
    with OllamaServer([done()]) as server:
        await ask(from_spec("ollama:m", base_url=server.url))
    assert "made-up" not in str(server.headers[0])


def test_making_a_backend_imports_no_sdk():
    program = """
import sys
from retinue.backends import Anthropic, OpenAI
OpenAI("m", api_key="unused"), Anthropic("m", api_key="unused")
print(sorted({"openai", "anthropic", "genai_prices", "httpx2"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.parametrize("kind", [OpenAI, Anthropic])
def test_a_misspelt_keyword_is_refused_by_name(kind):
    given = dict.fromkeys(("base_url", "max_output_tokens", "options", "headers", "price", "max_connections"))
    assert kind("m", api_key="unused", **given).model == "m"
    with pytest.raises(TypeError, match="'max_tokens'"):
        kind("m", api_key="unused", max_tokens=5)
