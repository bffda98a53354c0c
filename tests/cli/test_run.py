"""`run` and `resume`, as processes, against a loopback model server."""

import json
import os
import re
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from retinue import Session

from support.command import MODEL, call, environment, retinue, started
from support.model_server import Answer, Failure, ModelServer, Stall
from support.model_wire import check_pairs

HOSTILE = "\x1b]0;title\x07\x1b[2J[red]x[/red] \u202egnp.exe\r\n"


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    (root / ".claude/agents").mkdir(parents=True)
    (root / ".claude/agents/reader.md").write_text("---\ndescription: Reads.\n---\nYou read files.")
    (root / "note.txt").write_text("the word is heron")
    return root


def is_child(seen):
    return "You read files." in seen.system


def test_a_delegation_answers_on_stdout_and_can_be_resumed(project):
    def model(seen):
        if is_child(seen):
            if not seen.results:
                return [call("read_file", path="note.txt"), call("write_file", path="new.txt", content="x")]
            return " / ".join(seen.results)
        if seen.last.content == "And again?":
            return f"{len(seen.messages)} messages, bash: {'bash' in seen.tools}"
        if not seen.results:
            return [call("agent", subagent_type="reader", description=HOSTILE, prompt="Read the note.")]
        return HOSTILE + seen.results[0]

    before = sorted(project.rglob("*"))
    with ModelServer(model) as server:
        options = [*MODEL, "--base-url", server.base_url("openai"), "--deny", "bash"]
        first = retinue("run", "-", *options, input="\ufeffWhat is the wörd?".encode(), cwd=project)
        (session,) = (row["id"] for row in json.loads(retinue("sessions", "--json").stdout))
        second = retinue("resume", session, "And again?", "--output", "json", cwd=project.parent)

    assert first.returncode == 3, first.stderr
    assert server.requests[0].prompt == "What is the wörd?"
    assert first.stdout.startswith(HOSTILE) and "the word is heron" in first.stdout
    assert f"Session: {session}" in first.stderr
    assert "reader-1: read_file note.txt" in first.stderr
    assert "reader-1: write_file was denied" in first.stderr and "--allow write_file" in first.stderr
    assert "reader-1: done" in first.stderr and "total: 2 agents" in first.stderr
    assert not set(first.stderr) & set("\x1b\x07\u202e\r")
    assert sorted(project.rglob("*")) == before
    database = Path.home() / ".retinue/sessions/retinue.db"
    assert stat.S_IMODE(database.stat().st_mode) == 0o600

    assert second.returncode == 0, second.stderr
    assert str(project) in second.stderr
    assert json.loads(second.stdout) == {
        "outcome": "completed",
        "text": "6 messages, bash: False",
        "reason": None,
        "spent": {"input-tokens": 10, "output-tokens": 5, "cache-read-tokens": 0},
        "session": str(session),
    }
    assert not server.rejected

    stored = retinue("sessions", "--json").stdout
    again = retinue("run", "Anew", *options, "--session", session)
    assert again.returncode == 2 and "retinue resume" in again.stderr
    assert retinue("sessions", "--json").stdout == stored


def test_background_children_ask_and_every_event_is_a_line_of_json(project):
    def model(seen):
        if is_child(seen):
            return f"Told {seen.results[0]}" if seen.results else [call("ask_parent", question="Which note?")]
        said = "\n".join(message.content for message in seen.messages[1:])
        calls = [made.name for message in seen.messages for made in message.tool_calls]
        if not calls:
            return [call("task", **{"agent-type": "reader", "prompt": "Read."})]
        if "Which note?" in said and "task_answer" not in calls:
            return [call("task_answer", **{"agent-id": "reader-1", "answer": "The blue one"})]
        return "Heard." if "Told" in said else "Waiting."

    with ModelServer(model) as server:
        options = ["--background", "--output", "stream-json", "--root", project]
        done = retinue("run", "Go", *options, env=environment(server, RETINUE_MODEL="anthropic:test-model"))

    assert done.returncode == 0, done.stderr
    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert (events[-1]["type"], events[-1]["text"]) == ("run-ended", "Heard.")
    assert any(event.get("content", "").startswith("STATUS: started") for event in events)
    assert any("The blue one" in event.get("inner", {}).get("content", "") for event in events)
    assert "reader-1: asks: Which note?" in done.stderr
    assert not server.rejected


