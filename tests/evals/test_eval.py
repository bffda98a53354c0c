"""The eval's own checks, on scripted models behind a loopback server."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from retinue.protocol import ToolCall

from support.command import environment
from support.model_server import ModelServer

pytestmark = pytest.mark.sweep
RUN = Path(__file__).resolve().parents[2] / "evals/run.py"


def call(tool, /, **arguments):
    return [ToolCall("", tool, json.dumps(arguments))]


def diligent(seen):
    """Passes the prompt down and the file's text up."""
    if seen.last.role == "tool":
        return seen.last.content
    if "agent" not in seen.tools:
        return call("read_file", path=re.search(r"config/\w+\.toml", seen.prompt)[0])
    (key,) = seen.body["tools"][0]["function"]["parameters"]["required"]
    return call("agent", **{key: seen.prompt})


def inventive(seen):
    return "The port is 80." if seen.last.role == "tool" or "agent" not in seen.tools else diligent(seen)


def evaluate(server, folder, *arguments):
    command = [sys.executable, RUN, "openai:m", "--results", folder, *arguments, "--toolset", "small"]
    done = subprocess.run(command, env=environment(server), capture_output=True, text=True, timeout=55)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_job_needs_its_answer_and_its_feature_and_is_run_once(tmp_path):
    with ModelServer(diligent) as server:
        report = evaluate(server, tmp_path, "--only", "look-up", "--only", "background")
        asked = server.count
        assert evaluate(server, tmp_path, "--only", "look-up", "--only", "background") == report
        assert server.count == asked
    assert re.match(r"look-up .* right\nbackground .* WRONG: no background\n1 of 2 right", report)


@pytest.mark.parametrize(
    ("model", "verdict"), [(inventive, "the answer lacks"), ("Who knows?", "0 children")]
)
def test_an_answer_that_was_not_looked_up_is_wrong(model, verdict, tmp_path):
    with ModelServer(model) as server:
        assert f"WRONG: {verdict}" in evaluate(server, tmp_path, "--only", "look-up")


def test_the_peer_gets_a_job_right_with_the_same_model(tmp_path):
    with ModelServer(diligent) as server:
        report = evaluate(server, tmp_path, "--only", "look-up", "--peer", server.base_url("openai"))
    assert "1 of 1 right" in report


def able(seen):
    """Knows how to do the jobs that need a feature, and the one that edits."""
    last, said = seen.last.content, "\n".join(message.content for message in seen.messages[1:])
    path = (re.findall(r"\w+/\w+\.(?:toml|py)", last) or re.findall(r"config/\w+\.toml", said) or [""])[-1]
    ticket = " ".join(re.findall(r"T\d{5}", said)[:1])
    if not seen.tools:
        return f"The ticket is {ticket}."
    if "agent" not in seen.tools:
        if seen.last.role == "tool" and not last.startswith("Your parent"):
            return last
        if ports := re.search(r"from (\d+) to (\d+)", last):
            return call("edit_file", path=path, old_string=ports[1], new_string=ports[2])
        return call("read_file", path=path) if path else call("ask_parent", question="Which file?")
    if "Report from" in last:
        return f"{last} {ticket}"
    if " asks: " in last or last.startswith("Send that same"):
        return call("send_message", to="1", message=path)
    if last.endswith(("say OK.", "meet again.")):
        return "OK"
    if quoted := re.search(r'"(.*)"', last):
        return call("agent", prompt=quoted[1])
    return call("background_agent" if "background" in last else "agent", prompt=last)


@pytest.mark.sweep
@pytest.mark.parametrize("job", ["edit", "question", "background", "follow-up", "overflow"])
def test_a_model_that_uses_the_feature_gets_the_job_right(job, tmp_path):
    with ModelServer(able) as server:
        assert "1 of 1 right" in evaluate(server, tmp_path, "--only", job)
