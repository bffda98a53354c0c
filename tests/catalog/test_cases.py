"""Each file in cases/ has one quirk, and expected.json gives the reading that its author would expect.

There, `tools` and `disallowed` are the entries as written, and null means all tools or no model.
"""

import json
from pathlib import Path

import pytest
import yaml

from retinue.catalog import Catalog
from retinue.catalog.tool_names import entries, our_name

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text(encoding="utf-8"))
SAVED_AS = {
    "as it is": lambda data: data,
    "crlf": lambda data: data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"),
    "byte order mark": lambda data: b"\xef\xbb\xbf" + data,
    "capital keys": lambda data: data.replace(b"\ntools:", b"\nTools:").replace(b"\ndescr", b"\nDescr", 1),
}


def test_every_case_has_an_expectation():
    assert sorted(EXPECTED) == sorted(file.name for file in (HERE / "cases").iterdir())


@pytest.mark.guarantee("catalog.frontmatter")
@pytest.mark.parametrize("saved_as", [*SAVED_AS, "without libyaml"])
@pytest.mark.parametrize("case", EXPECTED)
def test_case_reads_as_expected(case, saved_as, tmp_path, monkeypatch):
    expected, data = EXPECTED[case], (HERE / "cases" / case).read_bytes()
    if saved_as == "without libyaml":
        monkeypatch.delattr(yaml, "CBaseLoader", raising=False)
    else:
        data = SAVED_AS[saved_as](data)
    (tmp_path / case).write_bytes(data)
    catalog = Catalog([tmp_path], builtins=False)
    if expected.get("problem"):
        assert not catalog.agents
        assert [problem.file.name for problem in catalog.problems] == [case]
        return

    assert not catalog.problems
    (agent,) = catalog.agents
    for field in ("name", "model", "isolation"):
        assert getattr(agent, field) == expected[field]
    assert agent.body.replace("Tools:", "tools:") == expected["body"]
    assert list(agent.skills) == expected["skills"]
    if "description" in expected:
        assert agent.description == expected["description"]
    else:
        assert agent.description.startswith(expected["description_starts"])
        assert all(part in agent.description for part in expected["description_contains"])
    assert list(agent.disallowed) == [our_name(entry) for entry in expected["disallowed"]]
    if (written := expected["tools"]) is None:
        assert agent.tools is None
    else:
        assert entries(agent.frontmatter.get("Tools", agent.frontmatter.get("tools"))) == written
        assert list(agent.tools) == [our_name(entry) for entry in written if our_name(entry)]
        others = [entry for entry in written if not our_name(entry)]
        assert list(agent.unknown_tools) == [entry for entry in others if "(" not in entry]
        assert list(agent.setup.only) == [entry for entry in others if "(" in entry]
