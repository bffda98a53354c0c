"""Code that calls the file tools gets whole results, where a model gets pages and notes."""

import pytest

from retinue import AgentType, Host
from retinue.testing import Scripted
from retinue.workspace import limits

from support.tool_calls import put

NAMES = sorted(f"a_long_name_for_module_{number}.py" for number in range(1200))


async def results_of(root, *calls):
    results = []

    async def lead(run, prompt):
        results.extend([await run.call(tool, **arguments) for tool, arguments in calls])
        return "done"

    agents = [AgentType("lead", "Leads.", code=lead)]
    async with Host(Scripted(lambda _: ""), root=root, agents=agents, main_agent="lead") as host:
        await host.run("go").result
    return results


async def test_a_search_gives_every_row_and_nothing_else(tmp_path):
    put(root := tmp_path / "project", dict.fromkeys(NAMES, "needle\n"))
    found = [
        ("glob", {"pattern": "*.py"}),
        ("list_files", {}),
        ("grep", {"pattern": "n", "files_only": True}),
    ]
    missing = [("glob", {"pattern": "*.rs"}), ("grep", {"pattern": "hay"})]
    results = await results_of(root, *found, *missing)
    assert [result.content.splitlines() for result in results] == [NAMES] * 3 + [[]] * 2


async def test_a_file_is_read_whole_or_up_to_the_limit_given(tmp_path):
    lines = [*NAMES, *NAMES, "x" * 20_000]
    put(tmp_path, {"long": "\n".join(lines), "empty": ""})
    calls = [
        ("read_file", each) for each in ({"path": "long"}, {"path": "long", "limit": 1}, {"path": "empty"})
    ]
    whole, first, empty = (result.content for result in await results_of(tmp_path, *calls))
    assert [row.partition("\t")[2] for row in whole.split("\n")] == lines
    assert (first, empty) == (f"1\t{NAMES[0]}", "")


@pytest.mark.parametrize("limit", ["WHOLE_ROWS", "SEARCHED_FILE_BYTES"])
async def test_a_result_that_cannot_be_whole_is_an_error(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    put(tmp_path, {"a": "needle\nneedle\n"})
    [result] = await results_of(tmp_path, ("grep", {"pattern": "needle"}))
    assert result.is_error
