"""`retinue run` and `retinue resume`, through the real SDKs, against a server as strict as a provider."""

import asyncio
import json
import os
import subprocess
import sys
import threading

import pytest

from support.mixed_run import Snapshot, Witness, check_recovery, decide, job_of, write_agent_files
from support.model_server import Answer, ModelServer

MAIN = "from retinue.cli import main; main()"
CRAMPED = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000)); {MAIN}"
FLAGS = {"agent": [], "task": ["--dialect", "task"], "task-background": ["--background"]}


class Project:
    def __init__(self, folder, mode):
        self.folder, self.mode, self.session = folder, mode, folder / "session.jsonl"
        self.agents = write_agent_files(folder / "agents")
        self.hang_at, self.hanging = None, threading.Event()

    async def handle(self, seen):
        job = job_of(seen.messages)
        Witness(self.folder / "witness").note("request", job)
        if self.hang_at and self.hang_at(job, seen):
            self.hanging.set()
            await asyncio.Event().wait()
        said = decide(seen.messages, self.mode)
        parts = {"text": said} if isinstance(said, str) else {"calls": said}
        return Answer(**parts, input_tokens=1, output_tokens=0)

    def start(self, server, *arguments, program=MAIN):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, "-B", "-c", program, *arguments, "--output", "json"]
        return subprocess.Popen(command, cwd=self.folder, env=os.environ | server.env, text=True, **pipes)

    def run(self, server, wire, **more):
        options = ["--model", f"{wire}:test-model", "--agents-dir", self.agents, "--session", self.session]
        return self.start(server, "run", "Begin.", *options, *FLAGS[self.mode], **more)

    def check_resumes(self, server, killed=True):
        self.hang_at = None
        server.wait_for(lambda: not server.active)
        crash = Snapshot.of(self.session)
        with self.start(server, "resume", self.session) as process:
            out, errors = process.communicate()
        assert (process.returncode, server.rejected) == (0, []), errors
        report = json.loads(out)
        tokens = report["spent"]["input-tokens"]
        check_recovery(self.session, self.mode, [crash], report["text"], tokens, killed=killed)


@pytest.mark.sweep
@pytest.mark.guarantee("transcript.recovery")
@pytest.mark.parametrize(
    ("wire", "mode", "job", "after"),
    [
        ("openai", "agent", "leaf", 2),
        ("anthropic", "agent", "root", 4),
        ("openai", "task-background", "asker", 1),
    ],
)
def test_a_killed_command_is_resumed(tmp_path, wire, mode, job, after):
    project = Project(tmp_path, mode)
    project.hang_at = lambda asking, seen: asking == job and len(seen.results) >= after
    with ModelServer(project.handle) as server:
        with project.run(server, wire) as process:
            try:
                assert project.hanging.wait(50)
                with project.start(server, "resume", project.session) as second:
                    _, refusal = second.communicate()
            finally:
                process.kill()
        assert second.returncode in (1, 2)
        assert "is in use" in refusal
        assert "Traceback" not in refusal
        project.check_resumes(server)


@pytest.mark.sweep
def test_a_full_disk_ends_the_command_with_its_cause(tmp_path):
    project = Project(tmp_path, "agent")
    with ModelServer(project.handle) as server:
        with project.run(server, "openai", program=CRAMPED) as process:
            out, errors = process.communicate()
        assert (process.returncode, json.loads(out)["reason"]) == (1, "transcript-error")
        assert f"cannot write {project.session}: File too large" in errors
        assert "Traceback" not in errors
        project.check_resumes(server, killed=False)
