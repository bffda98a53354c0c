import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
INSTALLED_AS = {"host": "retinue", "actors": "retinue/actors", "protocol": "retinue/protocol"}


def test_a_wheel_built_from_the_sdist_holds_every_source_file_and_nothing_else(tmp_path):
    for folder in INSTALLED_AS:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    expected = {
        f"{package}/{file.relative_to(tmp_path / folder).as_posix()}"
        for folder, package in INSTALLED_AS.items()
        for file in (tmp_path / folder).rglob("*")
        if file.is_file()
    }

    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"], cwd=tmp_path, check=True, capture_output=True
    )

    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_importing_loads_no_heavy_dependency():
    heavy = {"openai", "anthropic", "mcp", "genai_prices", "jsonschema", "rich", "yaml", "filelock", "typer"}
    code = "import sys; from retinue import *; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout.split()
    assert "retinue.hosting.host" in loaded
    assert heavy.isdisjoint(loaded)
