import asyncio
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue import Attachment
from retinue.workspace import Workspace, limits, writing

from support.model_media import pdf, png
from support.tool_calls import call, fails, names_of, put, succeeds


@pytest.fixture
def root(tmp_path):
    put(tmp_path, {"root/a.txt": "one\ntwo\nthree\n", "root-two/secret.txt": "hidden\n"})
    return tmp_path / "root"


async def test_read_only_leaves_four_tools(root):
    assert await names_of(Workspace(root, read_only=True)) == ["read_file", "list_files", "glob", "grep"]
    with pytest.raises(ValueError, match="not a folder"):
        Workspace(root / "absent")


async def test_reading_by_line(root):
    workspace = Workspace(root)
    assert await succeeds(workspace, "read_file", path=str(root / "a.txt")) == "1\tone\n2\ttwo\n3\tthree"
    page = await succeeds(workspace, "read_file", path="a.txt", offset=2, limit=1)
    assert page.startswith("2\ttwo\n[") and "offset=3" in page
    for offset in (4, 9):
        assert "last line is 3" in await fails(workspace, "read_file", path="a.txt", offset=offset)
    (root / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert await succeeds(workspace, "read_file", path="a.txt") == "1\tone\n2\ttwo"


async def test_following_the_notes_gives_the_whole_file(root):
    lines = ["short", "é" * 40_000, "", "x" * 15_000, "y" * 15_001, *map(str, range(5000))]
    (root / "long").write_text("\n".join(lines))
    seen, place = {}, {}
    while True:
        page = await succeeds(Workspace(root), "read_file", path="long", **place)
        assert len(page) < 16_000
        for number, text in re.findall(r"^(\d+)\t(.*)", page, re.MULTILINE):
            seen[number] = seen.get(number, "") + text
        if not (place := {key: int(value) for key, value in re.findall(r"(offset|column)=(\d+)", page)}):
            break
    assert list(seen.values()) == lines


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("pipe", "pipe"),
        ("image", "binary"),
        (".", "folder"),
        ("absent", "No such"),
        ("a\0", "NUL"),
        ("loop", ""),
    ],
)
async def test_what_is_not_a_text_file_is_refused(root, path, cause):
    os.mkfifo(root / "pipe")
    (root / "image").write_bytes(b"\x89PNG\0")
    (root / "loop").symlink_to("loop")
    assert cause in await fails(Workspace(root), "read_file", path=path)
    assert cause in await fails(Workspace(root), "edit_file", path=path, old_string="a", new_string="b")


@pytest.mark.parametrize("folder", ["../root-two", "{outside}", "link", "loop/../link"])
async def test_nothing_outside_the_root_is_touched(root, folder):
    outside = root.parent / "root-two"
    (root / "link").symlink_to(outside)
    (root / "loop").symlink_to("loop")
    folder = folder.format(outside=outside)
    for tool, arguments in [
        ("read_file", {"path": f"{folder}/secret.txt"}),
        ("list_files", {"path": folder}),
        ("glob", {"pattern": f"{folder}/*"}),
        ("grep", {"pattern": ".", "path": folder}),
        ("write_file", {"path": f"{folder}/new.txt", "content": ""}),
        ("edit_file", {"path": f"{folder}/secret.txt", "old_string": "hidden", "new_string": "x"}),
    ]:
        assert "outside the workspace" in await fails(Workspace(root), tool, **arguments)
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("secret.txt", "hidden\n")]


async def test_a_readable_folder_can_appear_later_and_is_never_written(root):
    results = root.parent / "results"
    workspace = Workspace(root, readable=[results])
    put(results, {"1.txt": "kept"})
    path = str(results / "1.txt")
    assert await succeeds(workspace, "read_file", path=path) == "1\tkept"
    assert await succeeds(workspace, "grep", pattern="kept", path=str(results)) == f"{path}:1:kept"
    assert "outside" in await fails(workspace, "write_file", path=path, content="")


async def test_a_write_makes_folders_keeps_the_mode_and_follows_a_link(root):
    (root / "a.txt").chmod(0o750)
    (root / "link").symlink_to("a.txt")
    await succeeds(workspace := Workspace(root), "read_file", path="link")
    await succeeds(workspace, "write_file", path="link", content="new")
    await succeeds(Workspace(root), "write_file", path="x/y/z.txt", content="a\r\n")
    assert ((root / "a.txt").read_text(), (root / "a.txt").stat().st_mode & 0o777) == ("new", 0o750)
    assert (root / "link").is_symlink() and (root / "x/y/z.txt").read_bytes() == b"a\r\n"


