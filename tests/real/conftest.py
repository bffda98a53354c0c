import os

import pytest

from retinue.backends import Anthropic, Local, OpenAI, from_spec

OLLAMA = "http://127.0.0.1:11434"  # in the network namespace that ollama.sh made
SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(params=["openai", "anthropic", "local", "ollama", "responses"])
def kind(request):
    """llama.cpp on each of its two protocols, the embedded engine, and Ollama on each of its two."""
    needed = "TEST_REAL_OLLAMA" if request.param in ("ollama", "responses") else "TEST_REAL_SERVER_URL"
    if not os.environ.get(needed):
        pytest.skip("needs a real model: run `make test-real`")
    return request.param


@pytest.fixture
def make_backend(kind):
    url = os.environ.get("TEST_REAL_SERVER_URL")

    def make(max_output_tokens=64):
        if kind == "local":
            return Local(SMALLEST, options={"max_tokens": max_output_tokens, "quantization": "Q8_0"})
        if kind == "ollama":
            return from_spec("ollama:smollm2", options={"temperature": 0, "num_predict": max_output_tokens})
        settings = {"max_output_tokens": max_output_tokens, "options": {"temperature": 0}}
        if kind == "responses":
            settings["options"]["num_ctx"] = 4096  # as in the Modelfile
            return OpenAI("smollm2", base_url=f"{OLLAMA}/v1", api="responses", **settings)
        if kind == "openai":
            return OpenAI("smollm2", base_url=f"{url}/v1", **settings)
        return Anthropic("smollm2", base_url=url, **settings)

    return make
