import os
import shutil
import subprocess
from pathlib import Path

import pytest

EVERYTHING = "2026.8.31"
QUIET = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
os.environ.update(QUIET)  # some are read on import


@pytest.fixture(autouse=True)
def no_telemetry(isolated_environment, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def everything():
    """The config of the official "everything" server, which is installed on first use."""
    if not (shutil.which("npm") and shutil.which("node")):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop('the "everything" MCP server needs npm and node, which are not installed')
    folder = Path(__file__).parents[2] / ".cache" / f"server-everything-{EVERYTHING}"
    package = "@modelcontextprotocol/server-everything"
    if not (folder / "installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
        subprocess.run(["npm", "install", *quiet, "--prefix", folder, f"{package}@{EVERYTHING}"], check=True)
        (folder / "installed").touch()
    return {"command": "node", "args": [str(folder / "node_modules" / package / "dist/index.js"), "stdio"]}
