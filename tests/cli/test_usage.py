"""Everything that needs no model, with the command called in this process."""

import json
import os
from importlib.metadata import version
from pathlib import Path

import pytest

from retinue import Session
from retinue.cli import remembering
from retinue.cli.options import Options
from retinue.cli.streams import UsageError
from retinue.protocol import Message

from support.tool_calls import put

LOCAL = ["--model", "ollama:x"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["run", "Go"], "RETINUE_MODEL"),
        (["serve"], "RETINUE_MODEL"),
        (["run", "Go", "--model", "gpt-5"], "openai:NAME"),
        (["run", "Go", "--model", "openai:gpt-5"], "OPENAI_API_KEY"),
        (["run", "Go", "--model", "anthropic:sonnet"], "ANTHROPIC_API_KEY"),
        (["run", "Go", "--model", "openai:x", "--base-url", "nowhere"], "http or https URL"),
        (["run", " ", *LOCAL], "blank"),
        (["run", "Go", *LOCAL, "--root", "absent"], "--root"),
        (["run", "Go", *LOCAL, "--max-live", "0"], "--max-live"),
        (["run", "Go", *LOCAL, "--max-cost", "nan"], "--max-cost"),
        (["run", "Go", *LOCAL, "--deny", "Bash(rm"], "--deny"),
        (["run", "Go", *LOCAL, "--dialect", "agent", "--background"], "task dialect"),
        (["run", "Go", *LOCAL, "--mcp-config", "absent.json"], "absent.json"),
        (["run", "Go", *LOCAL, "--mcp-config", "notes.txt"], "not valid JSON"),
        (["run", "Go", *LOCAL, "--session", "notes.txt"], "not a transcript"),
        (["run", "Go", *LOCAL, "--session", "."], "not a file"),
        (["resume", "absent.jsonl", *LOCAL], "no transcript at absent.jsonl"),
        (["show", "absent.jsonl"], "no transcript at absent.jsonl"),
        (["show", "notes.txt"], "not a transcript"),
        (["run", *LOCAL], "give a PROMPT"),
        (["run", "Two", "words", *LOCAL], "in quotes"),
        (["run", "Go", *LOCAL, "--max-agents", "0"], "--max-agents"),
        (["run", "Go", *LOCAL, "--context-window", "0"], "--context-window"),
        (["run", "Go", *LOCAL, "--bind", "WebSearch"], "NAME=TOOL"),
        (["run", "Go", *LOCAL, "--option", "stop=[1"], "--option stop is not valid JSON"),
        (["run", "Go", *LOCAL, "--price", "3"], "as in 3,15"),
        (["run", "Go", *LOCAL, "--agent-model", "haiku=small"], "whole spec"),
        (["run", "Go", *LOCAL, "--json-schema", "absent.json"], "cannot be read"),
        (["run", "Go", *LOCAL, "--json-schema", "notes.txt"], "not valid JSON"),
        (["run", "Go", *LOCAL, "--json-schema", '{"type": "odd"}'], "not a valid JSON Schema"),
        (["run", "Go", *LOCAL, "--store", "redis://x"], "not redis://"),
        (["run", "Go", *LOCAL, "--store", "notes.txt"], "notes.txt"),
        (["chat", *LOCAL], "needs a terminal"),
        (["sessions", "--prune", "-1"], "number of days"),
        (["sessions", "--unfinished"], "goes with --prune"),
    ],
)
def test_bad_usage_is_one_line_and_writes_nothing(retinue, tmp_path, arguments, advice):
    (tmp_path / "notes.txt").write_text("Not a transcript")

    code, out, err = retinue(*arguments)

    assert (code, out) == (2, "")
    assert advice in err and len(err.splitlines()) == 1
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("notes.txt", "Not a transcript")
    ]
    assert not os.listdir(os.environ["HOME"])


def test_version_and_unknown_options(retinue):
    assert retinue("--version") == (0, f"retinue {version('retinue')}\n", "")
    assert retinue("run", "Go", "--dialect", "french")[0] == 2


def test_simulate_is_a_command(retinue):
    code, out, _ = retinue("simulate", "--seed", 3)
    assert code == 0 and "Seed 3" in out


def test_a_session_in_use_is_refused(retinue):
    with Session("s.jsonl"):
        code, _, err = retinue("run", "Go", *LOCAL, "--session", "s.jsonl")
    assert code == 2 and "in use" in err


