"""Every call into Ray. Most of its functions would start a cluster if there were no connection."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Mapping
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from retinue.integrations.ray.worker import Worker

_OWN_OPTIONS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
_connecting = threading.Lock()


def connect(address: str | None) -> list[dict[str, float]]:
    """Connects, and gives the resources of each live node. It blocks."""
    with _connecting:
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS") or "auto"
            if "local" in (address, os.environ.get("RAY_ADDRESS")):
                raise ValueError('the Ray address "local" would start a cluster: name a running one')
            ray.init(address=address)
    return list(_live_nodes().values())


def pack(value: object) -> bytes:
    """Pickles a value. Unlike `pickle`, it takes closures and what `__main__` defines."""
    return bytes(cloudpickle.dumps(value))  # type: ignore[no-untyped-call]


def start_worker(needs: Mapping[str, float], seat: int) -> Any:
    """Starts an actor, and blocks briefly. It is not detached, so Ray ends it when this process dies."""
    _require_connection()
    options: dict[str, Any] = {"scheduling_strategy": "SPREAD", "enable_task_events": False}
    if needs:
        options |= {option: needs.get(name, 0) for name, option in _OWN_OPTIONS.items()}
        options["resources"] = {name: amount for name, amount in needs.items() if name not in _OWN_OPTIONS}
    elif seats := _seats():
        # Ray puts an actor that reserves nothing on a random node, unless its affinity is hard.
        node = seats[(os.getpid() + seat) % len(seats)]  # each parent begins somewhere else
        options |= {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
    return _worker_class().options(**options).remote()


def _seats() -> list[str]:
    """Lists a node's id once for each of its CPUs, with the nodes taking turns."""
    seats = [
        (cpu, node) for node, has in _live_nodes().items() for cpu in range(math.ceil(has.get("CPU", 0)))
    ]
    return [node for _, node in sorted(seats)]


def _live_nodes() -> dict[str, dict[str, float]]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}


async def call(method: Any, *arguments: object) -> Any:
    _require_connection()
    return await method.remote(*arguments)


def kill(actor: Any) -> None:
    """Kills an actor, and blocks briefly."""
    if ray.is_initialized():
        with contextlib.suppress(Exception):  # its cluster is gone, and so is it
            ray.kill(actor)


@functools.cache
def _worker_class() -> Any:
    # A restart or a retry could run a child twice.
    return ray.remote(max_restarts=0, max_task_retries=0)(Worker)


def _require_connection() -> None:
    if not ray.is_initialized():
        raise ConnectionError("this process is no longer connected to Ray")
