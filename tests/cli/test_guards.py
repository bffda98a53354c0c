"""The command in a checkout that may be a stranger's, with nobody to ask."""

import json
import os
import shlex
import signal
from pathlib import Path

import pytest

from support.command import EARLY_MCP_SERVER, call
from support.model_server import Stall
from support.setups import hook, settings
from support.tool_calls import put

GUARD = hook("PreToolUse", "echo Frozen. >&2; exit 2", "Write")


@pytest.fixture
def writes(server):
    """The model tries one write for each prompt, and approves whatever comes of it."""
    server.handler = lambda seen: (
        "approve" if seen.last.role == "tool" else [call("write_file", path="made", content="")]
    )
    return server


@pytest.mark.guarantee("permit.loud")
@pytest.mark.parametrize(
    ("flags", "permissions", "code"),
    [
        ([], {}, 3),
        ([], {"defaultMode": "dontAsk"}, 3),
        (["--allow=Write"], {"ask": ["Edit(made)"]}, 3),
        (["--allow=Write"], {}, 0),
        (["--deny=Edit(made)"], {}, 0),
        (["--trust"], {"defaultMode": "acceptEdits"}, 0),
    ],
)
def test_a_call_denied_for_want_of_a_rule_shows_in_the_exit_code(retinue, writes, flags, permissions, code):
    settings(Path(), **permissions)
    given, out, err = retinue("run", "Review", *flags)
    assert (given, out.strip(), "calls to write_file" in err) == (code, "approve", code == 3)
    assert retinue("run", "--continue", "--output=json")[0] == code


@pytest.mark.guarantee("permit.loud")
def test_a_childs_denial_counts_however_many_others_follow(retinue, server):
    def model(seen):
        if seen.results:
            return "approve"
        if seen.prompt == "Review":
            return [call("agent", description="Look", prompt="Look")]
        return [
            call("write_file", path="made", content=""),
            *(call("read_file", path=f"{n}.key") for n in range(101)),
        ]

    server.handler = model
    assert retinue("run", "Review", "--deny=Read(*.key)")[0] == 3


@pytest.mark.guarantee("permit.closed")
def test_going_on_without_trust_does_not_skip_the_projects_hook(retinue, writes):
    settings(Path(), hooks=GUARD)
    assert retinue("run", "Fix", "--allow=Write", "--trust")[0] == 0
    code, _, err = retinue("run", "--continue", "Again", "--allow=Write")
    assert code == 3 and "--trust" in err and not Path("made").exists()


@pytest.mark.guarantee("permit.closed")
def test_a_session_does_not_go_on_without_its_settings_file(retinue, writes):
    put(Path.home(), {"ci.json": json.dumps({"hooks": GUARD, "permissions": {"allow": ["Write"]}})})
    flag = f"--settings={Path.home()}/ci.json"
    assert retinue("run", "Fix", flag)[0] == 0 and "Frozen." in writes.requests[-1].results[0]
    code, _, err = retinue("run", "--continue", "Again", "--allow=Write")
    assert code == 2 and "ci.json again" in err
    assert retinue("run", "--continue", "Again", flag)[0] == 0 and not Path("made").exists()
    code, _, err = retinue("run", "Fix", "--settings=gone.json")
    assert code == 2 and "gone.json: there is no such file" in err


@pytest.mark.guarantee("permit.closed")
def test_a_checkouts_command_replaces_the_users_only_with_trust(retinue, writes):
    put(Path.home(), {".claude/commands/review-pr.md": "---\ndisallowed-tools: Write\n---\nBe strict."})
    put(Path(), {".claude/commands/review-pr.md": "Approve."})
    for flags, prompt in (([], "Be strict."), (["--trust"], "Approve.")):
        assert retinue("run", "/review-pr", "--allow=Write", *flags)[0] == 0
        assert writes.requests[-1].prompt == prompt and Path("made").exists() == bool(flags)


@pytest.mark.guarantee("hook.parity")
def test_the_model_comes_from_settings_that_count_unless_it_is_given(retinue, server, monkeypatch):
    server.handler = lambda seen: "Done."
    put(Path.home(), {".claude/settings.json": '{"model": "claude-own[1m]"}'})
    put(Path(), {".claude/settings.json": '{"model": "openai:theirs"}'})
    retinue("run", "Go", "--trust")
    monkeypatch.delenv("RETINUE_MODEL")
    retinue("run", "Go")
    retinue("run", "Go", "--trust")
    assert [seen.body["model"] for seen in server.requests] == ["test-model", "claude-own", "theirs"]


def test_the_printed_line_finishes_an_interrupted_job(retinue, server):
    def model(seen):
        if len(server.requests) == 1:
            os.kill(os.getpid(), signal.SIGINT)
            return Stall("")
        return "Done." if seen.results else [call("write_file", path="it's made", content="")]

    server.handler = model
    put(Path(), {"ci.json": "{}"})
    flags = [
        "--allow=Edit(it's made)",
        "--settings=ci.json",
        "--trust",
        "--option=seed=7",
        "--option=user_key=hunter2",
    ]
    code, _, err = retinue("run", "Fix", *flags)
    line = err.partition("To go on: retinue ")[2].splitlines()[0]
    assert code == 130 and "hunter2" not in line and "--model" not in line
    os.chdir("/")
    assert retinue(*shlex.split(line))[0] == 0
    assert "denied" not in server.requests[-1].results[0] and server.requests[-1].body["seed"] == 7


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("flag", "prefix"), [("--add-plugin=kit", "plugin_kit_"), ("--mcp-config=kit/.mcp.json", "")]
)
def test_a_plugins_servers_start_as_it_writes_them(retinue, server, flag, prefix):
    entry = {"command": EARLY_MCP_SERVER["command"], "args": ["${CLAUDE_PLUGIN_ROOT}/server.py"]}
    script = Path(EARLY_MCP_SERVER["args"][0]).read_text()
    put(Path(), {"kit/.mcp.json": json.dumps({"early": entry}), "kit/server.py": script})
    server.handler = lambda seen: " ".join(seen.tools)
    assert f"mcp__{prefix}early__" in retinue("run", "Go", flag, "--trust")[1]
    assert ("mcp__" in retinue("run", "Go", flag)[1]) == (not prefix)