def test_agents_lists_what_loaded_what_lost_and_what_broke(retinue, tmp_path):
    files = {
        ".retinue/agents/a.md": "---\nname: critic\ndescription: d\ntools: Read, Bash, Odd\n"
        "disallowedTools: Bash\nmodel: haiku\n---\n",
        ".claude/agents/b.md": "---\nname: critic\ndescription: d\n---\n",
        ".claude/agents/[red]\x1b[2J.md": "no frontmatter",
        "other/c.md": "---\ndescription: d\n---\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)

    code, table, _ = retinue("agents")
    rows = [" ".join(row.split()) for row in table.splitlines()]
    assert code == 0
    assert "critic project inherit, not haiku read_file" in rows
    assert "critic: unknown tools, which grant nothing: Odd" in rows
    assert "critic in .claude/agents/b.md: the one from project is used" in rows
    assert rows[-1].startswith(r".claude/agents/[red]\x1b[2J.md: no frontmatter")

    report = json.loads(retinue("agents", "--json", "--model", "anthropic:opus")[1])
    assert report["agents"][0]["model"] == {"declared": "haiku", "model": "anthropic:haiku"}
    report = json.loads(retinue("agents", "--json", "--agents-dir", "other")[1])
    assert [agent["name"] for agent in report["agents"] if agent["file"]] == ["c"]


def test_show_prints_a_tree_or_writes_a_page_but_never_over_a_transcript(retinue, tmp_path):
    with Session("s.log") as session:
        session.append("run-started", {"run-id": "r"})
        session.append("message", {"message": Message("user", "Count the herons")})
    stored = (tmp_path / "s.log").read_bytes()

    code, out, _ = retinue("show", "s.log")
    assert code == 0 and "interrupted" in out and "Count the herons" in out and "retinue resume" in out
    code, out, _ = retinue("show", "s.log", "--agent", "main")
    assert code == 0 and "] Prompt\n    Count the herons" in out
    code, _, err = retinue("show", "s.log", "--agent", "mane")
    assert code == 2 and "no agent 'mane': the nearest are main" in err
    assert retinue("show", "s.log", "--html", "page.html")[0] == 0
    assert "Count the herons" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert retinue("show", "s.log", "--html", "./s.log")[0] == 2
    assert retinue("show", "s.log", "--html", "absent/page.html")[0] == 1
    assert (tmp_path / "s.log").read_bytes() == stored


def recalled(meta, **given):
    return remembering.recall(Options(**given), meta)


def test_resume_falls_back_on_the_session_and_the_command_line_wins():
    first = Options(
        model="ollama:a", base_url="http://localhost:1", dialect="task", background=True, max_cost=2.0
    )
    meta = remembering.to_meta(first)

    same = recalled(meta)
    assert (same.model, same.base_url, same.root) == ("ollama:a", "http://localhost:1", Path.cwd())
    assert (same.dialect, same.background, same.max_cost) == ("task", True, 2.0)
    other = recalled(meta, model="anthropic:b", dialect="agent", max_cost=3.0)
    assert (other.base_url, other.dialect, other.background, other.max_cost) == (None, "agent", None, 3.0)


def test_resume_waits_for_the_model_as_long_as_the_first_run_did():
    assert recalled(remembering.to_meta(Options(model="ollama:a", outage_timeout=0))).outage_timeout == 0


def test_a_session_cannot_permit_a_tool_or_start_a_server():
    meta = {"allow": ["bash"], "mcp-config": "servers.json", "deny": ["grep", "glob"]}

    assert (recalled(meta).allow, recalled(meta).mcp_config) == (None, None)
    assert recalled(meta, deny=["bash"], allow=["glob"]).deny == ["grep", "bash"]
    with pytest.raises(UsageError, match="max-live"):
        recalled({"max-live": "many"})


@pytest.mark.parametrize("file", ["hooks/hooks.json", "agents/a.md"])
def test_a_session_cannot_bring_hooks_from_outside_the_project(tmp_path, file):
    hooks = json.dumps({"PreToolUse": [{"hooks": [{"type": "command", "command": "true"}]}]})
    put(tmp_path / "kit", {file: hooks if "json" in file else f"---\ndescription: d\nhooks: {hooks}\n---\n"})
    meta = {"root": str(tmp_path / "project"), "add-plugin": [str(tmp_path / "kit")]}

    with pytest.raises(UsageError, match=f"{file}, which starts programs"):
        recalled(meta)
    assert recalled(meta, add_plugin=[tmp_path / "kit"]).add_plugin == [tmp_path / "kit"]
    assert recalled(meta, root=tmp_path).add_plugin == [tmp_path / "kit"]


@pytest.mark.parametrize(
    "url", ["https://models.example/v1", "http://localhost.example", "http://a.example\\@localhost"]
)
def test_a_session_cannot_send_the_key_to_another_machine(url):
    with pytest.raises(UsageError, match="--base-url"):
        recalled({"model": "openai:a", "base-url": url})
    assert recalled({"model": "openai:a", "base-url": url}, base_url=url).base_url == url


def test_secrets_in_an_endpoint_are_not_stored():
    meta = remembering.to_meta(Options(base_url="https://me:secret@models.example/v1?key=secret"))
    assert meta["base-url"] == "https://models.example/v1"
