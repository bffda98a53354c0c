import os

import pytest

from retinue.backends import Anthropic, OpenAI


@pytest.fixture(params=["openai", "anthropic"])
def make_backend(request):
    """Makes backends for the llama.cpp server that run.sh started, on each of its two protocols."""
    url = os.environ.get("TEST_REAL_SERVER_URL")
    if not url:
        pytest.skip("needs a real model server: run `make test-real`")
    kind, base_url = (OpenAI, f"{url}/v1") if request.param == "openai" else (Anthropic, url)

    def make(max_output_tokens=64, **options):
        options = {"temperature": 0, **options}
        return kind("smollm2", base_url=base_url, max_output_tokens=max_output_tokens, options=options)

    return make
