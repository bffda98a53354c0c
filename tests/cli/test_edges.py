"""The command when its reader pauses, a key turns up in a result, or an MCP server misbehaves."""

import asyncio
import contextlib
import json
import os
import select
import signal
import sys
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from retinue import protocol as p
from retinue.cli.redaction import without_keys
from retinue.transcript.secrets import Secrets

from support.command import (
    EARLY_MCP_SERVER,
    MODEL,
    call,
    environment,
    retinue,
    started,
    wait_until,
    wait_until_gone,
)
from support.model_server import ModelServer

pytestmark = pytest.mark.sweep
KEY = "sk-made-up-0123456789abcdef"


@pytest.fixture
def full_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    with open(reader, "rb") as reading, open(writer, "wb") as writing:
        yield reading, writing


def processes_in(file):
    wait_until(lambda: file.exists() and file.read_text(), 50)
    return [psutil.Process(pid) for pid in json.loads(file.read_text())]


def config(folder, **servers):
    (folder / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    return ["--mcp-config", folder / "servers.json", "--allow", "mcp__*"]


@pytest.mark.parametrize("output", ["json", "stream-json"])
def test_one_signal_stops_the_tree_while_nobody_reads(tmp_path, full_pipe, output):
    options = [*MODEL, "--allow", "bash", "--no-sandbox", "--output", output]  # the pid must be the real one
    paused = {"stdout": full_pipe[1], "stderr": full_pipe[1]}
    with (
        ModelServer([call("bash", command="echo [$$] > pid; sleep 50")]) as server,
        started("run", "Go", *options, server=server, cwd=tmp_path, **paused) as process,
    ):
        shell = processes_in(tmp_path / "pid")
        process.terminate()
        assert process.wait(20) == 130
    wait_until_gone(shell)


@pytest.mark.parametrize("blocks", [True, False], ids=["blocking", "non-blocking"])
def test_an_answer_waits_for_a_reader_that_comes_back(tmp_path, full_pipe, blocks):
    reading, writing = full_pipe
    os.set_blocking(writing.fileno(), blocks)
    session, answer = tmp_path / "s.jsonl", "word " * 40_000
    with (
        ModelServer(answer) as server,
        started("run", "Go", *MODEL, "--session", session, server=server, stdout=writing) as process,
    ):
        writing.close()
        wait_until(lambda: session.exists() and b"run-ended" in session.read_bytes(), 50)
        assert reading.read().decode().lstrip("\n") == f"{answer}\n"
        assert process.wait(20) == 0


def test_a_server_whose_client_does_not_read_still_stops(tmp_path, full_pipe):
    session, (requests, asking) = tmp_path / "s.jsonl", os.pipe()
    os.write(asking, b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
    options = ["--model", "ollama:x", "--session", session]
    with started("serve", *options, stdin=requests, stdout=full_pipe[1], cwd=tmp_path) as process:
        wait_until(lambda: not select.select([requests], [], [], 0)[0], 50)
        process.terminate()
        assert process.wait(20) == 130
    os.close(requests)
    os.close(asking)


def test_a_second_signal_ends_a_busy_mcp_server_and_its_helper(tmp_path):
    options = [*MODEL, *config(tmp_path, s=EARLY_MCP_SERVER)]
    with (
        ModelServer([call("mcp__s__block", path=str(tmp_path / "pids"))]) as server,
        started("run", "Go", *options, server=server, cwd=tmp_path) as process,
    ):
        family = processes_in(tmp_path / "pids")
        process.send_signal(signal.SIGINT)
        next(line for line in process.stderr if b"Stopping" in line)
        time.sleep(1.1)  # a signal that comes sooner counts as the first one's echo
        process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=20)[1]
    assert process.returncode == 130 and b"Traceback" not in err
    wait_until_gone(family)


@pytest.mark.guarantee("store.no-orphans")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the watchdog")
def test_a_busy_mcp_server_and_its_helper_end_when_the_command_is_killed(tmp_path):
    options = [*MODEL, *config(tmp_path, s=EARLY_MCP_SERVER)]
    with (
        ModelServer([call("mcp__s__block", path=str(tmp_path / "pids"))]) as server,
        started("run", "Go", *options, server=server, cwd=tmp_path) as process,
    ):
        family = processes_in(tmp_path / "pids")
        process.kill()
    wait_until_gone(family)


def test_servers_and_tools_that_cannot_be_used_are_named_and_the_run_goes_on(tmp_path):
    faulty = {"gone": {"command": "no-such-program"}, "unset": {"url": "${NOT_SET_ANYWHERE}"}}
    options = [*MODEL, *config(tmp_path, **faulty, s=EARLY_MCP_SERVER)]
    with ModelServer(lambda seen: " ".join(name for name in seen.tools if "mcp" in name)) as server:
        done = retinue("run", "Go", *options, server=server, cwd=tmp_path)

    assert (done.returncode, sorted(done.stdout.split())) == (0, ["mcp__s__block", "mcp__s__reply"])
    named = [line.split("'")[1] for line in done.stderr.splitlines() if "left out" in line]
    assert named == ["unset", "gone", "shapeless", "queued"]


@pytest.mark.parametrize("output", ["text", "stream-json"])
def test_a_key_is_in_no_output(tmp_path, output):
    def model(seen):
        if seen.results:
            return f"It says {seen.results[0]}"
        return [call("read_file", path="notes.txt"), call("grep", pattern=f"{'x' * 100}{KEY}")]

    (tmp_path / "notes.txt").write_text(f"key: {KEY}")
    with ModelServer(model) as server:
        env = environment(server, ANTHROPIC_API_KEY=KEY)
        done = retinue("run", "Go", *MODEL, "--output", output, env=env, cwd=tmp_path)

    assert done.returncode == 0 and "key: [key removed]" in done.stdout
    assert KEY[:12] not in done.stdout + done.stderr


@given(st.lists(st.sampled_from([KEY, KEY[:9], "s", "é ", "\ud800"]), max_size=6), st.integers(1, 30))
def test_tokens_join_into_the_text_without_its_keys_however_they_are_cut(parts, size):
    text = "".join(parts)
    replies = [*(p.Token(text[at : at + size]) for at in range(0, len(text), size)), p.RequestEnded()]

    async def two_agents():
        for number, event in enumerate(replies, 1):
            yield replace(event, run_id="root", seq=2 * number - 1)
            inner = replace(event, run_id="child", seq=number)
            yield p.Subagent("a-1", "a", None, "c", inner, run_id="root", seq=2 * number)

    async def cleaned():
        return [event async for event in without_keys(two_agents(), Secrets(KEY))]

    outer = asyncio.run(cleaned())
    for events in (outer, [event.inner for event in outer if event.type == "subagent"]):
        said = "".join(event.text for event in events if event.type == "token")
        assert said == text.replace(KEY, "[key removed]")
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
