"""Retinue beside its peers on the same work, each case in a fresh process; then Retinue's own figures."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from postgres import postgres

HERE = Path(__file__).parent
STREAMING = ["autogen", "openai_agents", "pydantic_ai", "deepagents"]
DURABLE = ["deepagents", "dbos"]
BARE = [*STREAMING, "subagents_pydantic_ai"]
SECONDS_PER_PROCESS = 900


def fan_out(python, script, n, repeat, *options):
    command = [python, HERE / "peers" / f"{script}.py", f"--n={n}", f"--repeat={repeat}", *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=SECONDS_PER_PROCESS)
    return json.loads(done.stdout)


def compare(args, title, kind, peers, repeats, *options):
    """`repeats` has the timed runs of one process, by fan-out.

    Rounds alternate between the contestants, so that a slow spell of the machine falls on all.
    """
    if not (peers := [peer for peer in peers if peer in args.peers]):
        return
    pythons = {"retinue": sys.executable, **dict.fromkeys(peers, args.peer_python)}
    costs = {peer: {n: [] for n in repeats} for peer in pythons}
    for _ in range(args.rounds):
        for n, repeat in repeats.items():
            for peer, python in pythons.items():
                figures = fan_out(python, f"{kind}_{peer}", n, repeat, *options)
                costs[peer][n].append(figures["cpu_us_per_delegation"] / 1000)
    medians = {peer: {n: statistics.median(each) for n, each in by_n.items()} for peer, by_n in costs.items()}
    print(f"\n| {title}: CPU ms per child | " + " | ".join(f"{n:,} at once" for n in repeats) + " |")
    print("|---|" + "---:|" * len(repeats))
    for peer, by_n in medians.items():
        print(f"| {peer} | " + " | ".join(f"{cost:.3g}" for cost in by_n.values()) + " |")
    ratios = [min(medians[peer][n] for peer in peers) / medians["retinue"][n] for n in repeats]
    print("| fastest peer / retinue | " + " | ".join(f"{ratio:.1f}" for ratio in ratios) + " |", flush=True)


def whole(args):
    compare(args, "The whole path", "streamed", STREAMING, {1: 9, 20: 3, 200: 1})


def paced(args):
    compare(args, "The whole path, a token each 10 ms", "streamed", STREAMING, {20: 1}, "--pause=0.01")


def on_files(args):
    compare(args, "Durable, on files", "durable", DURABLE, {1: 15, 100: 3})


def on_postgres(args):
    with postgres() as address:
        compare(args, "Durable, on PostgreSQL", "durable", DURABLE, {1: 15, 100: 3}, f"--postgres={address}")


def bare(args):
    compare(args, "Bare delegation", "peer", BARE, {100: 7, 1000: 3})


def own(args):
    for n, repeat, sleep in ((1, 1, 1), (10_000, 3, 1), (1000, 9, 0), (100_000, 1, 0)):
        print(json.dumps(fan_out(sys.executable, "peer_retinue", n, repeat, f"--sleep={sleep}")), flush=True)
    for script in (["targets.py"], ["long_conversation.py"], *(["scale.py", case] for case in SCALE)):
        subprocess.run([sys.executable, *script], cwd=HERE, check=True)


SCALE = ["live", "live_in_host", "resume"]
TABLES = {table.__name__: table for table in (whole, paced, on_files, on_postgres, bare, own)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="has the packages of peers/requirements.txt")
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--peers", nargs="+", choices=sorted({*BARE, *DURABLE}), default=[*BARE, *DURABLE])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.tables:
        TABLES[name](args)


if __name__ == "__main__":
    main()
