import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_rule_has_a_test_and_every_marked_test_has_a_rule():
    stated = re.findall(
        r"^\| `([a-z]+\.[a-z-]+)` \|", (ROOT / "docs/guarantees.md").read_text(), re.MULTILINE
    )
    marked = {
        rule
        for file in (ROOT / "tests").rglob("test_*.py")
        for rule in re.findall(r'guarantee\("([a-z]+\.[a-z-]+)"\)', file.read_text())
    }
    assert len(stated) == len(set(stated))
    assert set(stated) == marked


def test_the_actors_have_no_lock_clock_or_blocking_call():
    forbidden = re.compile(r"Lock\(|Semaphore\(|Condition\(|sleep\(|\.ask\(|import (time|random|asyncio)\b")
    files = [*(ROOT / "actors").glob("*.py"), *(ROOT / "protocol").glob("*.py")]
    assert len(files) > 10
    assert [file.name for file in files if forbidden.search(file.read_text())] == []
