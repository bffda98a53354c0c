"""Real replicas of examples/service, with each request sent to a random one."""

import collections
import contextlib
import itertools
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs

import httpx
import pytest

from retinue.stores.opening import open_store

from support.command import wait_until
from support.front_end import FrontEnd, serving
from support.model_server import ModelServer
from support.postgres import dsn, postgres  # noqa: F401

pytestmark = [pytest.mark.sweep, pytest.mark.timeout(180)]
APP = Path(__file__).parents[2] / "examples" / "service" / "app.py"
USERS = 6


class Fleet(contextlib.ExitStack):
    """It plays the load balancer, and the bank, which calls each webhook twice."""

    def __init__(self, store, threads):
        super().__init__()
        self.replicas, self.calls, self.banks = [], [], []
        self._store, self._threads, self._random = store, threads, random.Random(0)

    def add(self):
        replica = self.enter_context(serving(APP, "--store", self._store, "--port", stdout=subprocess.PIPE))
        self.replicas.append(replica)
        self.banks.append(self._threads.submit(self._bank, replica))

    def end_oldest(self, number):
        self.replicas[0].send_signal(number)
        assert self.replicas[0].wait(30) == -number
        del self.replicas[0]

    def insist(self, request):
        """As a client does whose connection breaks, or whose replica says to connect again."""
        while True:
            with contextlib.suppress(httpx.TransportError):
                if (outcome := request(self._random.choice(self.replicas).url)) is not None:
                    return outcome
            time.sleep(0.05)

    def _bank(self, replica):
        for line in replica.stdout:
            hook = line.split()[-1]

            def call(url, hook=hook):
                response = httpx.post(url + hook, trust_env=False, timeout=30)
                return response.json() if response.is_success else None

            self.calls.append((parse_qs(hook.partition("?")[2]), self.insist(call), self.insist(call)))

    def finish(self, front, *payloads):
        def run(url):
            try:
                end = front.post(url, *payloads)
            except AssertionError as error:  # uvicorn's own answer to a request that it cuts short
                assert "Internal Server Error" in str(error)
                return None
            return None if end.get("code") == "reconnect" else end

        return self.insist(run)


def shop(fleet, name, done, is_closing):
    """Has two orders refunded at a time, until the end. Gives the numbers of all."""
    front, numbers, orders = FrontEnd(name), itertools.count(1), []
    while not is_closing.is_set():
        orders += (pair := [next(numbers), next(numbers)])
        end = fleet.finish(front.write(f"Orders {pair[0]} and {pair[1]} are late"))
        while front.interrupts:
            end = fleet.finish(front, *[{"approved": True}] * 2)
        assert end.get("result") == f"Order {pair[0]} is refunded. Order {pair[1]} is refunded.", end
        done[name] += 1
    return front, orders


def live_through_a_deploy_and_a_kill(store):
    done, is_closing = collections.Counter(), threading.Event()
    with ThreadPoolExecutor(USERS + 8) as threads, Fleet(store, threads) as fleet:
        for _ in range(3):
            fleet.add()
        users = [threads.submit(shop, fleet, f"user{n}", done, is_closing) for n in range(USERS)]
        try:
            for number in [signal.SIGTERM] * 3 + [signal.SIGKILL]:
                fleet.add()
                wait_until(lambda before=done.total(): done.total() > before or any(u.done() for u in users))  # noqa: B008
                fleet.end_oldest(number)
        finally:
            is_closing.set()
        shopped = [user.result(90) for user in users]
        for front, orders in shopped:
            fleet.finish(fresh := FrontEnd(front.user))
            assert fresh.messages == front.messages
            assert len(front.said("user")) == len(front.said("assistant")) // 3 == len(orders) // 2
            assert sum(each.endswith("is refunded.") for each in front.said("tool")) == len(orders)
    for bank in fleet.banks:
        bank.result()

    keys = {(hook["conversation"][0], int(hook["order"][0]), hook["key"][0]) for hook, *_ in fleet.calls}
    wanted = [(f"{front.user}:t", order) for front, orders in shopped for order in orders]
    assert sorted(key[:2] for key in keys) == sorted(wanted)
    assert not any(first and second for _, first, second in fleet.calls)
    with contextlib.closing(open_store(str(store))) as stored:
        assert {each.state for each in stored.conversations()} == {"idle"}
        assert stored.usage().total_tokens == 750 * 4 * len(wanted)


@pytest.mark.guarantee("cancel.shutdown")
def test_three_replicas_on_one_folder_lose_and_double_nothing(tmp_path):
    live_through_a_deploy_and_a_kill(tmp_path)


@pytest.mark.postgres
@pytest.mark.guarantee("web.stream")
def test_three_replicas_on_postgresql_lose_and_double_nothing(dsn):  # noqa: F811
    live_through_a_deploy_and_a_kill(dsn)


def test_the_service_takes_its_model_from_the_environment(tmp_path):
    with ModelServer("How can I help?") as server:
        environment = os.environ | server.env | {"RETINUE_MODEL": "openai:any"}
        with serving(APP, "--store", tmp_path, "--port", env=environment) as replica:
            assert FrontEnd().write("Hello.").post(replica.url)["result"] == "How can I help?"