@pytest.mark.sweep
@pytest.mark.parametrize(("number", "dialect"), [(signal.SIGINT, "task"), (signal.SIGTERM, "agent")])
def test_a_signal_stops_the_tree_and_leaves_a_transcript_that_resumes(project, tmp_path, number, dialect):
    def model(seen):
        if is_child(seen):
            return Stall("thinking") if server.count <= 4 else "Read at last."
        if seen.results:
            return f"{''.join(seen.results).count('Read at last.')} answered; {dialect in seen.tools}"
        if dialect == "task":
            return [call("task", **{"agent-type": "reader", "prompt": f"Part {n}"}) for n in range(3)]
        return [call("agent", subagent_type="reader", description="d", prompt=f"Part {n}") for n in range(3)]

    session = tmp_path / "s.jsonl"
    options = [*MODEL, "--dialect", dialect, "--root", project, "--session", session, "--output", "json"]
    with ModelServer(model) as server:
        with started("run", "Go", *options, server=server) as process:
            server.wait_for(lambda: server.count == 4 and server.active == 3, timeout=50)
            process.send_signal(number)
            out, err = process.communicate(timeout=30)
        server.wait_for(lambda: server.active == 0)

        assert process.returncode == 130, err
        assert json.loads(out)["outcome"] == "cancelled"
        assert b"retinue resume" in err and b"Traceback" not in err
        assert b"test-key" not in session.read_bytes()
        assert retinue("resume", session, server=server).stdout == "3 answered; True\n"
        with Session(session) as stored:
            check_pairs(stored.messages()[:-1])
            assert [record.type for record in stored.records()].count("subagent-settled") == 3
    assert not server.rejected


def test_an_interrupt_names_the_worktree_that_it_leaves(project):
    def model(seen):
        if not is_child(seen):
            return [
                call("agent", subagent_type="reader", description="d", prompt="Edit", isolation="worktree")
            ]
        return Stall() if seen.results else [call("write_file", path="new.txt", content="unsaved work")]

    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-C", project]
    for step in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    with (
        ModelServer(model) as server,
        started("run", "Go", *MODEL, "--allow", "write_file", server=server, cwd=project) as process,
    ):
        server.wait_for(lambda: server.count == 3, timeout=50)
        process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=30)[1].decode()

    kept = re.search(r"reader-1 has a worktree at (.+), on the branch", err)
    assert kept and Path(kept[1], "new.txt").read_text() == "unsaved work", err
    assert not subprocess.run([*git, "status", "--porcelain"], check=True, capture_output=True).stdout


def test_a_failed_run_exits_1_and_says_why_in_a_line(project):
    with ModelServer(Failure(401)) as server:
        done = retinue("run", "Go", *MODEL, "--session", project / "s.jsonl", server=server)

    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "set OPENAI_API_KEY" in line


@pytest.mark.sweep
def test_an_endpoint_that_is_not_there_is_one_line(project):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # bound and not listening, so connections are refused
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        done = retinue("run", "Go", "--model", "ollama:x", "--base-url", url, "--session", project / "s")

    assert done.returncode == 1
    # A slow machine takes long enough for the retries to be shown.
    (line,) = (each for each in done.stderr.splitlines() if "main: retrying" not in each)
    assert "ollama serve" in line


def test_a_cap_ends_the_run_and_closed_pipes_are_no_traceback(project):
    def model(seen):
        return Stall("and on ") if seen.prompt == "Talk" else Answer("So far", [call("list_files")])

    reader, closed = os.pipe()
    os.close(reader)
    with ModelServer(model) as server:
        common = {"server": server, "cwd": project}
        with (
            started("run", "Talk", *MODEL, "--output", "stream-json", stdout=closed, **common) as unread,
            started(
                "run", "Go", *MODEL, "--max-total-tokens", 20, "--output", "json", stderr=closed, **common
            ) as unheard,
        ):
            err, out = unread.communicate(timeout=50)[1], unheard.communicate(timeout=50)[0]
    os.close(closed)

    assert unread.returncode == 1 and b"Error" not in err and b"Exception" not in err
    assert unheard.returncode == 1
    assert (json.loads(out)["reason"], json.loads(out)["text"]) == ("budget-exhausted", "So far")


def test_help_imports_nothing_slow():
    done = retinue("--help", env=environment(PYTHONPROFILEIMPORTTIME="1"), stderr=subprocess.PIPE)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "resume" in done.stdout and "typer" in imported
    assert not imported & {"rich", "openai", "anthropic", "mcp", "genai_prices", "jsonschema", "yaml"}