@pytest.mark.parametrize(
    ("old", "content", "new"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\n", "x\ny\n", b"\xef\xbb\xbfx\r\ny\r\n"),
        (b"\xef\xbb\xbfa\r\n", "\ufeffx\r\ny\n", b"\xef\xbb\xbfx\r\ny\n"),
        (b"\xef\xbb\xbfa\r\n", "", b""),
        (b"a\nb\r\nc\n", "x\n", b"x\n"),
        (b"a", "x\n", b"x\n"),
        (b"\r\n\0", "x\n", b"x\n"),
    ],
)
async def test_a_write_keeps_what_a_read_does_not_show(root, old, content, new):
    (root / "a.txt").write_bytes(old)
    await (fails if b"\0" in old else succeeds)(workspace := Workspace(root), "read_file", path="a.txt")
    for writer in (workspace, Workspace(root)):  # the second is a repeat, as after a restart
        said = await succeeds(writer, "write_file", path="a.txt", content=content)
        assert ((root / "a.txt").read_bytes(), "keeps" in said) == (new, new != content.encode())


async def test_a_write_does_not_put_back_the_marks_for_bytes_that_could_not_be_read(root):
    (root / "a.txt").write_bytes(old := "café".encode("latin-1"))
    read = await succeeds(workspace := Workspace(root), "read_file", path="a.txt")
    assert "not UTF-8" in await fails(workspace, "write_file", path="a.txt", content=read.split("\t")[1])
    assert (root / "a.txt").read_bytes() == old
    for content in ("café", "caf\ufffd"):
        await succeeds(workspace, "write_file", path="a.txt", content=content)


async def test_a_file_that_may_not_be_written_is_not_replaced(root, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # as root, no mode would bind
    assert "read-only" in await fails(
        Workspace(root), "edit_file", path="a.txt", old_string="one", new_string=""
    )
    assert (root / "a.txt").read_text() == "one\ntwo\nthree\n"


async def test_a_failed_write_leaves_the_old_file_and_nothing_else(root, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    await succeeds(workspace := Workspace(root), "read_file", path="a.txt")
    assert "No space" in await fails(workspace, "write_file", path="a.txt", content="new")
    assert [(file.name, file.read_text()) for file in root.iterdir()] == [("a.txt", "one\ntwo\nthree\n")]


@pytest.mark.parametrize("path", [".git/config", ".GIT/config", "sub/.git", "link/hooks/pre-commit"])
async def test_git_is_never_written(root, path):
    (root / ".git").mkdir()
    (root / "link").symlink_to(".git")
    assert ".git" in await fails(Workspace(root), "write_file", path=path, content="")


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"\xef\xbb\xbfx\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "\nb\n", "\n", b"a\r\n"),
        (b"a\r\nb\r\n", "a", "x\ny", b"x\r\ny\r\nb\r\n"),
        (b"a\r\nb\r\nc\nd\r\n", "c\nd", "x\ny", b"a\r\nb\r\nx\ny\r\n"),
        (b"caf\xe9 a\n", " a", r" \1", b"caf\xe9 \\1\n"),
    ],
)
async def test_an_edit_keeps_how_the_file_was_saved(root, before, old, new, after):
    (root / "f").write_bytes(before)
    await succeeds(Workspace(root), "edit_file", path="f", old_string=old, new_string=new)
    assert (root / "f").read_bytes() == after


@given(
    st.text("ab\n").filter(lambda text: "\n" in text), st.text("ab\n", min_size=1, max_size=3), st.text("c\n")
)
def test_editing_crlf_is_editing_lf(text, old, new):
    def crlf(text):
        return text.replace("\n", "\r\n").encode()

    assert writing._substitute(crlf(text), text.encode(), old.encode(), new.encode()) == crlf(
        text.replace(old, new)
    )


async def test_an_edit_must_be_unambiguous(root, monkeypatch):
    workspace = Workspace(root)
    for old, cause in [("t", "2 times"), ("four", "is not in"), ("", "empty"), ("T", "the same")]:
        assert cause in await fails(workspace, "edit_file", path="a.txt", old_string=old, new_string="T")
    await succeeds(workspace, "edit_file", path="a.txt", old_string="t", new_string="T", replace_all=True)
    assert (root / "a.txt").read_text() == "one\nTwo\nThree\n"
    monkeypatch.setattr(limits, "EDITED_FILE_BYTES", 5)
    assert "too large" in await fails(workspace, "edit_file", path="a.txt", old_string="one", new_string="1")


async def test_concurrent_edits_lose_nothing(root):
    (root / "f").write_text("".join(f"<{n}>" for n in range(30)))
    edits = [
        succeeds(Workspace(root), "edit_file", path="f", old_string=f"<{n}>", new_string=f"[{n}]")
        for n in range(30)
    ]
    await asyncio.gather(*edits)
    assert (root / "f").read_text() == "".join(f"[{n}]" for n in range(30))


@pytest.mark.parametrize("data", [png(), pdf()], ids=["png", "pdf"])
async def test_an_image_or_a_pdf_is_read_as_one_up_to_the_limit(root, data):
    (root / "art").mkdir()
    (root / "art/logo").write_bytes(data)
    result = await call(Workspace(root), "read_file", path=str(root / "art/logo"))
    assert (result.content, result.attachments) == ("", (Attachment(data, name="art/logo"),))
    os.truncate(root / "art/logo", 21 * 2**20)
    assert "art/logo is larger than the limit" in await fails(Workspace(root), "read_file", path="art/logo")
