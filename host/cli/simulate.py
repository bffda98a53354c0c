"""`retinue simulate`."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

if TYPE_CHECKING:
    from retinue.testing import Trace

DEFAULT_SEEDS = 1000
_MAX_STATES = 5_000_000


def simulate(
    seed: Annotated[
        int | None, Option(metavar="N", help="The seed to run, or with --seeds the first.")
    ] = None,
    seeds: Annotated[
        int | None, Option(metavar="COUNT", min=1, help=f"How many to run.  [default: {DEFAULT_SEEDS}]")
    ] = None,
    trace: Annotated[bool, Option("--trace", help="Print every step of every seed.")] = False,
    crashes: Annotated[
        bool, Option("--crashes", help="Draw scenarios whose process is killed or suspended, and resumed.")
    ] = False,
    fleet: Annotated[
        bool, Option("--fleet", help="Draw scenarios of several hosts, which fail and are replaced.")
    ] = False,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Try every ordering of the small scenarios.")
    ] = False,
    mermaid: Annotated[
        Path | None,
        Option(metavar="FILE", dir_okay=False, help="Write the failure, or the last seed, as a diagram."),
    ] = None,
) -> None:
    """Check the guarantees under many orderings of messages.

    Each seed draws a scenario, its faults and an ordering. Exits 1 at the first broken rule.
    """
    from retinue.testing import Violation

    if fleet and crashes:
        raise typer.BadParameter("give either it or --crashes", param_hint="--fleet")
    kind = ["--fleet"] if fleet else ["--crashes"] if crashes else []
    with_seeds = not exhaustive or seed is not None or seeds is not None or kind
    if mermaid and not mermaid.absolute().parent.is_dir():
        raise typer.BadParameter(f"{mermaid.parent} is not a folder", param_hint="--mermaid")
    if trace and not with_seeds:
        raise typer.BadParameter("it needs --seed or --seeds beside --exhaustive", param_hint="--trace")
    first, count = seed or 0, seeds or (DEFAULT_SEEDS if seed is None else 1)
    try:
        finished = _explore_small_scenarios() if exhaustive else True
        if with_seeds:
            _draw(_run_seeds(range(first, first + count), crashes, fleet, trace), mermaid)
    except Violation as violation:
        print(violation)
        if violation.seed is not None:
            print("To see every step: retinue simulate", *kind, "--seed", violation.seed, "--trace")
        _draw(violation.trace, mermaid)
        raise typer.Exit(1) from None
    if not finished:
        raise typer.Exit(1)


def _run_seeds(seeds: range, crashes: bool, fleet: bool, print_traces: bool) -> "Trace":
    from retinue.testing.scenarios.crashed import crashed
    from retinue.testing.scenarios.generated import generated
    from retinue.testing.scenarios.served import served

    began, steps = time.process_time(), 0
    with _progress("seeds", len(seeds), hidden=print_traces) as show:
        for done, seed in enumerate(seeds, 1):
            simulation = served(seed) if fleet else crashed(seed) if crashes else generated(seed)
            try:
                simulation.run()
            finally:
                if print_traces:
                    print(f"Seed {seed}\n{simulation.trace.story()}\n")
            steps += len(simulation.trace)
            show(done)
    which = f"Seed {seeds[0]}" if len(seeds) == 1 else f"Seeds {seeds[0]} to {seeds[-1]}"
    rate = len(seeds) / max(time.process_time() - began, 1e-6)
    print(f"{which}: no rule broken in {steps:,} steps ({rate:,.0f} scenarios a second of CPU).")
    return simulation.trace


def _explore_small_scenarios() -> bool:
    from retinue.testing.scenarios.small import SMALL
    from retinue.testing.simulator.exploration import search

    finished = True
    for name, small in SMALL.items():
        with _progress(f"{name}: states", None) as show:
            try:
                found = search(small.scenario, small.latency, _MAX_STATES, show)
            except AssertionError:
                print(f"{name}:")
                raise
        ending = "finished, no rule broken" if found.finished else "NOT finished"
        print(f"{name}: {found.states:,} states, {found.orderings:,} orderings, {ending}")
        finished &= found.finished
    return finished


def _draw(trace: "Trace", path: Path | None) -> None:
    try:
        if path:
            path.write_text(trace.mermaid(), encoding="utf-8")
    except OSError as error:
        raise typer.BadParameter(f"cannot write {path}: {error.strerror}", param_hint="--mermaid") from None


@contextlib.contextmanager
def _progress(what: str, total: int | None, hidden: bool = False) -> Iterator[Callable[[int], None]]:
    """On a terminal only."""
    if hidden or not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        task = progress.add_task(what, total=total)
        yield lambda done: progress.update(task, completed=done)
