"""The tutorial's files, run one after another as a reader would."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from retinue.protocol import ToolCall

from support.model_server import ModelServer

pytestmark = pytest.mark.sweep
TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
FILES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", TUTORIAL, re.DOTALL))


def shop_model(seen):
    if "find_order" in seen.tools:
        steps = ["find_order", "refund"] if "refund" in seen.prompt else ["find_order"]
        todo = steps[len(seen.results) :]
        return [ToolCall("", todo[0], '{"number": 7}')] if todo else seen.results[-1]
    if not seen.results:
        job = {"description": "Order 7", "prompt": seen.last.content, "subagent_type": "clerk"}
        return [ToolCall("", "agent", json.dumps(job))]
    if "JSON Schema" in str(seen.messages):
        return '{"order": 7, "broken": true}'
    return f"The clerk says: {seen.results[0].splitlines()[0]}"


def test_each_step_prints_what_the_tutorial_says(tmp_path):
    assert len(FILES) == TUTORIAL.count("```python")
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)

    with ModelServer(shop_model) as server:

        def run(name):
            env = {**os.environ, **server.env, "RETINUE_MODEL": "anthropic:sonnet"}
            done = subprocess.run(
                [sys.executable, name], cwd=tmp_path, env=env, capture_output=True, text=True
            )
            assert (done.returncode, done.stderr) == (0, "")
            return done.stdout.splitlines()

        assert run("first.py") == [
            "completed The clerk says: Order 7: one teapot, 30 euros, reported broken on arrival."
        ]
        assert run("second.py") == ["clerk-1 working", "clerk-1 done", "Status(order=7, broken=True)"]
        assert run("before.py") == ["clerk-1 wants to call refund", "suspended"]
        asked = server.count
        refunded, answer = run("after.py")
        assert (
            refunded.startswith("refunding order 7 with the key run-")
            and answer == "The clerk says: Refunded."
        )
        assert server.count == asked + 2
    assert not server.rejected
