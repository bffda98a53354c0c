"""Retinue beside its peers on one workload, each case in a fresh process; then Retinue's own figures."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PEERS = ["autogen", "openai_agents", "pydantic_ai", "subagents_pydantic_ai", "deepagents"]
REPEATS = {1: 31, 100: 7, 1000: 3}  # timed runs in each process, by fan-out
SECONDS_PER_RUN = 60


def fan_out(python, peer, n, repeat, sleep=0):
    script = HERE / "peers" / f"peer_{peer}.py"
    command = [python, script, f"--n={n}", f"--sleep={sleep}", f"--repeat={repeat}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=SECONDS_PER_RUN * (repeat + 1))
    return json.loads(done.stdout)


def compare(peer_python, peers, rounds):
    """Rounds alternate between the contestants, so that a slow spell of the machine falls on all."""
    pythons = {"retinue": sys.executable, **dict.fromkeys(peers, peer_python)}
    costs = {peer: {n: [] for n in REPEATS} for peer in pythons}
    for _ in range(rounds):
        for n, repeat in REPEATS.items():
            for peer, python in pythons.items():
                costs[peer][n].append(fan_out(python, peer, n, repeat)["cpu_us_per_delegation"])
    medians = {peer: {n: statistics.median(each) for n, each in by_n.items()} for peer, by_n in costs.items()}
    print("| CPU µs per delegation | " + " | ".join(f"{n:,} at once" for n in REPEATS) + " |")
    print("|---|" + "---:|" * len(REPEATS))
    for peer, by_n in medians.items():
        print(f"| {peer} | " + " | ".join(f"{cost:,.0f}" for cost in by_n.values()) + " |")
    ratios = [min(medians[peer][n] for peer in peers) / medians["retinue"][n] for n in REPEATS]
    print("| fastest peer / retinue | " + " | ".join(f"{ratio:.1f}" for ratio in ratios) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="has the packages of peers/requirements.txt")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    compare(args.peer_python, args.peers, args.rounds)
    for n, repeat, sleep in ((1, 1, 1), (10_000, 3, 1), (1000, 9, 0), (100_000, 3, 0)):
        print(json.dumps(fan_out(sys.executable, "retinue", n, repeat, sleep)), flush=True)
    subprocess.run([sys.executable, HERE / "targets.py"], check=True)


if __name__ == "__main__":
    main()
