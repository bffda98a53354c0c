import os

import pytest

from retinue import System

from support.postgres import dsn, postgres  # noqa: F401
from support.ray_children import Builder


@pytest.fixture(scope="session")
def cluster():
    """The cluster that run.sh started. No test touches Ray without it."""
    if "TEST_RAY_SCRATCH" not in os.environ:
        pytest.skip("needs a Ray cluster in a loopback-only namespace: run `make test-ray`")
    from support.ray_nodes import require_isolation

    require_isolation()


@pytest.fixture(scope="module")
def system():
    """On a thread of its own, so that one pool's workers can serve many tests."""
    with System() as system:
        yield system


@pytest.fixture(scope="module")
def make_pool(cluster):
    from retinue.integrations.ray import RayPool, worker_system

    return lambda **options: RayPool(Builder(worker_system), **options)


@pytest.fixture(scope="module")
def pool(make_pool, system):
    with make_pool() as pool:
        yield pool


@pytest.fixture(params=["local", "ray"])
def spawn(request, system):
    return Builder(lambda: system) if request.param == "local" else request.getfixturevalue("pool").spawn
