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
