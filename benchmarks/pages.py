"""How long a large tree takes to open in Chromium: python benchmarks/pages.py FOLDER [--agents 10000]

It runs one conversation in a store in FOLDER, unless that is there already. Each child calls one tool.
Then it times the `load` event of the timeline's file, and of the page that `retinue console` serves.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from retinue import AgentType, Budget, Host, Tools
from retinue.protocol import Reply, Spent, ToolCall
from retinue.stores import FileStore
from retinue.testing import Scripted

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


async def look(path: str) -> str:
    """Look at a file."""
    return f"{path} is fine."


def record(store: FileStore, agents: int) -> None:
    async def model(request) -> Reply:
        last, spent = request.messages[-1], Spent(input_tokens=700, output_tokens=50)
        if last.role == "tool" or last.origin:
            return Reply("All is well.", (), spent)
        if last.content != "Look at every file.":
            return Reply("", (ToolCall("", "look", json.dumps({"path": last.content})),), spent)
        jobs = (
            {"subagent_type": "reader", "description": "Look", "prompt": f"{n}.py"} for n in range(agents)
        )
        return Reply("", tuple(ToolCall("", "agent", json.dumps(job)) for job in jobs), spent)

    reader = AgentType("reader", "Looks at a file.", tools=[Tools(look, safe_to_repeat=["look"])])
    options = {"agents": [reader], "allow": ["look"], "budget": Budget(max_agents=agents), "workspace": False}
    with Host(Scripted(model), store=store, **options) as host, host.conversation(id="wide") as chat:
        assert chat.run("Look at every file.").result.get().outcome == "completed"


def main(folder: Path, agents: int) -> None:
    file, command = folder / "wide.html", [sys.executable, "-m", "retinue"]
    if not file.exists():
        with contextlib.closing(FileStore(folder)) as store:
            record(store, agents)
        began = time.monotonic()
        subprocess.run([*command, "show", "wide", "--store", folder, "--html", file], check=True)
        print(f"show --html: {time.monotonic() - began:.1f} s for {file.stat().st_size / 1e6:.0f} MB")
    with (
        subprocess.Popen(
            [*command, "console", "--store", folder], stderr=subprocess.PIPE, text=True
        ) as console,
        sync_playwright() as playwright,
    ):
        try:
            url = console.stderr.readline().split()[-1] + "conversation?id=wide"
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
            for name, address in (("the timeline", file.resolve().as_uri()), ("the console", url)):
                seconds = []
                for _ in range(3):
                    page, began = browser.new_page(), time.monotonic()
                    page.goto(address)
                    seconds.append(time.monotonic() - began)
                    assert f"{agents + 1} agents" in page.inner_text(".facts")
                    page.close()
                print(f"{name}: {statistics.median(seconds):.2f} s, the median of 3")
        finally:
            console.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--agents", type=int, default=10_000)
    given = parser.parse_args()
    main(given.folder, given.agents)
