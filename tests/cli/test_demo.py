import re
import subprocess
import sys
from pathlib import Path

import pytest

from retinue.catalog.todo_tool import MAX_TODOS
from retinue.workspace.limits import GLOB_ALTERNATIVES

from support.command import environment
from support.model_server import ModelServer

pytestmark = pytest.mark.sweep
REPOSITORY = Path(__file__).resolve().parents[2]


def demo(env):
    command = [sys.executable, REPOSITORY / "examples/demo.py"]
    return subprocess.run(command, env=env, capture_output=True, encoding="utf-8", timeout=55)


def test_the_stand_in_says_what_it_is_and_its_counts_are_true():
    done = demo(environment())

    assert done.returncode == 0, done.stderr
    assert "stand-in, not a language model" in done.stdout
    for folder in ("protocol", "actors", "host"):
        sources = [file.read_text(encoding="utf-8") for file in (REPOSITORY / folder).rglob("*.py")]
        classes = sum(len(re.findall(r"(?m)^class \w", source)) for source in sources)
        assert f"{folder}/ has {len(sources)} modules and {classes} classes." in done.stdout
    assert done.stderr.rindex("started by main") < done.stderr.index(": done")


def test_a_model_that_is_set_is_used():
    with ModelServer("From the model.") as server:
        done = demo(environment(server, RETINUE_MODEL="openai:test-model"))

    assert done.stdout.endswith("From the model.\n") and "stand-in" not in done.stdout
    assert "agent" in server.requests[0].tools and "bash" not in server.requests[0].tools


def real_demo(env, setup=""):
    program = f"""
import runpy, sys
sys.path.insert(0, {str(REPOSITORY / "examples")!r})
from demo_model import real
{setup}
sys.argv[1:] = ["--real"]
runpy.run_path(sys.path[0] + "/demo.py", run_name="__main__")
"""
    env = {**env, "HF_HUB_OFFLINE": "1", "HF_HOME": env["HOME"]}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=env, capture_output=True, encoding="utf-8", timeout=55)


@pytest.mark.parametrize("is_right", [True, False])
def test_a_real_models_answer_is_checked_against_the_files(is_right):
    with ModelServer(
        f"They are {GLOB_ALTERNATIVES} and {MAX_TODOS if is_right else MAX_TODOS * 10}."
    ) as server:
        done = real_demo(environment(server, RETINUE_MODEL="openai:test-model"))

    assert done.returncode == (0 if is_right else 1), done.stderr
    assert ("NOT in the answer" in done.stdout) != is_right


@pytest.mark.parametrize(
    ("gib", "why"), [(4, "Memory is short: quantising needs"), (64, "The model cannot be had: local:")]
)
def test_without_its_model_the_demo_says_why_and_uses_the_stand_in(gib, why):
    done = real_demo(environment(), f"real.memory = lambda: {gib} * 2**30")

    assert done.returncode == 0, done.stderr
    said = [done.stdout.index(words) for words in ("downloads 6.2 GB", why, "stand-in", "In all:")]
    assert said == sorted(said)
