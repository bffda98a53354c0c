"""The command on a pseudo-terminal: the live tree, prompts, and Ctrl-C."""

import asyncio
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from support.command import COMMAND, MODEL, Terminal, call, environment, wait_until
from support.model_server import ModelServer, Stall, in_turn
from support.tool_calls import put

pytestmark = pytest.mark.sweep
HOSTILE = "\x1b]0;title\x07\x1b[2J[blink]x\u202e"
FORM_SERVER = Path(__file__).parents[1] / "support/mcp_fixture_server.py"


@pytest.mark.guarantee("agent.permissions")
def test_children_ask_one_at_a_time_inside_the_live_tree(tmp_path):
    typed_ahead = threading.Event()

    async def model(seen):
        if seen.prompt == "Go":
            if seen.results:
                return f"Finished {HOSTILE}"
            await asyncio.to_thread(typed_ahead.wait, 50)
            return [
                call("agent", description=HOSTILE, prompt=name)
                for name in ("a.txt", "b.txt", "c.txt", "d.txt")
            ]
        return "Tried." if seen.results else [call("write_file", path=seen.prompt, content=HOSTILE)]

    with ModelServer(model) as server, Terminal("run", "Go", *MODEL, server=server, cwd=tmp_path) as terminal:
        terminal.expect(r"main +working .*thinking")
        terminal.type("always\n")
        terminal.expect("always")
        typed_ahead.set()
        asked = []
        for keys, verdict in (
            ("\n", "Denied"),
            ("x\x7fY\n", "Allowed once"),
            ("a\n", "Allowed for the rest"),
        ):
            asker, path = terminal.expect(
                r"(general-purpose-\d) wants to use write_file:[\s\S]*?│ path: (\S+)"
            ).groups()
            terminal.expect(rf"Allow {asker} to use write_file\?")
            asked.append(path)
            terminal.type(keys)
            terminal.expect(verdict)
        assert terminal.wait() == 0
        assert terminal.echoes

    assert terminal.text.count("wants to use") == 3
    assert {file.name for file in tmp_path.iterdir()} == {"a.txt", "b.txt", "c.txt", "d.txt"} - {asked[0]}
    assert "for you: write_file" in terminal.text and "5 agents" in terminal.text
    assert not set(terminal.text) & set("\x1b\x07\u202e")
    assert terminal.text.rstrip().endswith(r"Finished \x1b]0;title\x07\x1b[2J[blink]x\u202e")


@pytest.mark.parametrize("term", ["xterm-256color", "dumb"])
def test_ctrl_c_withdraws_a_prompt_and_restores_the_terminal(tmp_path, term):
    with (
        ModelServer([call("bash", command="touch ran")]) as server,
        Terminal("run", "Go", *MODEL, server=server, cwd=tmp_path, term=term) as terminal,
    ):
        terminal.expect(r"Allow main to use bash\?")
        assert not terminal.echoes
        terminal.type("\x03")
        assert terminal.wait() == 130
        assert terminal.echoes

    assert "Withdrawn" in terminal.text and "Traceback" not in terminal.text
    assert terminal.raw.count("\x1b[?25l") == terminal.raw.count("\x1b[?25h")
    assert ("\x1b" in terminal.raw) == (term != "dumb")
    assert not list(tmp_path.iterdir())


