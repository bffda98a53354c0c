"""`retinue simulate`."""

import os
import pty
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from retinue.cli.app import app
from retinue.testing.scenarios import small

from support.planted import no_sweep, started_call_is_repeated, unconfirmed_withdrawal
from support.planted_in_fleets import new_claim_forgets_what_was_spent


def simulate(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)])


@pytest.fixture
def one_small_scenario(monkeypatch):
    monkeypatch.setattr(small, "SMALL", {"settle": small.SMALL["settle, wait, drain"]})


@pytest.mark.parametrize("kind", [(), ("--crashes",), ("--fleet",)])
def test_clean_seeds_exit_0_with_one_line(kind):
    result = simulate(*kind, "--seed", 10, "--seeds", 5)
    assert result.exit_code == 0
    assert result.output.startswith("Seeds 10 to 14: no rule broken")
    assert result.output.count("\n") == 1


@pytest.mark.parametrize(
    ("plant", "kind"),
    [
        (no_sweep, ()),
        (started_call_is_repeated, ("--crashes",)),
        (new_claim_forgets_what_was_spent, ("--fleet",)),
    ],
)
def test_a_violation_exits_1_and_its_seed_repeats_it(plant, kind, monkeypatch, tmp_path):
    plant(monkeypatch)
    result = simulate(*kind, "--mermaid", tmp_path / "failure.mmd")
    assert result.exit_code == 1
    assert (tmp_path / "failure.mmd").read_text().startswith("sequenceDiagram")
    again = simulate(*result.output.splitlines()[-1].partition("retinue simulate ")[2].split())
    assert again.exit_code == 1
    assert again.output.startswith("Seed ")
    assert again.output.endswith(result.output)


def test_exhaustive_gives_its_counts(one_small_scenario):
    result = simulate("--exhaustive")
    assert result.exit_code == 0
    assert result.output.startswith("settle: ")
    assert result.output.endswith(" orderings, finished, no rule broken\n")


def test_exhaustive_exits_1_on_a_violation(one_small_scenario, monkeypatch):
    unconfirmed_withdrawal(monkeypatch)
    result = simulate("--exhaustive")
    assert result.exit_code == 1
    assert result.output.startswith("settle:\nbackground.said-once is broken in one ordering")


@pytest.mark.parametrize(
    "arguments",
    [
        ("--seeds", 0),
        ("--seed", "x"),
        ("--exhaustive", "--trace"),
        ("--fleet", "--crashes"),
        ("--mermaid", "no/such/file"),
    ],
)
def test_bad_usage_exits_2(arguments):
    assert simulate(*arguments).exit_code == 2


def test_a_terminal_shows_progress():
    reader, terminal = pty.openpty()
    command = [sys.executable, "-c", "from retinue.cli import main; main()", "simulate", "--seeds", "7"]
    try:
        subprocess.run(
            command,
            stderr=terminal,
            stdout=subprocess.DEVNULL,
            env={**os.environ, "TERM": "xterm"},
            check=True,
        )
        assert b"/7" in os.read(reader, 65536)
    finally:
        os.close(reader)
        os.close(terminal)
