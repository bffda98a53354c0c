"""Uses the tools that start processes, which depend on how a Python was built. `installed.sh` runs it."""

import asyncio
import json
import tempfile

from retinue import Workspace
from retinue.protocol import ToolCall


async def main():
    with tempfile.TemporaryDirectory() as root:
        workspace = Workspace(root)
        for tool, arguments in {
            "bash": {"command": "echo kept | tee a"},
            "grep": {"pattern": "kept"},
        }.items():
            [result] = await workspace.execute_tool_calls([ToolCall("1", tool, json.dumps(arguments))])
            assert "kept" in result.content and not result.is_error, result.content


asyncio.run(main())
