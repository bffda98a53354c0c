"""CPU time to load a folder of generated agent files: python benchmarks/catalog_load.py [--files N]"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from retinue import Catalog

ROUNDS = 5
SENTENCE = "Reviews a change for mistakes and says how to mend each one. "
EXAMPLE = '\n<example>\nContext: a change is ready\nuser: "Have a look"\n</example>'


def write_files(folder: Path, count: int, *, valid_yaml: bool) -> None:
    description = SENTENCE * 5 + ("" if valid_yaml else EXAMPLE * 3)
    for number in range(count):
        file = folder / f"team-{number % 20}" / f"agent-{number}.md"
        file.parent.mkdir(exist_ok=True)
        file.write_text(
            f"---\nname: agent-{number}\ndescription: {description}\ntools: Read, Grep, Glob, Bash\n"
            f"model: sonnet\ncolor: blue\nskills: [style, tests]\n---\n\n" + f"{SENTENCE}\n" * 100
        )


def cpu_seconds(folder: Path, count: int) -> float:
    start = time.process_time()
    catalog = Catalog([folder], builtins=False)
    spent = time.process_time() - start
    if len(catalog.agents) != count:
        raise SystemExit(f"only {len(catalog.agents)} of {count} files loaded: {catalog.problems[:1]}")
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1000)
    count = parser.parse_args().files
    for label, valid_yaml in (("valid YAML", True), ("not valid YAML", False)):
        with tempfile.TemporaryDirectory() as name:
            write_files(Path(name), count, valid_yaml=valid_yaml)
            median = statistics.median(cpu_seconds(Path(name), count) for _ in range(ROUNDS))
        print(f"{count:,} files, {label}: {median:.2f} s of CPU (median of {ROUNDS})")


if __name__ == "__main__":
    main()
