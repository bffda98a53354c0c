"""Retinue beside its peers on the same work, each case in a fresh process; then Retinue's own figures."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from postgres import postgres

HERE = Path(__file__).parent
STREAMING = ["autogen", "openai_agents", "pydantic_ai", "deepagents"]
DURABLE = ["deepagents", "dbos"]
CODED = ["dbos", "dbos_steps"]
BARE = [*STREAMING, "subagents_pydantic_ai"]
PEERS = sorted({*BARE, *DURABLE, *CODED})
WIDE = 200  # from this fan-out on, only the two fastest peers run: the others would take minutes
LONG_MS = 8000  # a run of this much CPU has evened out the drift, and is not repeated
SECONDS_PER_PROCESS = 300


def fan_out(python, script, n, repeat, *options):
    command = [python, HERE / "peers" / f"{script}.py", f"--n={n}", f"--repeat={repeat}", *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=SECONDS_PER_PROCESS)
    return json.loads(done.stdout)


def costs_at(args, kind, peers, n, repeat, options):
    """CPU ms per child. Each peer runs once, and the fastest then takes turns with Retinue.

    So a slow spell of the machine falls on both sides of the ratio.
    """

    def cost(name):
        python = sys.executable if name == "retinue" else args.peer_python
        return fan_out(python, f"{kind}_{name}", n, repeat, *options)["cpu_us_per_delegation"] / 1000

    costs = {name: [cost(name)] for name in ("retinue", *peers)}
    fastest = min(peers, key=costs.get)
    is_long = costs[fastest][0] * n * repeat > LONG_MS
    for _ in range(args.rounds - 1):
        for name in ["retinue"] if is_long else ["retinue", fastest]:
            costs[name].append(cost(name))
    return {name: statistics.median(each) for name, each in costs.items()}


def compare(args, title, kind, peers, repeats, *options):
    """`repeats` has the timed runs of one process, by fan-out."""
    if not (peers := [peer for peer in peers if peer in args.peers]):
        return
    columns, ratios, ranked = [], [], peers
    for n, repeat in repeats.items():
        running = ranked[:2] if n >= WIDE else peers
        columns.append(costs := costs_at(args, kind, running, n, repeat, options))
        ranked = sorted(running, key=costs.get)
        ratios.append(costs[ranked[0]] / costs["retinue"])
    print(f"\n| {title}: CPU ms per child | " + " | ".join(f"{n:,} at once" for n in repeats) + " |")
    print("|---|" + "---:|" * len(repeats))
    for name in ("retinue", *peers):
        print(
            f"| {name} | "
            + " | ".join(f"{each[name]:.3g}" if name in each else "" for each in columns)
            + " |"
        )
    print("| fastest peer / retinue | " + " | ".join(f"{ratio:.1f}" for ratio in ratios) + " |")


def whole(args):
    repeats = {1: 7, 20: 1, 200: 1}
    compare(args, "The whole path", "streamed", STREAMING, repeats)
    floors = [fan_out(sys.executable, "streamed_sdk", n, repeat) for n, repeat in repeats.items()]
    figures = (f"{each['cpu_us_per_delegation'] / 1000:.3g}" for each in floors)
    print(f"| the SDK alone | {' | '.join(figures)} |")


def paced(args):
    compare(args, "The whole path, a token each 2 ms", "streamed", STREAMING[:2], {20: 1}, "--pause=0.002")


def on_files(args):
    compare(args, "Durable, on files", "durable", DURABLE, {1: 9, 100: 1})


def on_postgres(args):
    with postgres() as address:
        compare(args, "Durable, on PostgreSQL", "durable", DURABLE, {1: 9, 100: 1}, f"--postgres={address}")


def coded(args):
    compare(args, "Fan-out from code, on files", "coded", CODED, {1: 9, 100: 3})
    with postgres() as address:
        compare(
            args, "Fan-out from code, on PostgreSQL", "coded", CODED, {1: 9, 100: 3}, f"--postgres={address}"
        )


def waking(args):
    if "dbos" in args.peers:
        print("\n| Waking one of 100 sleepers, on PostgreSQL | CPU ms | ms until the model is asked |")
        print("|---|---:|---:|")
        with postgres() as address:
            for name, python in ("retinue", sys.executable), ("dbos", args.peer_python):
                figures = fan_out(python, f"waking_{name}", 100, 1, f"--postgres={address}")
                print(f"| {name} | {figures['cpu_ms']} | {figures['wait_ms']} |")


def bare(args):
    compare(args, "Bare delegation", "peer", BARE, {1: 31, 100: 3, 1000: 1})


def run_script(*command):
    subprocess.run([sys.executable, *command], cwd=HERE, check=True)


def long_conversation(args):
    run_script("long_conversation.py")


def scale(args):
    for n, repeat, sleep in ((10_000, 1, 1), (1000, 9, 0), (10_000, 3, 0)):
        print(json.dumps(fan_out(sys.executable, "peer_retinue", n, repeat, f"--sleep={sleep}")))
    for case in ("live", "live_in_host", "resume", "poll"):
        run_script("scale.py", case)
    for items in ("1000", "100000"):
        run_script("map.py", items)


def latency(args):
    run_script("targets.py")


PARTS = {
    part.__name__: part
    for part in (whole, paced, on_files, on_postgres, coded, waking, bare, long_conversation, scale, latency)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="has the packages of peers/requirements.txt")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3, help="of Retinue and the fastest peer")
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile its imports again
    sys.stdout.reconfigure(line_buffering=True)
    for name in args.parts:
        began = time.monotonic()
        PARTS[name](args)
        print(f"({name} took {time.monotonic() - began:.0f} s)\n")


if __name__ == "__main__":
    main()
