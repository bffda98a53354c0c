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
README_CODE = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)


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


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_the_example_runs(example, tmp_path):
    assert run_python(example, cwd=tmp_path).strip()


def delegating_model(seen):
    if seen.last.content == "Look around.":
        return "It is all in retry.py."
    if seen.last.role == "tool":
        return f"The agent says: {seen.last.content}"
    return [ToolCall("", "agent", '{"description": "Look", "prompt": "Look around."}')]


def test_the_readmes_host_example_runs(tmp_path):
    with ModelServer(delegating_model) as server:
        assert "The agent says: It is all in retry.py." in run_python(
            "-c", README_CODE[0], cwd=tmp_path, env=server.env
        )


def test_the_readmes_other_example_runs(tmp_path):
    (code,) = README_CODE[1:]
    assert run_python("-c", code, cwd=tmp_path) == "Reviewed billing/, Reviewed search/\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
