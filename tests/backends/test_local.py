"""The real worker process, with a stand-in for the engine. tests/real has the engine itself."""

import asyncio
import importlib.util
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from retinue import AgentLoop, Tools
from retinue.backends import BackendError, ConfigurationError, Local, from_spec
from retinue.backends.local import engine as local_engine
from retinue.protocol import Log, Message, Spent, ToolCall

from support.asking import HELLO, ask, failure_of


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support/stand_in_engine"), prepend=":")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").touch()
    return str(tmp_path / "model")


def say(text):
    return Message("user", text)


async def test_a_request_and_its_reply(folder):
    model = from_spec(f"local:{folder}", options={"temperature": 0.5}, price=(1e6, 0))
    call = ToolCall("1", "now", "{}")
    history = HELLO, Message("assistant", "", (call,)), Message("tool", "noon", tool_call_id="1")
    echoed, calling = await asyncio.gather(ask(model, *history), ask(model, say("call")))

    sent = json.loads(echoed.text)
    assert sent["messages"][2]["content"] == '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    listed = sent["messages"][0]["content"].partition("<tools>\n")[2].partition("</tools>")[0]
    assert [json.loads(tool)["name"] for tool in listed.splitlines()] == ["read_file", "now"]
    assert (sent["temperature"], sent["enable_thinking"]) == (0.5, False)
    assert calling.spent == Spent(input_tokens=7, output_tokens=3, cost=7)

    error = await failure_of(model, say("too long"))
    assert (error.kind, error.window, model.context_window) == ("overflow", 4096, 4096)


@pytest.mark.parametrize(("cap", "runs"), [(4, 1), (3, 0)])
async def test_a_call_is_run_unless_it_ends_at_the_cap(folder, cap, runs):
    ran = []

    def now() -> str:
        """The time."""
        ran.append("now")
        return "noon"

    await AgentLoop([Local(folder, options={"max_tokens": cap})], provider=Tools(now)).run("call").result
    assert len(ran) == runs


async def test_progress_is_shown_and_whole_weights_are_kept(folder, monkeypatch, tmp_path):
    model = Local(folder)
    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_STALLS", "BF16")
        run = AgentLoop([model]).run("Hello")
        async for event in run.events():
            if isinstance(event, Log) and "quantising" in event.message:
                run.cancel()
        assert (await run.result).outcome == "cancelled"

    first, second = [], []
    await model.load(first.append)
    await model.aclose()
    await model.load(second.append)
    assert "quantising" in first[0]
    assert second == [f"local:{folder}: loading"]


@pytest.mark.sweep
async def test_an_engine_that_hangs_as_it_quantises_gets_one_more_try(folder, monkeypatch):
    monkeypatch.setattr(local_engine, "REMINDER_SECONDS", 0.5)
    monkeypatch.setenv("STAND_IN_STALLS", "BF16 F32")
    with pytest.raises(BackendError, match="its engine hangs"):
        await Local(folder).load()

    monkeypatch.setenv("STAND_IN_STALLS", "BF16")
    said = []
    await Local(folder).load(said.append)
    assert sum("hung" in line for line in said) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_a_busy_engine_ends_when_its_parent_is_killed(folder, monkeypatch):
    monkeypatch.setenv("STAND_IN_STALLS", "BF16")
    program = f"import asyncio, retinue.backends as b; asyncio.run(b.Local({folder!r}).load(print))"
    with subprocess.Popen([sys.executable, "-uc", program], stdout=subprocess.PIPE, text=True) as parent:
        next(line for line in parent.stdout if "quantising" in line)
        parent.kill()

    monkeypatch.delenv("STAND_IN_STALLS")
    said = []
    asyncio.run(Local(folder).load(said.append))  # An engine that lived on would hold the weights' lock.
    assert said[-1].endswith("loading")


async def test_a_cancel_stops_the_engine_and_the_next_request_works(folder):
    model, heard = Local(folder), asyncio.Queue()
    asking = asyncio.create_task(
        ask(model, say("stall"), on_text=lambda text: text and heard.put_nowait(text))
    )
    pid = int(await heard.get())
    waiting = asyncio.create_task(ask(model, say("pid")))
    asking.cancel()

    assert int((await waiting).text) != pid
    assert asking.cancelled() and not psutil.pid_exists(pid)


async def test_an_engine_that_dies_is_reported(folder):
    assert "memory may have run out" in str(await failure_of(Local(folder), say("die")))


def test_the_engine_ends_with_its_event_loop(folder):
    assert not psutil.pid_exists(int(asyncio.run(ask(Local(folder), say("pid"))).text))


class Mirror(BaseHTTPRequestHandler):
    """Serves one repository's files, and can list them only at `main`."""

    FILES = ("config.json", "model.safetensors", "README.md", "consolidated.safetensors", "onnx/config.json")

    def do_GET(self):
        path = self.path.partition("?")[0]
        if path == "/api/models/some/model/tree/main":
            body = json.dumps([{"type": "file", "path": name, "size": 2, "oid": "0"} for name in self.FILES])
        elif path.startswith("/some/model/resolve/"):
            body = "{}"
        else:
            self.send_error(404)
            return
        self.send_response(200)
        for header in {"Content-Length": len(body), "ETag": path[-4:], "X-Repo-Commit": "a" * 40}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode() if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()


@pytest.mark.sweep
async def test_weights_come_from_a_mirror_and_are_then_used_offline(folder, monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror, monkeypatch.context() as patch:
        threading.Thread(target=mirror.serve_forever).start()
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{mirror.server_port}")
        patch.delenv("HF_HUB_OFFLINE")
        try:
            await Local("some/model").load()
        finally:
            mirror.shutdown()
    fetched = (tmp_path / "cache/hub/models--some--model/snapshots" / ("a" * 40)).iterdir()
    assert sorted(file.name for file in fetched) == ["config.json", "model.safetensors"]
    await Local("some/model", options={"quantization": "Q8_0"}).load()


async def test_a_model_that_cannot_be_had_is_reported(folder):
    with pytest.raises(BackendError, match=r"local:nobody/nothing cannot be loaded: \S"):
        await Local("nobody/nothing").load()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": {"enable_shell": True}}, "no option 'enable_shell'"),
        ({"options": {"context_window": "big"}}, "number of tokens"),
        ({"options": {"quantization": "../x"}}, "Q4K"),
        ({"base_url": "http://127.0.0.1:1"}, "no endpoint"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(ConfigurationError, match=words):
        from_spec("local:a/b", **settings)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigurationError, match=r"\.\[local\]"):
        Local("a/b")
