"""What the sandbox adds to a command, in a made-up project of 2,000 files and 20,000 installed ones."""

import asyncio
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from retinue import Policy, Workspace
from retinue.protocol import ToolCall
from retinue.workspace.private import private_paths

CALLS = 100
CALL = ToolCall("1", "bash", '{"command": "true"}')


async def milliseconds(root: str, sandbox: bool, deny: list[str]) -> list[float]:
    workspace = Workspace(root, sandbox=sandbox, hidden=private_paths())
    assert workspace.shell.is_sandboxed == sandbox, "No sandbox can be made here."
    policy, times = Policy(workspace, allow=["Bash"], deny=deny), []
    for _ in range(CALLS):
        began = time.perf_counter()
        [result] = await policy.execute_tool_calls([CALL])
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
    make_project(Path(root))
    bare = statistics.median(await milliseconds(root, False, []))
    print(f"Without a sandbox: {bare:.1f} ms")
    for deny in ([], ["Read(./.env)"], ["Read(.env)", "Read(secrets/**)"]):
        first, *rest = await milliseconds(root, True, deny)
        added = statistics.median(rest) - bare
        print(f"deny={deny}: adds {added:.1f} ms, and {first - bare:.0f} ms the first time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
