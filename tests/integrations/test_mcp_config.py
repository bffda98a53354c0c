import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue.integrations.mcp import McpTools
from retinue.mcp_client.names import prefix_of, public_names


def servers(**entries):
    return json.dumps({"mcpServers": entries})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"mcpServers": {,}}', "not valid JSON.*line 1"),
        ("[" * 200_000, "not valid JSON"),
        (" " * 5_000_000, "larger than 4 MiB"),
        ('{"servers": {}}', 'no "mcpServers"'),
        (servers(git="git"), "'git': Expected `object`"),
        (servers(git={}), "'git': it needs a \"command\""),
        (servers(git={"command": "x", "args": "-v"}), r"'git'.*\$\.args"),
        (servers(git={"command": "${NOT_SET_ANYWHERE}"}), "NOT_SET_ANYWHERE is not set"),
        (servers(web={"type": "ws", "url": "http://127.0.0.1/"}), "'web'.*not 'ws'"),
        (servers(web={"url": "127.0.0.1/mcp"}), "must be an http"),
        (servers(**{"a.b": {"command": "x"}, "a b": {"command": "x"}}), "share mcp__a_b__. with 'a.b'"),
        (servers(**{"x" * 41: {"command": "x"}}), "1 to 40"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, text, cause):
    path = tmp_path / ".mcp.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}: .*{cause}"):
        McpTools.from_config(path)


async def test_a_disabled_server_is_neither_checked_nor_started():
    async with McpTools({"off": {"command": "${NOT_SET_ANYWHERE}", "disabled": True}}) as tools:
        assert await tools.tools_for_llm() == []


@given(st.sets(st.text("ab._é ", max_size=3) | st.text(min_size=60, max_size=70), max_size=20))
def test_names_are_distinct_and_acceptable_to_providers(tools):
    names = public_names(prefix_of("my__server."), tools)
    assert len(set(names.values())) == len(tools)
    for tool, name in names.items():
        assert re.fullmatch(r"mcp__my_server__[A-Za-z0-9_-]{0,48}", name)
        if re.fullmatch("[ab_]{1,3}", tool):
            assert name == f"mcp__my_server__{tool}"


def test_importing_does_not_load_the_sdk():
    code = "import sys, retinue.mcp_client; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
