import ast
import importlib.metadata
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name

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


def test_all_that_the_source_imports_is_declared():
    declared = runpy.run_path(str(Path(__file__).with_name("lowest.py")))["DECLARED"]
    names = {canonicalize_name(each.name) for each in declared}
    imported = set()
    for file in (file for folder in INSTALLED_AS for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = (
                    [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                )
                imported |= {module.partition(".")[0] for module in modules}
    owners = {"ray": ["ray"]} | importlib.metadata.packages_distributions()  # not every Python has Ray
    outside = imported - sys.stdlib_module_names - {"retinue"}
    assert [each for each in outside if names.isdisjoint(map(canonicalize_name, owners[each]))] == []


def test_importing_loads_no_heavy_dependency():
    heavy = {"openai", "anthropic", "mcp", "genai_prices", "jsonschema", "rich", "yaml", "filelock", "typer"}
    code = "import sys; from retinue import *; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout.split()
    assert "retinue.hosting.host" in loaded
    assert heavy.isdisjoint(loaded)
