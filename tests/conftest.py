import asyncio
import gc
import inspect
import os
import sys
import tempfile

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

OUTSIDE_SETTINGS = (
    "OPENAI_",
    "ANTHROPIC_",
    "OLLAMA_",
    "AZURE_",
    "AWS_",
    "GOOGLE_",
    "CLOUD_ML_",
    "RETINUE_",
    "CLAUDE_",
    "OTEL_",
    "LANGSMITH_",
    "LANGCHAIN_",
)


def pytest_collection_finish():
    """The SDKs and the tests are a million objects, which each full collection would walk again."""
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_xdist_auto_num_workers():
    """A test waits for a socket or a process a fifth of the time, which one more worker fills."""
    return os.cpu_count() + 1


@pytest.fixture(scope="session")
def homes(tmp_path_factory):
    """They have a folder of their own, since pytest lists its base folder to number each new one."""
    return tmp_path_factory.mktemp("homes")


@pytest.fixture(scope="session", autouse=True)
def finalizers_at_the_recursion_limit():
    """Python 3.11 may collect one test's garbage while another parses deep input and has no stack left."""
    report = sys.unraisablehook
    sys.unraisablehook = lambda failure: failure.exc_type is RecursionError or report(failure)
    yield
    sys.unraisablehook = report


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, homes):
    """No test sees the machine's keys, endpoints or agent files."""
    for name in list(os.environ):
        if name.startswith(OUTSIDE_SETTINGS):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", tempfile.mkdtemp(dir=homes))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """An `async def` test runs on an event loop of its own."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    wanted = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in wanted}))
    return True
