import re
import subprocess
import sys
from pathlib import Path

from support.command import environment
from support.model_server import ModelServer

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
