"""A wide job gets SIGKILL again and again, and pays twice for nothing but the requests in flight."""

import random
from collections import Counter

import pytest

from support import wide_job
from support.crashing import crasher
from support.postgres import dsn, postgres  # noqa: F401

ITEMS, KILLS, MAX_LIVE = 1000, 50, 20

pytestmark = [pytest.mark.guarantee("code.replay"), pytest.mark.timeout(600)]
both_kinds = pytest.mark.parametrize("kind", ["code", "script"])


def kill_points(choose):
    """In the order of the job, and far enough apart that no life gets past the next."""
    places = [n * 40 + choose.randrange(5) for n in range(22)]
    stages = [[f"{prefix}item {place}" for place in places] for prefix in ("", "did ")]
    points = [(point, choose.random() * 0.003) for point in (*stages[0], "approval", *stages[1])]
    while len(points) < KILLS:  # while it is replaying
        points.insert(choose.randrange(1, len(points)), ("start", choose.random() * 0.01))
    return points


def kill_and_check(folder, dsn, kind):  # noqa: F811
    (warm := folder / "warm").mkdir()
    with crasher(wide_job, warm, None, "code", 2, None, 0) as live:
        for point in kill_points(random.Random(kind)):
            assert live(folder, dsn, kind, ITEMS, *point) is None, point
        assert live(folder, dsn, kind, ITEMS, None, 0)["ending"] == ["completed", str(ITEMS), 0]
    requests = [line.split(" ", 1) for line in (folder / "requests").read_text().splitlines()]
    last_life = {prompt: life for life, prompt in requests}
    lost = Counter(life for life, prompt in requests if last_life[prompt] != life)
    assert len(last_life) == 2 * ITEMS
    assert len(set(map(tuple, requests))) == len(requests)
    assert 0 < max(lost.values()) <= MAX_LIVE
    effects = folder / "effects"  # a kill just before the effect leaves no file, or an empty one
    assert not effects.exists() or effects.read_text().count("signed") <= 1
    print(f"{lost.total()} requests were repeated, and at most {max(lost.values())} for one kill")


@pytest.mark.sweep
@both_kinds
def test_on_sqlite(tmp_path, kind):
    kill_and_check(tmp_path, None, kind)


@pytest.mark.postgres
@both_kinds
def test_on_postgres(tmp_path, dsn, kind):  # noqa: F811
    kill_and_check(tmp_path, dsn, kind)