def test_an_mcp_servers_form_goes_to_the_person(tmp_path):
    config = tmp_path / "servers.json"
    config.write_text(
        json.dumps(
            {"mcpServers": {"inn": {"command": sys.executable, "args": [str(FORM_SERVER), "stdio", "new"]}}}
        )
    )
    options = [*MODEL, "--mcp-config", config, "--allow", "mcp__inn__*"]

    with (
        ModelServer(
            lambda seen: (
                seen.results[0] if seen.results else [call("mcp__inn__ask", message=f"Which? {HOSTILE}")]
            )
        ) as server,
        Terminal("run", "Go", *options, server=server, cwd=tmp_path) as terminal,
    ):
        terminal.expect(r"The MCP server inn asks:[\s\S]*│ Which\? \\x1b[\s\S]*Answer inn\?")
        terminal.type("y\n")
        terminal.expect(r"colour: ")
        terminal.type("\n")
        terminal.expect(r"is required[\s\S]*colour: ")
        terminal.type("grün\n")
        assert terminal.wait() == 0

    assert json.loads(terminal.text.splitlines()[-1]) == {"action": "accept", "content": {"colour": "grün"}}


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux, as a terminal that rewraps its lines")
def test_narrowing_the_window_leaves_nothing_of_the_old_tree(tmp_path):
    def model(seen):
        calls = [call("agent", description=f"{'wide ' * 15}END", prompt=f"Part {n}") for n in range(4)]
        return calls if seen.prompt == "Go" else Stall()

    def tmux(*arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", f"{folder}/socket", *arguments]
        return subprocess.run(
            command, env=environment(server), check=True, capture_output=True
        ).stdout.decode()

    def screen():
        return tmux("capture-pane", "-p")

    with ModelServer(model) as server, tempfile.TemporaryDirectory() as folder:
        command = f"seq 40; exec {shlex.join([*COMMAND, 'run', 'Go', *MODEL, '--session', 's.jsonl'])}"
        tmux("new-session", "-d", "-x", "160", "-y", "30", "-c", tmp_path, command)
        try:
            wait_until(lambda: screen().count("END") == 4, 50)
            tmux("resize-window", "-x", "60")
            wait_until(lambda: "END" not in screen() and "5 agents" in screen(), 10)
            assert screen().count("general-purpose-1") == screen().count("state") == 1
            assert "\n40\n" in screen()
        finally:
            tmux("kill-server")


@pytest.mark.guarantee("permit.arguments", "permit.visible")
def test_a_prompt_shows_what_always_grants_or_a_diff_and_takes_a_reason(tmp_path):
    (tmp_path / "sums.py").write_text("def add(a, b):\n    return a - b\n")
    old, new = (f"def add(a, b):\n    return a {sign} b" for sign in "-+")
    calls = [
        call("bash", command="git diff HEAD"),
        call("bash", command="git diff --stat"),
        call("bash", command="rm sums.py"),
        call("edit_file", path="sums.py", old_string=old, new_string=new),
        call("ask_user", question="How often?"),
    ]
    with (
        ModelServer(in_turn(*([each] for each in calls), "Done.")) as server,
        Terminal("run", "Go", *MODEL, "--no-sandbox", server=server, cwd=tmp_path) as terminal,
    ):
        for shown, keys in (
            (r"Always allows[\s\S]*?│ Bash\(git diff:\*\)[\s\S]*?Allow main", "a"),
            (r"│ command: rm sums.py[\s\S]*?Allow main", "no, I need it"),
            (r"│   def add\(a, b\):[\s\S]*?│ -     return a - b[\s\S]*?│ \+     return a \+ b", ""),
            (r"Allow main to use edit_file", "y"),
            (r"│ How often\?[\s\S]*?Your answer", "always"),
        ):
            terminal.expect(shown)
            terminal.type(keys and f"{keys}\n")
        assert terminal.wait() == 0

    *_, refused, _, answered = server.requests[-1].results
    assert "I need it" in refused and answered == "always"
    assert terminal.text.count("wants to use") == 3 and "a + b" in (tmp_path / "sums.py").read_text()


@pytest.mark.guarantee("durable.options")
def test_a_sessions_grants_hold_for_the_person_who_gave_them_and_a_copy_asks_for_trust(tmp_path):
    def model(seen):
        is_new = seen.body["messages"][-1]["role"] == "user"
        return [call("write_file", path=f"new-{server.count}", content="")] if is_new else "Done."

    def answering(question, keys, *arguments):
        with Terminal(*arguments, "Go", *MODEL, server=server, cwd=tmp_path) as terminal:
            if question:
                terminal.expect(question)
                terminal.type(f"{keys}\n")
            return terminal.wait(), len(list(tmp_path.glob("new-*")))

    with ModelServer(model) as server:
        assert answering("Allow main to use write_file", "a", "run", "--session", "s.jsonl") == (0, 1)
        assert answering(None, None, "resume", "s.jsonl") == (0, 2)
        (tmp_path / "copy.jsonl").write_bytes((tmp_path / "s.jsonl").read_bytes())
        question = r"copy.jsonl\s+allows write_file[\s\S]*Trust it"
        assert answering(question, "n", "resume", "copy.jsonl") == (2, 2)
        assert answering(question, "y", "resume", "copy.jsonl") == (0, 3)


@pytest.mark.guarantee("permit.settings")
def test_trust_is_asked_once_and_again_when_the_project_grants_more(tmp_path):
    def writes(rules, answer):
        (tmp_path / "new").unlink(missing_ok=True)
        put(tmp_path, {".claude/settings.json": json.dumps({"permissions": {"allow": rules}})})
        with Terminal("run", "Go", *MODEL, server=server, cwd=tmp_path) as terminal:
            if answer:
                terminal.expect(rf"allows {rules[-1]}[\s\S]*Trust it until")
                terminal.type(f"{answer}\n")
            if answer == "n":
                terminal.expect("Allow main to use write_file")
                terminal.type("n\n")
            assert terminal.wait() == 0
        return (tmp_path / "new").exists()

    write = [call("write_file", path="new", content="")]
    with ModelServer(lambda seen: "Done." if seen.results else write) as server:
        assert writes(["Write"], "y")
        assert writes(["Write"], None)
        assert not writes(["Write", "Bash"], "n")
