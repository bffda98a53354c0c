#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from a git URL, and runs the tutorial and
# the README's programs on each.
# Usage: PYTHON=.venv/bin/python bash tests/project/installed.sh python3.11 python3.15
set -euo pipefail
cd "$(dirname "$0")/../.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git clone -q . "$scratch/clone"
"$PYTHON" -m build --no-isolation --outdir "$scratch" "$scratch/clone" >/dev/null

for python in "${@:-python3}"; do
  for source in "file://$(ls "$scratch"/*.whl)" "git+file://localhost$scratch/clone"; do
    echo "$("$python" --version), from $source"
    "$python" -m venv --clear "$scratch/venv"
    "$scratch/venv/bin/python" -m pip install -q --disable-pip-version-check "retinue[asgi] @ $source"
    "$scratch/venv/bin/retinue" --version
    "$scratch/venv/bin/python" -I tests/project/installed_workspace.py
    INSTALLED_PYTHON="$scratch/venv/bin/python" "$PYTHON" -m pytest -q -m sweep -k 'tutorial or readme' tests/project
  done
done
