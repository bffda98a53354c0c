import os

import msgspec
import pytest

from retinue.catalog import Catalog

from support.agent_files import catalog_of, write_agent

pytestmark = pytest.mark.guarantee("catalog.frontmatter")

BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


def with_header(lines):
    return lambda file: write_agent(file, f"description: Does a job.\n{lines}")


FAULTS = {
    "large": (lambda file: write_agent(file, body="x" * 2**20), "1 MiB"),
    "alias bomb": (with_header(BOMB), "aliases"),
    "long text repeated by aliases": (with_header(f"a: &a {'x' * 9999}\nb: [{'*a, ' * 999}]"), "aliases"),
    "alias of itself": (with_header("a: &a [*a]"), "nested deeper"),
    "deep": (with_header("a: " + "[" * 200_000 + "]" * 200_000), "nested deeper"),
    "deep and not yaml": (with_header("model: c: d\na:\n  " + "- " * 200_000), "nested deeper"),
    "many values": (with_header("a: [" + "x," * 30_000 + "]"), "20,000 values"),
    "many keys": (with_header("model: c: d\n" + "a: b\n" * 2000), "1,000 keys"),
    "many tools": (with_header("tools: " + "x," * 6000), "5,000 entries"),
    "long name": (with_header("name: " + "x" * 300), "256 characters"),
    "latin-1": (lambda file: file.write_bytes(b"---\ndescription: caf\xe9\n---\n"), "not UTF-8"),
    "utf-16": (lambda file: file.write_text("---\ndescription: a\n---\n", encoding="utf-16"), "not UTF-8"),
    "empty": (lambda file: file.touch(), "no frontmatter"),
    "fifo": (os.mkfifo, "not a regular file"),
    "link to itself": (lambda file: file.symlink_to(file), "symlink loop"),
    "link to its folder": (lambda file: file.symlink_to("."), "symlink loop"),
    "link above its folder": (lambda file: file.symlink_to(".."), "symlink loop"),
    "dangling link": (lambda file: file.symlink_to("gone"), "cannot be read"),
    "deep folders": (lambda file: file.joinpath(*"d" * 40).mkdir(parents=True), "nested deeper"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_listed_and_the_others_load(tmp_path, fault):
    make, reason = FAULTS[fault]
    root = write_agent(tmp_path / "agents/a.md").parent
    write_agent(root / "z.md")
    make(root / "bad.md")
    catalog = Catalog([root], builtins=False)
    assert [agent.name for agent in catalog.agents] == ["a", "z"]
    (problem,) = catalog.problems
    assert problem.file.is_relative_to(root / "bad.md")
    assert reason in problem.reason


@pytest.mark.parametrize("unit", [" ", "\n", "\n ", "#", "(", "<example>", "*", "aB", "\n x:", "-"])
def test_a_long_run_of_one_mark_is_read(tmp_path, unit):
    """A pattern that backtracks would not finish."""
    run = unit * (200_000 // len(unit))
    catalog = catalog_of(
        tmp_path, f"description: a: b{run}c\ntools: Read, x{run}y\ndisallowedTools: x{run}y", run
    )
    assert all(not agent.allows("bash") for agent in catalog.agents)
    assert len(catalog.agents) + len(catalog.problems) == 1


def test_too_many_entries_end_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr("retinue.catalog.files.MAX_FOLDER_ENTRIES", 2)
    for path in ("a.md", "sub/b.md"):
        write_agent(tmp_path / path)
    catalog = Catalog([tmp_path], builtins=False)
    assert [agent.name for agent in catalog.agents] == ["a"]
    assert "more than 2 entries" in catalog.problems[0].reason


def test_a_file_name_that_is_not_text_can_be_reported(tmp_path):
    try:
        write_agent(tmp_path / os.fsdecode(b"caf\xe9.md"))
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert "caf\ufffd.md" in msgspec.json.encode(Catalog([tmp_path]).report()).decode()
