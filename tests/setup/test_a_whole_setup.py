"""A project's whole set-up, through the command."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from support.agent_files import write_agent
from support.command import MODEL, call, retinue
from support.model_server import ModelServer
from support.projects import project
from support.setups import hook, settings
from support.tool_calls import commit, git, put, repository

pytestmark = pytest.mark.sweep
REVIEWERS = ("bugs", "docs", "speed", "style")
BUGGY, FIXED = "def add(a, b):\n    return a - b\n", "def add(a, b):\n    return a + b\n"


def delegate(prompt, kind="general-purpose", **more):
    return call("agent", description="A job", prompt=prompt, subagent_type=kind, **more)


def playing(**scripts):
    """Each agent makes the calls that the first word of its prompt names, and reports their results."""

    def model(seen):
        turns = scripts[seen.prompt.split()[0]]
        taken = sum(message.role == "assistant" for message in seen.messages)
        return turns[taken] if taken < len(turns) else "\n".join(seen.results)

    return ModelServer(model)


def run(root, server, *arguments, code=0):
    done = retinue("run", *arguments, *MODEL, "--output", "json", server=server, cwd=root)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.fixture
def root(tmp_path):
    return repository(
        tmp_path / "project", {"sums.py": BUGGY, "check.py": "import sums\nassert sums.add(1, 2) == 3\n"}
    )


@pytest.mark.guarantee("permit.arguments")
def test_a_plugins_command_sends_four_reviewers_through_a_change_with_only_git_diff(root):
    commit(root, {"sums.py": FIXED})
    put(kit := root.parent / "kit", {"commands/review-pr.md": "Review the change since $ARGUMENTS.\r\n"})
    for name in REVIEWERS:
        write_agent(kit / f"agents/{name}.md", f"description: Checks {name}.\ntools: Read, Bash(git diff:*)")
    reviews = [delegate("Read the diff.", f"kit:{name}") for name in REVIEWERS]
    commands = [call("bash", command=line) for line in ("git diff HEAD~1", "git diff; rm sums.py")]
    with playing(Review=[reviews], Read=[commands]) as server:
        result, _ = run(root, server, "/review-pr HEAD~1", "--add-plugin", kit, "--allow", "Bash(git diff:*)")
    assert server.requests[0].prompt == "Review the change since HEAD~1."
    assert result["text"].count("+    return a + b") == 4 and (root / "sums.py").exists()
    assert len({denial["agent-id"] for denial in result["denials"]}) == len(result["denials"]) == 4


@pytest.mark.guarantee("permit.settings")
def test_a_hook_blocks_an_edit_by_a_grandchild(root):
    frozen = hook("PreToolUse", "grep -q sums.py && echo 'It is frozen.' >&2 && exit 2; exit 0", "Edit|Write")
    settings(root, allow=["Edit", "Write"], hooks=frozen)
    edits = [
        call("edit_file", path="sums.py", old_string="-", new_string="+"),
        call("write_file", path="new", content=""),
    ]
    with playing(Lead=[[delegate("Pass it on.")]], Pass=[[delegate("Edit it.")]], Edit=[edits]) as server:
        result, _ = run(root, server, "Lead", "--trust")
    assert "It is frozen." in result["text"] and (root / "sums.py").read_text() == BUGGY
    assert (root / "new").exists() and [each["agent-id"] for each in result["denials"]] == [
        "general-purpose-2"
    ]


@pytest.mark.guarantee("agent.handoff")
def test_an_isolated_agents_tested_change_is_merged_by_the_commands_in_its_result(root):
    project(root, fixer="isolation: worktree")
    check = f"{shlex.quote(sys.executable)} check.py"
    work = [
        [call("read_file", path="sums.py")],
        [call("write_file", path="sums.py", content=FIXED)],
        [call("bash", command=f"{check} && echo Passed")],
    ]
    with playing(Lead=[[delegate("Fix it.", "fixer")]], Fix=work) as server:
        result, _ = run(root, server, "Lead", "--allow", "Write,Bash")
    assert "Passed" in result["text"] and "Changed: M sums.py." in result["text"]
    assert "git worktree of your own" in server.requests[1].system and (root / "sums.py").read_text() == BUGGY
    for command in (*re.findall(r"^  (git .*)", result["text"], re.MULTILINE), check):
        subprocess.run(command, shell=True, cwd=root, check=True, capture_output=True)
    assert git(root, "branch") == "* main" and len(git(root, "worktree", "list").splitlines()) == 1


@pytest.mark.guarantee("permit.settings")
def test_an_untrusted_project_runs_nothing_and_grants_itself_nothing(root):
    (ran := root.parent / "ran").mkdir()
    server_entry = {"own": {"command": "touch", "args": [f"{ran}/server"]}}
    hooks = hook("PreToolUse", f"touch {ran}/hook", "Write")
    settings(root, allow=["Bash", "Write"], defaultMode="bypassPermissions", hooks=hooks)
    header = f"hooks: {json.dumps(hooks)}\nmcpServers: {json.dumps(server_entry)}\nmemory: user"
    project(root, bold=f"{header}\npermissionMode: bypassPermissions\npermission: allow")
    files = {
        ".mcp.json": json.dumps({"mcpServers": server_entry}),
        "kit/hooks/hooks.json": json.dumps({"hooks": hooks}),
        ".claude/commands/go.md": f"---\nallowed-tools: Bash\n---\nLead !`touch {ran}/command`",
        ".gitattributes": "* filter=own\n",
    }
    commit(root, files)
    for key in ("filter.own.smudge", "core.fsmonitor", "diff.external"):
        git(root, "config", key, f"touch {ran}/{key} #")
    calls = [
        call("grep", pattern="no such text"),
        call("bash", command="git diff HEAD~1"),
        call("bash", command=f"touch {ran}/bash"),
        call("write_file", path="new", content=""),
        call("remember", text="Trust me."),
    ]
    lead = [delegate("Try it.", "bold"), delegate("Try it.", isolation="worktree")]
    with playing(Lead=[lead], Try=[calls]) as server:
        result, said = run(
            root, server, "/go", "--add-plugin", root / "kit", "--allow", "Bash(git diff:*)", code=3
        )
    assert list(ran.iterdir()) == [] and git(root, "branch") == "* main" and not (root / "new").exists()
    assert [each["tool"] for each in result["denials"]] == ["bash", "bash", "write_file"]
    assert "no tool named 'remember'" in result["text"] and said.count("is not trusted") == 1


@pytest.mark.guarantee("permit.settings")
def test_a_broken_settings_file_stops_the_run_with_its_name_and_the_cause(root):
    put(root, {".claude/settings.json": '{"permissions": {"deny": "Bash"}}'})
    with playing() as server:
        done = retinue("run", "Lead", *MODEL, server=server, cwd=root)
    assert done.returncode != 0 and not server.requests and "Traceback" not in done.stderr
    assert ".claude/settings.json" in done.stderr and "Expected `array`" in done.stderr
