"""Refusals that come before any call into Ray."""

import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest

pytest.importorskip("ray", reason="Ray has no build for this Python")

from retinue.integrations.ray import RayPool, wire, worker_system
from retinue.integrations.ray.placement import room_for
from retinue.protocol import Spent, Usage


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workers": 0}, "workers"),
        ({"resume": True}, "resume must be a function"),
        ({"policy": ["bash"]}, "policy must be a Policy"),
        ({"start_timeout": 0}, "start_timeout"),
        ({"shutdown_grace": -1}, "shutdown_grace"),
        ({"resources": {"GPU": 1}}, "must be a mapping"),
        ({"resources": {"coder": {"GPU": -1}}}, "from 0 up"),
        ({"resources": {"coder": {"num_gpus": 1}}}, '"GPU"'),
    ],
)
def test_nonsense_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        RayPool(print, **options)


def test_a_build_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to a worker"):
        RayPool(lambda spec: lock)


def test_there_is_no_worker_system_in_the_parent():
    with pytest.raises(RuntimeError, match="not a worker"):
        worker_system()


@pytest.mark.parametrize(
    ("needs", "room"), [({}, 12), ({"GPU": 0.5}, 4), ({"GPU": 0.5, "CPU": 3}, 2), ({"TPU": 1}, 1)]
)
def test_the_default_size_is_what_the_nodes_hold(needs, room):
    assert room_for(needs, [{"CPU": 4}, {"CPU": 8, "GPU": 2}]) == room


async def test_an_event_is_packed_without_the_name_that_pickle_must_search_every_module_for():
    outbox, message = wire.Outbox(), (1, "on_event", (Usage(Spent(input_tokens=7), seq=3),))
    outbox.put(*message)
    [packed] = await outbox.take()
    assert pickle.loads(packed) == message
    assert b"UNSET" in pickle.dumps(message) and b"UNSET" not in packed


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['ray'] = None; import retinue.integrations.ray"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError" in done.stderr and ".[ray]" in done.stderr


def test_the_script_starts_nothing_where_no_namespace_can_be_made(tmp_path):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho 'Operation not permitted' >&2\nexit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    done = subprocess.run(
        ["bash", Path(__file__).with_name("run.sh"), "--", "touch", tmp_path / "ran"],
        env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "Ray was not started (Operation not permitted)" in done.stderr
    assert not (tmp_path / "ran").exists()
