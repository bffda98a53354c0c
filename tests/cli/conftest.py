import sys

import pytest

from retinue.cli import main

from support.model_server import ModelServer
from support.postgres import dsn, postgres  # noqa: F401


@pytest.fixture
def retinue(monkeypatch, capfd, tmp_path):
    """The command in this process, which saves importing an SDK each time. Gives code, stdout and stderr."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["retinue", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    return invoke


@pytest.fixture
def server(monkeypatch):
    """The command's default model. A test sets its `handler`."""
    with ModelServer() as server:
        for name, value in {**server.env, "RETINUE_MODEL": "openai:test-model"}.items():
            monkeypatch.setenv(name, value)
        yield server
    assert not server.rejected
