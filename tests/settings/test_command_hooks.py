import json
from types import SimpleNamespace

import pytest

from retinue import Catalog
from retinue.protocol import RunResult, ToolCall, ToolResult
from retinue.runs.hooks import Deny
from retinue.settings import Settings

from support.tool_calls import put

EDIT = ToolCall("c1", "edit_file", '{"path": "a.py", "old_string": "a", "new_string": "b"}')


def entry(event, command, matcher="", **more):
    return {event: [{"matcher": matcher, "hooks": [{"type": "command", "command": command, **more}]}]}


def hooks_of(root, *what, **more):
    put(root, {".claude/settings.json": json.dumps({"hooks": entry(*what, **more)})})
    return Settings(root, Catalog(), trust=True).hooks()


def prints(**output):
    return f"echo '{json.dumps(output)}'"


def run_of(agent_type, parent=None):
    return SimpleNamespace(
        id=f"run-{agent_type}",
        agent_id=f"{agent_type}-1",
        agent_type=agent_type,
        parent=parent,
        conversation_id="c",
    )


async def test_a_hook_reads_the_call_in_claude_codes_terms(tmp_path):
    hooks = hooks_of(tmp_path, "PreToolUse", 'cat > "$CLAUDE_PROJECT_DIR/seen"', "Edit|Write")
    assert await hooks.before_tool(EDIT) is None
    assert await hooks.before_tool(ToolCall("c2", "todo_write")) is None
    seen = json.loads((tmp_path / "seen").read_text())
    assert (seen["hook_event_name"], seen["tool_name"], seen["cwd"]) == ("PreToolUse", "Edit", str(tmp_path))
    assert seen["tool_input"] == {"file_path": str(tmp_path / "a.py"), "old_string": "a", "new_string": "b"}


@pytest.mark.parametrize(
    ("command", "more", "reason"),
    [
        ("echo Frozen >&2; exit 2", {}, "Frozen"),
        (
            prints(hookSpecificOutput={"permissionDecision": "deny", "permissionDecisionReason": "No"}),
            {},
            "No",
        ),
        (prints(hookSpecificOutput={"permissionDecision": "ask"}), {}, "confirm"),
        (prints(decision="block", reason="Old form"), {}, "Old form"),
        (prints(hookSpecificOutput={"permissionDecision": "Deny"}), {}, "blocked"),
        (prints(**{"continue": False}), {}, "blocked"),
        (prints(decision="block", reason="In JSON") + "; exit 2", {}, "In JSON"),
        (prints(decision="approve") + "; exit 2", {}, "blocked"),
        ("echo '{broken'", {}, "JSON"),
        ("./missing.sh", {}, "could not run"),
        ("sleep 30", {"timeout": 0.05}, "did not finish"),
        ("sh", {"args": ["-c", "exit 2"]}, "blocked"),
        ("exit 2", {"if": "Edit(*.py)"}, "blocked"),
        ("exit 2", {"if": "Edit(*.md)"}, None),
        ("exit 1", {}, None),
        ("echo Fine", {}, None),
    ],
)
async def test_what_denies_a_call(tmp_path, command, more, reason):
    given = await hooks_of(tmp_path, "PreToolUse", command, "^Ed.*", **more).before_tool(EDIT)
    assert given is None if reason is None else reason in given.reason


async def test_a_hook_rewrites_a_call(tmp_path):
    command = prints(hookSpecificOutput={"updatedInput": {"file_path": "b.py"}})
    call = await hooks_of(tmp_path, "PreToolUse", command).before_tool(EDIT)
    assert json.loads(call.arguments) == {"path": "b.py", "old_string": "a", "new_string": "b"}


async def test_feedback_follows_a_result(tmp_path):
    hooks = hooks_of(tmp_path, "PostToolUse", "grep -o Replaced >&2; exit 2")
    result = await hooks.after_tool(EDIT, ToolResult("c1", "Replaced 1"))
    assert result == "Replaced 1\n\n[From one of the user's hooks: Replaced]"
    assert await hooks.after_tool(EDIT, ToolResult("c1", "Failed", True)) is None


async def test_a_child_is_sent_back_once_by_a_hook_that_heeds_stop_hook_active(tmp_path):
    command = """grep -q '"stop_hook_active":true' || { echo Test it >&2; exit 2; }"""
    hooks, done = hooks_of(tmp_path, "SubagentStop", command, "coder"), RunResult("completed")
    given = [await hooks.child_ended(run_of(name), done) for name in ("reader", "coder", "coder")]
    assert given == [None, Deny("Test it"), None]


@pytest.mark.guarantee("permit.settings")
async def test_an_agents_hooks_need_trust_and_bind_its_descendants(tmp_path, monkeypatch):
    written = json.dumps(entry("PreToolUse", "exit 2", timeout=5) | entry("Stop", "exit 2"))
    put(tmp_path, {".claude/agents/lead.md": f"---\ndescription: Leads.\nhooks: {written}\n---\n"})
    catalog = Catalog.default(tmp_path)
    assert Settings(tmp_path, catalog).hooks().child_ended is None
    hooks, lead = Settings(tmp_path, catalog, trust=True).hooks(), run_of("lead")
    for run, call_denied, sent_back in ((lead, 1, 1), (run_of("aide", lead), 1, 0), (run_of("other"), 0, 0)):
        monkeypatch.setattr("retinue.settings.command_hooks.current_run", lambda run=run: run)
        assert isinstance(await hooks.before_tool(EDIT), Deny) == call_denied
        assert isinstance(await hooks.child_ended(run, RunResult("completed")), Deny) == sent_back
