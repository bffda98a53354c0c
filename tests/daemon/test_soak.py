"""The soak benchmark's load, in small. Its bounds on memory are the benchmark's to judge."""

import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("mixed", ["ok     0 root runs failed, 0 children left", "ok     at the start"]),
        ("wide", ["ok     1000 of 1000 children at once answered"]),
        ("long", ["ok     200 turns, 600 of 600 answers heard, 0 twice"]),
    ],
)
def test_nothing_is_left_behind_and_open_files_suffice(part, expected):
    command = [sys.executable, SOAK, "--part", part, "--delegations", "1000", "--turns", "200"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=55)
    assert done.stderr == ""
    assert [line for line in expected if line not in done.stdout] == [], done.stdout
