from pathlib import Path

import pytest

from retinue.catalog.notes import read_notes

from support.tool_calls import put

pytestmark = pytest.mark.guarantee("catalog.notes")


@pytest.fixture
def repo(tmp_path):
    put(tmp_path, {"repo/.git/config": "SECRET", "outside/key.md": "SECRET", "CLAUDE.md": "SECRET"})
    return tmp_path / "repo"


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_notes_come_from_the_widest_to_the_nearest(repo, saved):
    put(Path.home(), {".claude/CLAUDE.md": "1", ".claude/rules/a.md": "2"})
    files = {
        "AGENTS.md": "3\n",
        "CLAUDE.md": "4\n",
        ".claude/CLAUDE.md": "5\n",
        ".claude/rules/deep/a.md": "---\npaths:\n  - src/**/*.{ts,js}\n---\n6\n",
        "CLAUDE.local.md": "7\n",
        "app/CLAUDE.md": "8\n",
        "other/CLAUDE.md": "9\n",
    }
    put(repo, {name: saved(text) for name, text in files.items()})
    text, problems = read_notes(repo / "app")
    parts = text.split("\n\n")
    assert "src/**/*.{ts,js}" in parts.pop(5)
    assert (parts, problems) == (list("12345678"), ())


def test_imports_are_read_once_and_not_from_code(repo):
    code = "`@no.md` me@no.md @types/node\n````\n```\n@no.md\n```\n````\n"
    put(repo, {"CLAUDE.md": f"{code}See @docs/a.md. (@AGENTS.md)", "AGENTS.md": "Shared.", "no.md": "SECRET"})
    put(repo, {"docs/a.md": "Then @b\\ c.txt and @../CLAUDE.md", "docs/b c.txt": "Deep."})
    text, problems = read_notes(repo)
    assert text.endswith("The text of docs/b c.txt:\n\nDeep.") and not problems
    assert text.count("Shared.") == text.count("See @") == 1 and "SECRET" not in text


@pytest.mark.parametrize(
    "way",
    [
        *("@../outside/key.md", "@~/key.md", "@.git/config", "@{outside}/key.md"),
        *("AGENTS.md", ".claude", ".claude/rules", ".claude/rules/a.md"),
    ],
)
def test_nothing_outside_the_project_is_read(repo, way):
    outside = repo.parent / "outside"
    put(Path.home(), {"key.md": "SECRET"})
    put(outside, {"CLAUDE.md": "SECRET"})
    put(repo, {"CLAUDE.md": f"Kept. {way.format(outside=outside)}"})
    if not way.startswith("@"):
        (repo / way).parent.mkdir(parents=True, exist_ok=True)
        (repo / way).symlink_to(outside / "key.md" if way.endswith(".md") else outside)
    text, [problem] = read_notes(repo)
    assert text.startswith("Kept.") and "SECRET" not in text and "outside the project" in problem


def test_the_users_imports_go_anywhere_but_past_a_rule(repo):
    put(Path.home(), {".claude/CLAUDE.md": "@~/style.md", "style.md": "Tabs."})
    put(repo, {"CLAUDE.md": "@.env", ".env": "SECRET"})
    text, [problem] = read_notes(repo, may_read=lambda path: path.name != ".env")
    assert "Tabs." in text and "SECRET" not in text and "a rule denies" in problem


def test_a_home_folder_in_git_is_not_the_project():
    put(Path.home(), {".git/HEAD": "", "key.md": "SECRET", "app/CLAUDE.md": "@../key.md"})
    assert read_notes(Path.home() / "app").text == "@../key.md"


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({f"{n}.md": f"@{n + 1}.md" for n in range(8)}, "limit of 5"),
        ({f".claude/rules/{n}.md": "x" for n in range(1_000)}, "limit of 1,000"),
        ({f".claude/rules/{n}.md": str(n) * 900_000 for n in range(3)}, "limit of 2 MiB"),
    ],
    ids=["hops", "files", "size"],
)
def test_limits(repo, files, limit):
    put(repo, {"CLAUDE.md": "Kept. @0.md", **files})
    text, [problem] = read_notes(repo)
    assert text.startswith("Kept.") and limit in problem
