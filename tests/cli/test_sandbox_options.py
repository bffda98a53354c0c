"""`--no-sandbox` and `--pass-env`."""

import pytest

from support.command import call

pytestmark = pytest.mark.guarantee("sandbox.absent")


def test_the_remedy_that_the_command_names_works(retinue, server, monkeypatch):
    monkeypatch.setattr("retinue.processes.launcher._working_launcher", lambda path: ())
    monkeypatch.setenv("A_TOKEN", "one")
    monkeypatch.setenv("B_TOKEN", "two")
    command = call("bash", command="echo [$A_TOKEN] [$B_TOKEN]")
    server.handler = lambda seen: "\n".join(seen.results) if seen.results else [command]
    run = ("run", "Go", "--allow", "Bash", "--deny", "Read(./.env)")

    code, _, err = retinue(*run)
    assert code == 3 and "bubblewrap" in err and "--no-sandbox" in err
    assert retinue(*run, "--no-sandbox", "--pass-env", "A_TOKEN")[:2] == (0, "[one] []\n")
    code, _, err = retinue(*run, "--pass-env", "A_TOKEN=hunter2")
    assert code == 2 and "without values" in err and "hunter2" not in err
