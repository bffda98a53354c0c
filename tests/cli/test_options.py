"""What each option of `run` does to the run."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from support.agent_files import write_agent
from support.command import EARLY_MCP_SERVER, call
from support.model_media import png
from support.model_server import Answer, Failure, Stall, in_turn
from support.projects import project
from support.tool_calls import put

VERDICT = {"type": "object", "properties": {"bugs": {"type": "integer"}}, "required": ["bugs"]}


def making(*calls):
    return lambda seen: "\n".join(seen.results) if seen.results else list(calls)


def delegate(kind="general-purpose"):
    return call("agent", description="A job", prompt="Help.", subagent_type=kind)


@contextlib.contextmanager
def piped(data):
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    with open(reader) as stdin, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", stdin)
        yield stdin


def test_a_dash_adds_stdin_and_without_it_the_input_is_left_with_a_warning(retinue, server, tmp_path):
    put(tmp_path, {".claude/commands/review.md": "Review $ARGUMENTS."})
    with piped(b"/review + a line\n"):
        assert "stdin" not in retinue("run", "/review 12", "-")[2]
    with piped(b"/review 13"):
        retinue("run", "-")
    with piped(b"+ a line\n") as stdin:
        assert retinue("run", "Review this")[2].count("put - after the prompt") == 1
        assert stdin.read() == "+ a line\n"
    with piped(b""):
        assert "stdin" not in retinue("run", "Quiet")[2]

    prompts = [seen.prompt for seen in server.requests]
    assert prompts == ["Review 12.\n\n/review + a line\n", "/review 13", "Review this", "Quiet"]


@pytest.mark.guarantee("permit.visible")
def test_a_list_of_rules_allows_and_the_json_names_what_was_denied(retinue, server, tmp_path):
    server.handler = making(call("write_file", path="new", content=""), call("bash", command="rm new"))
    code, out, err = retinue("run", "Go", "--allow", "Edit,Write", "--deny", "Wirte", "--output", "json")

    assert code == 3 and (tmp_path / "new").exists()
    (denial,) = json.loads(out)["denials"]
    assert (denial["tool"], json.loads(denial["arguments"])) == ("bash", {"command": "rm new"})
    assert err.count("matches no tool") == 1 and "Wirte matches no tool" in err
    assert "--allow 'Bash(rm new)'" in err


def test_a_projects_grants_count_only_with_trust_which_is_not_kept(retinue, server, tmp_path):
    put(tmp_path, {".claude/settings.json": '\ufeff{"permissions":\r\n{"allow": ["Write"]}}'})
    server.handler = making(call("write_file", path="new", content=""))

    for options in ([], ["--trust"], []):
        (tmp_path / "new").unlink(missing_ok=True)
        code, _, err = retinue("run", "Go", *options)
        assert (code, (tmp_path / "new").exists()) == ((0, True) if options else (3, False))
        assert err.count("is not trusted") == (not options)


def test_a_broken_settings_file_stops_the_run_before_anything_is_written(retinue, server, tmp_path):
    put(tmp_path, {".claude/settings.local.json": '{"permissions": {"deny": ["Bash"],}}'})
    code, _, err = retinue("run", "Go")

    assert (code, server.count) == (2, 0) and not os.listdir(Path.home())
    assert ".claude/settings.local.json" in err and "JSON" in err and len(err.splitlines()) == 1


def test_an_added_plugin_joins_the_usual_agents(retinue, server, tmp_path):
    project(tmp_path, critic="")
    write_agent(tmp_path / "kit/agents/tester.md")
    put(tmp_path, {"kit/commands/review-pr.md": "Review PR $ARGUMENTS."})

    def names(flag):
        return {agent["name"] for agent in json.loads(retinue("agents", "--json", flag, "kit")[1])["agents"]}

    assert names("--add-plugin") - names("--plugin") == {"critic"} and "kit:tester" in names("--plugin")
    retinue("run", "/review-pr 12", "--add-plugin", "kit")
    retinue("run", "/kit:review-pr 13", "--continue")
    assert [seen.last.content for seen in server.requests] == ["Review PR 12.", "Review PR 13."]


def test_a_name_in_an_agent_file_is_bound_to_an_mcp_tool(retinue, server, tmp_path):
    project(tmp_path, finder="tools: WebSearch")
    put(tmp_path, {"servers.json": json.dumps({"mcpServers": {"s": EARLY_MCP_SERVER}})})
    server.handler = in_turn([delegate("finder")], "Done.")
    code, _, err = retinue("run", "Go", "--mcp-config", "servers.json", "--bind", "WebSearch=mcp__s__reply")

    assert code == 0, err
    assert [name for name in server.requests[1].tools if "mcp" in name] == ["mcp__s__reply"]


def test_an_agent_takes_the_prompt_with_its_own_tools_and_model(retinue, server, tmp_path):
    project(tmp_path, critic="tools: Read\nmodel: haiku")
    assert retinue("run", "Go", "--agent", "critic", "--agent-model", "haiku=openai:small")[0] == 0
    assert retinue("run", "More", "--continue")[0] == 0

    for seen in server.requests:
        assert seen.model == "small" and "You are the critic." in seen.system
        assert "read_file" in seen.tools and not {"bash", "agent"} & set(seen.tools)
    sessions = sorted(Path.home().rglob("*"))
    code, _, err = retinue("run", "Go", "--agent", "critik")
    assert code == 2 and "critic" in err and sorted(Path.home().rglob("*")) == sessions


def test_an_answer_must_fit_the_schema(retinue, server, tmp_path):
    server.handler = in_turn('{"bugs": "two"}', '```json\n{"bugs": 2}\n```')
    put(tmp_path, {"verdict.json": f"\ufeff{json.dumps(VERDICT)}\r\n"})
    code, out, err = retinue("run", "Go", "--json-schema", "verdict.json", "--output", "json")
    assert code == 0, err
    assert json.loads(out)["output"] == {"bugs": 2} and server.count == 2
    assert json.loads(retinue("run", "--continue", "--output", "json")[1])["output"] == {"bugs": 2}
    assert json.loads(retinue("run", "Go", "--json-schema", json.dumps(VERDICT))[1]) == {"bugs": 2}

    server.handler = "Two, I think."
    assert retinue("run", "Go", "--json-schema", "verdict.json")[:2] == (1, "")


def test_the_small_toolset_and_request_options_reach_the_model(retinue, server):
    retinue("run", "Go")
    retinue("run", "Go", "--toolset", "small", "--option", "temperature=0.5", "--option", "user=ci")
    err = retinue("run", "More", "--continue")[2]

    full, small, continued = (seen.body for seen in server.requests)
    assert len(json.dumps(small["tools"])) < len(json.dumps(full["tools"])) / 2
    assert (small["temperature"], small["user"]) == (0.5, "ci")
    assert continued["tools"] == small["tools"] and "again to keep temperature, user" in err


def test_max_agents_refuses_the_children_past_it(retinue, server):
    server.handler = lambda seen: "Helped." if seen.prompt == "Help." else making(*[delegate()] * 3)(seen)
    code, out, _ = retinue("run", "Go", "--max-agents", 2)
    assert (code, out.count("Helped."), server.count) == (0, 2, 4)


def test_a_price_lets_max_cost_stop_a_run_and_max_seconds_stops_a_stalled_one(retinue, server):
    server.handler = Answer("", [call("list_files")])
    _, out, err = retinue("run", "Go", "--price", "100000,0", "--max-cost", 1.5, "--output", "json")
    assert (json.loads(out)["reason"], json.loads(out)["spent"]["cost"]) == ("budget-exhausted", 2)
    assert "no known price" not in err

    server.handler = Stall()
    code, _, err = retinue("run", "Go", "--max-seconds", 0.05)
    assert code == 1 and "failed (timeout)" in err


def test_a_local_model_says_that_it_is_loading(retinue, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support/stand_in_engine"), prepend=":")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    put(tmp_path, {"model/model.safetensors": ""})
    code, out, err = retinue("run", "Go", "--model", f"local:{tmp_path / 'model'}")

    assert code == 0 and json.loads(out)["messages"][-1]["content"] == "Go"
    assert f"info: local:{tmp_path / 'model'}: " in err


def test_attach_sends_a_picture_and_refuses_any_other_file_before_a_request(retinue, server, tmp_path):
    (tmp_path / "shot.png").write_bytes(png())
    (tmp_path / "notes.docx").write_bytes(b"PK")
    for bad in ("notes.docx", "absent.png"):
        code, _, err = retinue("run", "Look", "--attach", tmp_path / bad)
        assert (code, server.count) == (2, 0) and bad in err
    server.handler = "Seen."
    assert retinue("run", "Look", "--attach", tmp_path / "shot.png")[0] == 0
    assert [each.data for each in server.requests[0].last.attachments] == [png()]


def test_an_outage_is_shown_and_waited_for_only_as_long_as_asked(retinue, server):
    server.handler = Failure(503, "Overloaded", headers={"retry-after": "0"})
    code, _, err = retinue("run", "Go", "--outage-timeout", 0.5)
    assert (code, server.count) == (1, 6) and "waiting" in err and "Overloaded" in err
