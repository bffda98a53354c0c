"""`RayPool`: a `spawn` whose children run on a Ray cluster."""

import asyncio
import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Self

from retinue.delegation.subagents import Child, Spawn, SpawnSpec
from retinue.integrations.ray import cluster, wire
from retinue.integrations.ray.placement import Group, RemoteWorker, room_for
from retinue.integrations.ray.proxy import Proxy
from retinue.protocol.limits import check_count, check_positive
from retinue.protocol.text import describe
from retinue.runs.core import CURRENT
from retinue.runs.link import Link
from retinue.runs.run import run_of
from retinue.system.future import Future, on_loop
from retinue.system.handle import core_of
from retinue.system.threads import thread_future
from retinue.tools.policy import Policy

_KILL_TIMEOUT = 5.0  # a cluster that has gone does not answer

_Needs = frozenset[tuple[str, float]]


class RayPool:
    """Runs children on the workers of a cluster that is already up. Give `pool.spawn` to `Subagents`.

    `build` is what a local `spawn` would be, and is called on a worker. `resources` says, by agent type,
    what each of its workers reserves. `workers` is the most that are started for each such set of
    resources; by default, as many as the cluster holds. `policy` judges the children's tool calls. With
    `resume`, a child whose worker is lost is rebuilt by it on another. Use it with `async with` or `with`.
    """

    def __init__(
        self,
        build: Spawn,
        *,
        address: str | None = None,
        workers: int | None = None,
        resources: Mapping[str, Mapping[str, float]] | None = None,
        start_timeout: float = 60,
        shutdown_grace: float = 10,
        policy: Policy | None = None,
        resume: Spawn | None = None,
    ) -> None:
        if not callable(build):
            raise ValueError(f"build must be a function, not {build!r}")
        if not (resume is None or callable(resume)):
            raise ValueError(f"resume must be a function, not {resume!r}")
        if not (policy is None or isinstance(policy, Policy)):
            raise ValueError(f"policy must be a Policy, not {policy!r}")
        if workers is not None:
            check_count(workers, "workers")
        check_positive(start_timeout, "start_timeout")
        check_positive(shutdown_grace, "shutdown_grace")
        self._needs = {name: _read_needs(name, needs) for name, needs in (resources or {}).items()}
        self._guard, self._resumes = core_of(policy), resume is not None
        try:
            self._builders = cluster.pack(wire.Builders(build, resume, start_timeout))
        except Exception as error:
            name = "build or resume" if resume else "build"
            raise ValueError(
                f"{name} cannot be sent to a worker ({describe(error)}): make clients, locks and "
                "sessions inside it, and use worker_system() in place of this process's System"
            ) from error
        self._address, self._size = address, workers
        self._start_timeout, self._grace = start_timeout, shutdown_grace
        self._groups: dict[_Needs, Group] = {}
        self._proxies: set[Proxy] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_open = False

    async def spawn(self, spec: SpawnSpec) -> Child:
        """Start a child, and return once `build` has returned on a worker."""
        return await self._start(spec, restarted=False)

    async def resume(self, spec: SpawnSpec) -> Child:
        """Rebuild a child on a worker after the parent has restarted. It is for `Subagents(resume=...)`."""
        if not self._resumes:
            raise RuntimeError("this RayPool cannot rebuild a child: give it a `resume` function")
        return await self._start(spec, restarted=True)

    async def _start(self, spec: SpawnSpec, restarted: bool) -> Child:
        if not self._is_open:
            raise RuntimeError("this RayPool is not open: use it inside `async with` or `with`")
        if self._loop is None or (self._loop.is_closed() and not self._workers()):
            self._loop = asyncio.get_running_loop()
        if not on_loop(self._loop):
            raise RuntimeError("this RayPool serves another event loop: make one for each System")
        link = CURRENT.get()
        order = cluster.pack((spec, link.answer_format if isinstance(link, Link) else None))
        group = self._groups[self._needs.get(spec.type.name, frozenset())]
        proxy = Proxy(order, group, self._guard, resumes=self._resumes, restarted=restarted)
        self._proxies.add(proxy)
        proxy.drained.add_done_callback(lambda _: self._proxies.remove(proxy))
        while not proxy.built.done():
            try:
                await proxy.built
            except asyncio.CancelledError:  # only the worker knows whether the child has begun
                proxy.stop()
        if isinstance(built := proxy.built.get(), BaseException):
            raise built
        return Child(run_of(proxy), built)

    def __enter__(self) -> Self:
        if self._groups:
            raise RuntimeError("this RayPool has been opened before: make another")
        nodes = cluster.connect(self._address)
        for needs in {frozenset(), *self._needs.values()}:
            size = self._size or room_for(dict(needs), nodes)
            self._groups[needs] = Group(self._builders, dict(sorted(needs)), size, self._start_timeout)
        self._is_open = True
        return self

    def __exit__(self, *_: object) -> None:
        if on_loop(self._loop):
            raise RuntimeError("on its own event loop, a RayPool needs `async with`")
        self._is_open = False
        if self._loop and self._loop.is_running():
            asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        else:
            for worker in self._workers():
                worker.kill()

    async def __aenter__(self) -> Self:
        return await thread_future(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        self._is_open = False
        await (self._close() if on_loop(self._loop) else thread_future(self.__exit__))

    async def _close(self) -> None:
        proxies = list(self._proxies)
        try:
            for proxy in proxies:
                proxy.stop()
            await _wait_for_all([proxy.drained for proxy in proxies], self._grace)
        finally:
            kills = [worker.close("its pool was closed") for worker in self._workers()]
        await _wait_for_all(kills, _KILL_TIMEOUT)

    def _workers(self) -> list[RemoteWorker]:
        return [worker for group in self._groups.values() for worker in group.workers]


async def _wait_for_all(futures: Sequence[Future[None]], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for future in futures:
                await future


def _read_needs(agent_type: str, needs: Mapping[str, float]) -> _Needs:
    if not isinstance(needs, Mapping):
        raise ValueError(f'resources[{agent_type!r}] must be a mapping such as {{"GPU": 1}}, not {needs!r}')
    for name, amount in needs.items():
        if name in ("num_cpus", "num_gpus"):
            raise ValueError(f'resources[{agent_type!r}] has {name!r}: the resources are "CPU" and "GPU"')
        if not isinstance(amount, int | float) or not 0 <= amount < math.inf:
            raise ValueError(
                f"resources[{agent_type!r}][{name!r}] must be a number from 0 up, not {amount!r}"
            )
    return frozenset((name, amount) for name, amount in needs.items() if amount)
