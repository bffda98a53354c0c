import inspect
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import retinue
from retinue import Chat, Host, Run
from retinue.protocol import ToolCall

from support.front_end import FrontEnd
from support.model_server import ModelServer, Stall
from support.programs import Programs
from support.stores import eventually

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


def program_of(page, number=0):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[number]


@pytest.mark.sweep
def test_the_readmes_service_answers_a_user(tmp_path):
    with ModelServer(delegating_model) as server, Programs(tmp_path, server.env) as programs:
        service = programs.start("-c", program_of("README.md").replace("port=8000", "port=0"))
        address = eventually(lambda: service.find(r"http://\S+"))[0]
        (user := FrontEnd()).write("Where are retries handled?").post(address)
        assert "The agent says: It is all in retry.py." in str(user.messages)
        service.process.send_signal(signal.SIGINT)
        assert "Traceback" not in str(service.finish())


@pytest.mark.sweep
def test_the_readmes_fan_out_pays_for_no_finished_review_after_a_kill(tmp_path):
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text("pass")
    asked = []

    def reviewer(seen):
        asked.append(seen.prompt)
        return Stall() if asked.count("b.py") == 1 and seen.prompt == "b.py" else f"{seen.prompt} is fine."

    with ModelServer(reviewer) as server, Programs(tmp_path, server.env) as programs:
        first = programs.start("-c", program_of("README.md", 1))
        server.wait_for(lambda: len(asked) == 2)
        eventually(lambda: "done" in str(programs.run("-m", "retinue", "show", "audit-1", "--store", "jobs")))
        first.process.kill()
        first.process.wait()
        printed = programs.run("-c", program_of("README.md", 1))
        assert printed == ["completed: a.py is fine.", "completed: b.py is fine."]
    assert sorted(asked) == ["a.py", "b.py", "b.py"]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_manual_names_all_that_retinue_exports():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    methods = [name for kind in (Host, Chat, Run) for name in vars(kind) if not name.startswith("_")]
    assert [name for name in (*retinue.__all__, *methods) if name not in words] == []


def test_every_parameter_of_host_is_on_its_page():
    page = (ROOT / "docs/host.md").read_text()
    assert [name for name in inspect.signature(Host).parameters if not re.search(f"`{name}[`=]", page)] == []


def test_nothing_tells_a_user_to_install_retinue_from_an_index():
    texts = [*PAGES, *(ROOT / "host").rglob("*.py"), *(ROOT / "examples").rglob("*.py")]
    assert [path.name for path in texts if re.search(r"retinue\[(?!\S+ @ git)", path.read_text())] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
