import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from retinue.catalog import Catalog, frontmatter, lenient
from retinue.catalog.tool_names import CLAUDE_CODE_NAMES

from support.agent_files import agent_of

pytestmark = pytest.mark.guarantee("catalog.frontmatter")
rewrites_one_file = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])

MARKS = [*":#'\"[]{}&*!|>%@`,?-\\\t ", ": ", " #", "word", "Bash", "🌊", "<example>", "</example>", "\u2028"]
noise = st.lists(st.sampled_from(MARKS), max_size=8).map("".join)
starts = st.sampled_from(
    ["user: ", "Context: ", "  ", "  model: ", "- x", "<example>", "</example>", "# ", "x"]
)
prose = st.builds(
    lambda first, more: "\n".join([f"{first} job", *more]),
    noise.filter(lambda text: not re.match(r"\s*([|>]-?|'\s*'|\"\s*\")?\s*#", text)),  # Only a comment.
    st.lists(st.builds(str.__add__, starts, noise.map("a{}".format)), max_size=4),
)
names = st.lists(st.sampled_from(sorted(CLAUDE_CODE_NAMES)), min_size=1, max_size=4)
styles = st.sampled_from(
    [
        ", ".join,
        " ".join,
        json.dumps,
        lambda tools: f"[{','.join(tools)}]",
        lambda tools: f"'{', '.join(tools)}'",
        lambda tools: ", ".join(tools) + " # not Bash, Write",
        lambda tools: "".join(f"\n- {tool}" for tool in tools),
        lambda tools: "".join(f"\n\t- {tool}  # fine" for tool in tools),
    ]
)


def ours(tools):
    return tuple(dict.fromkeys(CLAUDE_CODE_NAMES[tool] for tool in tools))


@rewrites_one_file
@given(description=prose, granted=names, denied=names, style=styles, order=st.permutations(range(4)))
def test_no_description_changes_the_tools(tmp_path, description, granted, denied, style, order):
    lines = [
        f"description: {description}",
        f"tools: {style(granted)}",
        f"disallowedTools: {style(denied)}",
        "name: helper",
    ]
    agent = agent_of(tmp_path, "\n".join(lines[index] for index in order))
    assert (agent.tools, agent.disallowed) == (ours(granted), ours(denied))


@given(
    description=st.text(min_size=1, alphabet=st.characters(max_codepoint=0x2FFF)), tools=names, style=styles
)
def test_the_lenient_reader_agrees_with_yaml(description, tools, style):
    header = f"description: {json.dumps(description)}\ntools: {style(tools)}\nmodel: opus\n".replace(
        "\t", " "
    )
    assert lenient.read(header) == frontmatter.read(f"---\n{header}---\n")[0]


@rewrites_one_file
@given(
    pieces=st.lists(
        st.sampled_from(
            [*MARKS, "\n", "\n  ", "\n---\n", "\ntools:", "\nname:", "\nbriefing:", "\n<<: ", "\\U"]
        )
        | st.text(max_size=3),
        max_size=20,
    )
)
def test_any_file_is_one_agent_or_one_problem(tmp_path, pieces):
    (tmp_path / "any.md").write_text(f"---\ndescription: {''.join(pieces)}\n---\n", encoding="utf-8")
    report = json.loads(json.dumps(Catalog([tmp_path], builtins=False).report()))
    assert len(report["agents"]) + len(report["problems"]) == 1
