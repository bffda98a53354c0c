"""Fixed seeds, what they cover, and faults injected into every handler."""

import os
import subprocess
import sys
from collections import defaultdict

import pytest

from retinue.actors import four_actors
from retinue.protocol import messages as m
from retinue.system.handle import core_of
from retinue.testing.scenarios.generated import generated
from retinue.testing.scenarios.improviser import depth_of
from retinue.testing.simulator.sabotage import HANDLER_FAULTS

from support.aimed import Aimed

SEEDS = range(1500)
HANDLERS = [(actor.address, kind) for actor in four_actors() for kind in actor.handlers]
SEEDS_FOR_EACH_HANDLER = 2

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def survey():
    """Runs the fixed seeds, and gives the seeds in which each handler ran and each thing happened."""
    seen = defaultdict(list)
    for seed in SEEDS:
        simulation = generated(seed)
        simulation.run()
        for key in dict.fromkeys(things_in(simulation)):
            seen[key].append(seed)
    return seen


def things_in(simulation):
    for _, _, receiver, what in core_of(simulation.trace):
        yield receiver, type(what)
        if isinstance(what, m.Delegate) and what.agent_id:
            yield "an agent is continued"
        elif isinstance(what, m.Batch) and any(isinstance(call, m.Halt) for call in what.calls):
            yield "an agent is stopped"
        elif isinstance(what, m.Resolved):
            yield f"a question is met with {what.action}"
        elif isinstance(what, m.Ended):
            yield f"an ending is {what.ending}"
        elif isinstance(what, m.Wedged):
            yield "a child is wedged"
        elif isinstance(what, str) and what.startswith(("injected", "a summary")):
            yield what
    for run in simulation.port.facts.runs:
        yield f"depth {depth_of(run)}"
        yield f"a run ends for {run.result.get().reason}"


def test_the_first_seeds_break_no_rule():
    for seed in range(300):
        generated(seed).run()


@pytest.mark.sweep
@pytest.mark.parametrize(
    "thing",
    [
        "depth 3",
        "an agent is continued",
        "an agent is stopped",
        "a child is wedged",
        "a summary is written",
        *(f"a question is met with {action}" for action in ("accept", "decline", "cancel")),
        *(f"an ending is {ending}" for ending in ("final", "error", "unstoppable")),
        *(f"a run ends for {reason}" for reason in ("transcript-error", "budget-exhausted", "timeout")),
        *(f"injected: it {harm}" for harm in (*HANDLER_FAULTS, "dies")),
    ],
)
def test_the_fixed_seeds_break_no_rule_and_cover(thing, survey):
    assert survey[thing]


@pytest.mark.sweep
@pytest.mark.parametrize(("actor", "kind"), HANDLERS, ids=[f"{a}-{kind.__name__}" for a, kind in HANDLERS])
def test_a_fault_or_a_death_in_any_handler_breaks_no_rule(actor, kind, survey):
    seeds = survey[actor, kind][:SEEDS_FOR_EACH_HANDLER]
    assert seeds, "no generated scenario reaches this handler"
    for seed in seeds:
        for harm in (*HANDLER_FAULTS, "dies"):
            simulation = generated(seed)
            aimed = simulation.sabotage = Aimed(actor, kind, harm, simulation.sabotage)
            simulation.run()
            assert aimed.hit


@pytest.mark.sweep
def test_a_seed_gives_the_same_trace_in_any_process():
    program = (
        "from retinue.testing.scenarios.generated import generated\n"
        "for seed in sorted(range(120), reverse={}):\n"
        "    simulation = generated(seed)\n"
        "    simulation.run()\n"
        "    print(seed, ascii(simulation.trace._core))\n"
    )

    def traces(hash_seed, backwards):
        command = [sys.executable, "-c", program.format(backwards)]
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return sorted(subprocess.check_output(command, env=environment, text=True).splitlines())

    first = traces("1", backwards=False)
    assert len(first) == 120
    assert first == traces("2", backwards=True)


@pytest.mark.parametrize(
    ("seed", "step"), [(123_610, "Wedged("), (291_037, "Purge(")], ids=["wedged", "failed scope"]
)
def test_the_checker_counts_a_lent_slot_once_though_its_lender_is_in_trouble(seed, step):
    simulation = generated(seed)
    simulation.run()
    assert any(step in str(each) for each in core_of(simulation.trace))


def test_the_checker_does_not_take_a_guessed_id_for_one_that_the_model_was_told():
    simulation = generated(690_872)
    simulation.run()
    steps = [str(each) for each in core_of(simulation.trace)]
    assert any("no agent with the id 'worker-2'" in step for step in steps)
    assert any("Admitted(" in step and "worker-2" in step for step in steps)


@pytest.mark.parametrize(
    "seed",
    [8005503, 8026630, 12321626, 32050284],
    ids=[
        "a late meddler",
        "a meddler after the last check",
        "a slot that crosses its scope's purge",
        "a slot that crosses the wedging of a lender",
    ],
)
def test_a_rare_ordering_raises_no_false_alarm(seed):
    simulation = generated(seed)
    simulation.run()
    assert simulation.core.wound_down
