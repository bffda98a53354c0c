import os
import re
from pathlib import Path

import pytest

from retinue.workspace import Workspace, limits

from support.tool_calls import fails, put, repository, succeeds


@pytest.fixture
def root(tmp_path):
    files = {
        ".gitignore": "build/\n*.log\n",
        "top.py": "needle\n",
        "src/a.py": "one\nNeedle two\nthree\nfour\n",
        "src/[id]/b.ts": "needle\n",
        "src/debug.log": "needle\n",
        "build/deep/out.py": "needle\n",
    }
    root = repository(tmp_path / "root", files)
    put(tmp_path, {"root/src/new.py": "", "outside/secret.py": "needle\n"})
    (root / "escape.py").symlink_to(tmp_path / "outside/secret.py")
    (root / "away").symlink_to(tmp_path / "outside")
    (root / "src/cycle").symlink_to(root)
    (root / "src/image.bin").write_bytes(b"needle\0")
    os.mkfifo(root / "pipe.py")
    return root


async def test_listing(root):
    listed = await succeeds(Workspace(root), "list_files")
    assert listed.split() == [".gitignore", "away/", "build/", "escape.py", "pipe.py", "src/", "top.py"]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.py", ["top.py"]),
        ("**/*.py", ["src/a.py", "src/new.py", "top.py"]),
        ("./src/**/*.{ts,log}", ["src/[id]/b.ts"]),
        ("src/[id]/**", ["src/[id]/b.ts"]),
        ("build/**/*.py", ["build/deep/out.py"]),
        ("{top.py,src/a.*}", ["src/a.py", "top.py"]),
        ("*/[a-m].py", ["src/a.py"]),
        ("build/deep/*", ["build/deep/out.py"]),
        ("src/debug.log", ["src/debug.log"]),
    ],
)
async def test_glob(root, pattern, found):
    assert (await succeeds(Workspace(root), "glob", pattern=pattern)).split("\n") == found


@pytest.mark.parametrize("pattern", ["**/HEAD", "absent/*", "**/" * 200 + "*a" * 100 + "b"])
async def test_glob_without_a_match(root, pattern):
    assert "No files match" in await succeeds(Workspace(root), "glob", pattern=pattern)


async def test_a_glob_does_not_backtrack(tmp_path):
    put(tmp_path, {"a/" * 40 + "a" * 200: ""})
    for pattern in ("**/" + "*a" * 50 + "b", "**/a/" * 20 + "[b]"):
        assert "No files match" in await succeeds(Workspace(tmp_path), "glob", pattern=pattern)


async def test_a_glob_that_would_explode_is_refused(root):
    assert "alternatives" in await fails(Workspace(root), "glob", pattern="{a,b}" * 40)


async def test_a_nested_repository_has_its_own_ignore_rules(root):
    repository(root / "vendor", {".gitignore": "*.tmp\n", "kept.c": "", "left.tmp": ""})
    assert await succeeds(Workspace(root), "glob", pattern="**/*.{c,tmp}") == "vendor/kept.c"


async def test_searching_needs_no_git(root, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "top.py:1:needle" in await succeeds(Workspace(root), "grep", pattern="needle")


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({}, ["src/[id]/b.ts:1:needle", "top.py:1:needle"]),
        ({"ignore_case": True, "glob": "*.py", "files_only": True}, ["src/a.py", "top.py"]),
        ({"path": "build"}, ["build/deep/out.py:1:needle"]),
        (
            {"path": "src/a.py", "ignore_case": True, "context": 1},
            ["src/a.py-1-one", "src/a.py:2:Needle two", "src/a.py-3-three"],
        ),
    ],
)
async def test_grep(root, options, found):
    assert (await succeeds(Workspace(root), "grep", pattern="needle", **options)).split("\n") == found


async def test_grep_reads_crlf_and_shows_the_match_in_a_long_line(tmp_path):
    (tmp_path / "f").write_bytes(b"\xef\xbb\xbfneedle\r\n" + b"x" * 50_000 + b"needle\r\n")
    assert await succeeds(Workspace(tmp_path), "grep", pattern="^needle$") == "f:1:needle"
    assert "xneedle [part of a long line, from column 49900]" in await succeeds(
        Workspace(tmp_path), "grep", pattern="xneedle"
    )


@pytest.mark.parametrize(
    ("tool", "arguments"), [("list_files", {}), ("glob", {"pattern": "*"}), ("grep", {"pattern": "x"})]
)
async def test_pages_are_bounded_and_add_up(tmp_path, tool, arguments):
    names = [f"{n:04}{'-' * 20}" for n in range(1200)]
    put(tmp_path, dict.fromkeys(names, "x"))
    rows, offset = [], [0]
    while offset:
        page = await succeeds(Workspace(tmp_path), tool, offset=int(offset[0]), **arguments)
        assert len(page) < 16_000
        rows += re.findall(r"^\d+-+", page, re.MULTILINE)
        offset = re.findall(r"offset=(\d+)", page)
    assert rows == names


async def test_a_catastrophic_regex_ends_with_what_was_found(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SEARCH_SECONDS", 1.5)
    put(tmp_path, {"f": "aa\n" + "a" * 100 + "!"})
    text = await fails(Workspace(tmp_path), "grep", pattern="^(a+)+$")
    assert text.startswith("f:1:aa\n") and "ran out of time" in text


async def test_what_grep_cannot_do_is_named(root, monkeypatch):
    assert "unterminated" in await fails(Workspace(root), "grep", pattern="(")
    assert "pipe" in await fails(Workspace(root), "grep", pattern="x", path="pipe.py")
    monkeypatch.setattr(limits, "SEARCHED_FILE_BYTES", 20)
    assert "(1): src/a.py]" in await succeeds(Workspace(root), "grep", pattern="one")


@pytest.mark.parametrize(("tool", "pattern"), [("grep", "needle"), ("glob", "**/*.py")])
async def test_a_folder_that_cannot_be_read_is_named(root, monkeypatch, tool, pattern):
    def scandir(folder, real=os.scandir):  # a mode would not keep root out
        if str(folder).endswith("/src"):
            raise PermissionError
        return real(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    found = await succeeds(Workspace(root), tool, pattern=pattern)
    assert found.startswith("top.py") and found.endswith("(1): src/]")


async def test_the_file_tools_leave_out_the_credentials_in_a_home_folder():
    put(Path.home(), {".ssh/id_ed25519": "key", ".netrc": "key", ".netrc.md": "key"})
    home = Workspace(Path.home())
    assert await succeeds(home, "grep", pattern="key") == ".netrc.md:1:key"
    assert "kept from" in await fails(home, "read_file", path=".ssh/id_ed25519")
    assert "kept from" in await fails(home, "write_file", path=".ssh/authorized_keys", content="key")
    for chosen in (Workspace(Path.home() / ".ssh"), Workspace(Path.home(), sandbox=False)):
        assert "id_ed25519:1:key" in await succeeds(chosen, "grep", pattern="key")


async def test_a_name_cannot_pose_as_two(tmp_path):
    put(tmp_path, {"a\nb": "x"})
    assert await succeeds(Workspace(tmp_path), "grep", pattern="x") == '"a\\nb":1:x'
