"""Code that calls the workspace's tools gets whole results, where a model gets pages and notes."""

import pytest

from retinue import Tools
from retinue.catalog import Catalog
from retinue.workspace import limits

from support.tool_calls import put, results_for_code

NAMES = sorted(f"a_long_name_for_module_{number}.py" for number in range(1200))


async def test_a_search_gives_every_row_and_nothing_else(tmp_path):
    put(root := tmp_path / "project", dict.fromkeys(NAMES, "needle\n"))
    found = [
        ("glob", {"pattern": "*.py"}),
        ("list_files", {}),
        ("grep", {"pattern": "n", "files_only": True}),
    ]
    missing = [("glob", {"pattern": "*.rs"}), ("grep", {"pattern": "hay"})]
    results = await results_for_code(root, *found, *missing)
    assert [result.content.splitlines() for result in results] == [NAMES] * 3 + [[]] * 2


async def test_a_name_comes_as_it_is_unless_it_would_break_its_row(tmp_path):
    names = ["a\u3000b.txt", "shot 1\u202fPM.txt"]
    put(root := tmp_path / "project", dict.fromkeys([*names, "two\nrows.txt"], ""))
    [result] = await results_for_code(root, ("glob", {"pattern": "*.txt"}))
    assert result.content.splitlines() == [*names, '"two\\nrows.txt"']


async def test_a_tool_gets_a_mapping_in_the_order_that_the_code_gave(tmp_path):
    def header(row: dict[str, int]) -> str:
        return ",".join(row)

    call = ("header", {"row": {"year": 1, "age": 2}})
    [result] = await results_for_code(tmp_path, call, tools=Tools(header), allow=["header"])
    assert result.content == "year,age"


async def test_a_file_is_read_whole_or_up_to_the_limit_given(tmp_path):
    lines = [*NAMES, *NAMES, "x" * 20_000]
    put(tmp_path, {"long": "\n".join(lines), "empty": ""})
    calls = [
        ("read_file", each) for each in ({"path": "long"}, {"path": "long", "limit": 1}, {"path": "empty"})
    ]
    whole, first, empty = (result.content for result in await results_for_code(tmp_path, *calls))
    assert [row.partition("\t")[2] for row in whole.split("\n")] == lines
    assert (first, empty) == (f"1\t{NAMES[0]}", "")


@pytest.mark.parametrize("limit", ["WHOLE_ROWS", "SEARCHED_FILE_BYTES"])
async def test_a_result_that_cannot_be_whole_is_an_error(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    put(tmp_path, {"a": "needle\nneedle\n"})
    [result] = await results_for_code(tmp_path, ("grep", {"pattern": "needle"}))
    assert result.is_error


async def test_a_match_in_a_long_line_is_not_cut(tmp_path):
    put(tmp_path, {"a": (line := "x" * 5000 + "needle" + "y" * 5000)})
    [result] = await results_for_code(tmp_path, ("grep", {"pattern": "needle"}))
    assert result.content == f"a:1:{line}"


async def test_a_command_gives_all_that_it_printed_and_nothing_else(tmp_path):
    commands = ["seq 100000", "true", "echo 'rm: Permission denied'", "seq 100000; exit 3"]
    calls = [("bash", {"command": each}) for each in commands]
    long, silent, quoting, failed = await results_for_code(tmp_path, *calls, allow=["Bash"])
    assert long.content.split("\n") == [str(number) for number in range(1, 100_001)]
    assert (silent.content, quoting.content) == ("", "rm: Permission denied")
    assert failed.is_error and failed.content == f"{long.content}\n[Exit code 3.]"


@pytest.mark.parametrize("call", [("bash", {"command": "cat a"}), ("grep", {"pattern": "needle"})])
async def test_more_text_than_code_can_be_given_is_an_error(tmp_path, monkeypatch, call):
    monkeypatch.setattr(limits, "WHOLE_BYTES", 2**20)
    put(tmp_path, {"a": f"needle{'x' * 2**10}\n" * 2**10})
    [result] = await results_for_code(tmp_path, call, allow=["Bash"])
    assert result.is_error and "1 MiB" in result.content and len(result.content) < 200


async def test_a_long_file_of_a_skill_is_read_whole(tmp_path):
    skill = "---\ndescription: Ties rope.\n---\nTie it."
    put(tmp_path / "kit/skills/knots", {"SKILL.md": skill, "list.txt": (text := "\n".join(NAMES * 2))})
    call = ("skill", {"name": "knots", "file": "list.txt"})
    [result] = await results_for_code(tmp_path, call, catalog=Catalog(plugins=[tmp_path / "kit"]))
    assert result.content == text
