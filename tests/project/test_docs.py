import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from retinue.protocol import ToolCall

from support.model_server import ModelServer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
[README_CODE] = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)


def run_python(*arguments, cwd, env=None):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


PRINTED = {
    "agent_files.py": [
        "notes.txt:2:TODO: tell the customers",
        "wants edit_file",
        "<task-id>tidier-1</task-id>",
    ],
    "audit.py": ["port.py: _handle", "0 agents failed."],
    "background.py": ["STATUS: started", "38 letters", "Its answer: 3 words.", "I have 3 of 3 results."],
    "frameworks.py": ["The change is sound. The tests pass. The notes are written.", "Spent(input_tokens="],
    "mcp_client.py": ["trains asks: Window or aisle?", "Booked: Ghent, window seat."],
    "mcp_server.py": ["asks to use write_file", "The note is written."],
    "minimal.py": ["reviewer-2: done", "invoice.py looks fine.\ntax.py looks fine."],
    "questions.py": ["painter-1 asks:\nWhich colour should the door be?", "painter-1 has your answer"],
    "tracing.py": ["invoke_agent lead\n  chat scripted\n  execute_tool task\n    invoke_agent reviewer\n"],
    "typed_answers.py": ["not accepted", "Review(verdict='reject', problems=['Totals are rounded twice.'])"],
}
TESTED_ELSEWHERE = {"demo.py", "pykka_app.py", "simulated_test.py"}


@pytest.mark.sweep
@pytest.mark.parametrize("example", PRINTED)
def test_the_example_prints_what_it_should(example, tmp_path):
    printed = run_python(ROOT / "examples" / example, cwd=tmp_path)
    assert [words for words in PRINTED[example] if words not in printed] == [], printed


def test_every_example_has_a_test():
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {
        *PRINTED,
        *TESTED_ELSEWHERE,
    }


def delegating_model(seen):
    if seen.last.content == "Look around.":
        return "It is all in retry.py."
    if seen.last.role == "tool":
        return f"The agent says: {seen.last.content}"
    return [ToolCall("", "agent", '{"description": "Look", "prompt": "Look around."}')]


def test_the_readmes_example_runs(tmp_path):
    with ModelServer(delegating_model) as server:
        assert "The agent says: It is all in retry.py." in run_python(
            "-c", README_CODE, cwd=tmp_path, env=server.env
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
