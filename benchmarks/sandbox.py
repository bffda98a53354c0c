"""What the sandbox adds to a command, in a made-up project of 2,000 files and 20,000 installed ones.

Give the path of a project to measure that one instead.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from retinue import Policy, Workspace
from retinue.protocol import ToolCall
from retinue.workspace.private import private_paths

WRITING = "cd $(mktemp -dp .) && touch {1..2000} && rm -r $PWD"


async def milliseconds(
    root: str, sandbox: bool, deny: list[str], command: str = "true", calls: int = 100
) -> list[float]:
    workspace = Workspace(root, sandbox=sandbox, hidden=private_paths())
    assert workspace.shell.is_sandboxed == sandbox, "No sandbox can be made here."
    policy, times = Policy(workspace, allow=["Bash"], deny=deny), []
    for _ in range(calls):
        began = time.perf_counter()
        [result] = await policy.execute_tool_calls([ToolCall("1", "bash", json.dumps({"command": command}))])
        times.append(1000 * (time.perf_counter() - began))
        assert not result.is_error, result.content
    return times


def make_project(root: Path) -> None:
    subprocess.run(["git", "init", "-q", root], check=True)
    sources = (f"src/{n // 20}/{n}" for n in range(200))
    for folder in (".claude", "secrets", *sources, *(f"node_modules/{n // 10}/{n}" for n in range(2000))):
        (root / folder).mkdir(parents=True)
        for number in range(10):
            (root / folder / f"{number}.js").write_text("1\n")
    (root / ".env").write_text("KEY=1\n")
    time.sleep(2)  # a folder that has only just changed is listed again for each command


async def main(root: str) -> None:
    bare = statistics.median(await milliseconds(root, False, []))
    print(f"Without a sandbox: {bare:.1f} ms")
    for deny in ([], ["Read(./.env)"], ["Read(.env)", "Read(secrets/**)"]):
        first, *rest = await milliseconds(root, True, deny)
        added = statistics.median(rest) - bare
        print(f"deny={deny}: adds {added:.1f} ms, and {first - bare:.0f} ms the first time")
    outside, inside = [min(await milliseconds(root, each, [], WRITING, 3)) for each in (False, True)]
    print(f"To make and remove a file takes {outside / 2:.0f} µs outside and {inside / 2:.0f} µs inside")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if not sys.argv[1:]:
            make_project(Path(folder))
        asyncio.run(main(sys.argv[1] if sys.argv[1:] else folder))
