"""A tree of depth 3 gets SIGKILL at seeded points, and a new process ends it as if nothing had happened."""

import random

import pytest

from support import deep_tree
from support.crashing import NEVER, crasher
from support.deep_tree import check, make_repository, set_up

POINTS = 200
GROUPS = 20

pytestmark = [pytest.mark.guarantee("durable.resume"), pytest.mark.timeout(180)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return make_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def live(repository, tmp_path_factory):
    with crasher(deep_tree, set_up(tmp_path_factory.mktemp("warm"), repository), None) as live:
        yield live


@pytest.fixture
def kill_and_resume(live, repository, tmp_path):
    def kill(dsn, point, length):
        """Every third process is killed again, while it resumes."""
        draw = random.Random(point).random
        at = length * (point + draw()) / POINTS
        while live(folder := set_up(tmp_path / f"{point}-{at:.0f}", repository), dsn, kill_at=1 + int(at)):
            at *= 0.97  # the threads' timing made this run a shorter one
        return folder, 1 + int(0.3 * length * draw()) if point % 3 == 0 else None

    def kill_and_resume(dsn, points):
        whole = set_up(tmp_path / "undisturbed", repository)
        report = live(whole, dsn, kill_at=NEVER)
        assert check(whole, dsn, report, kills=0) == 0
        # All are killed before any is resumed, so that their leases run out side by side.
        killed = [kill(dsn, point, report["calls"]) for point in points]
        for folder, again in killed:
            if again:
                live(folder, dsn, kill_at=again)
        for folder, again in killed:
            print(folder)
            check(folder, dsn, live(folder, dsn), kills=1 + bool(again))

    return kill_and_resume


def test_a_few_points(kill_and_resume):
    kill_and_resume(None, range(20, POINTS, 40))


@pytest.mark.sweep
@pytest.mark.parametrize("group", range(GROUPS))
def test_every_point_on_files(kill_and_resume, group):
    kill_and_resume(None, range(group, POINTS, GROUPS))


@pytest.mark.postgres
@pytest.mark.parametrize("group", range(GROUPS))
def test_every_point_on_postgres(kill_and_resume, dsn, group):
    kill_and_resume(dsn, range(group, POINTS, GROUPS))
