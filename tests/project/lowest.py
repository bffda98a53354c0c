"""Prints each declared dependency at the lowest version that it allows, as constraints for pip."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = [
    each for name, listed in PROJECT["optional-dependencies"].items() if name != "dev" for each in listed
]
DECLARED = [Requirement(each) for each in (*PROJECT["dependencies"], *EXTRAS)]

if __name__ == "__main__":
    for each in DECLARED:
        [lowest] = [bound.version for bound in each.specifier if bound.operator == ">="]
        print(f"{each.name}=={lowest}")
