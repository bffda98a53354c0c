"""The checkers can fail: each planted fault is caught, under the right rule."""

import pytest

from retinue.testing import Violation
from retinue.testing.rules.checkers import CHECKERS
from retinue.testing.scenarios.crashed import crashed
from retinue.testing.scenarios.generated import generated

from support.planted import PLANTED
from support.planted_in_fleets import PLANTED_IN

SEEDS = range(3000)
FAULTS = PLANTED_IN | {
    name: (plant, rule, crashed if rule.startswith("durable.") else generated)
    for name, (plant, rule) in PLANTED.items()
}


@pytest.mark.sweep
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_by_generated_scenarios(name, monkeypatch):
    plant, rule, kind = FAULTS[name]
    with monkeypatch.context() as patch:
        plant(patch)
        seed = next((seed for seed in SEEDS if broken_rule(kind(seed)) == rule), None)
    assert seed is not None, f"no seed broke {rule}"
    assert broken_rule(kind(seed)) is None


def test_every_fault_can_still_be_planted():
    for plant, *_ in FAULTS.values():
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)  # it raises if what it replaces has been renamed


def test_every_rule_with_a_checker_has_a_planted_fault():
    checked = {rule for checkers in CHECKERS.values() for rule, _ in checkers}
    assert checked <= {rule for _, rule in PLANTED.values()}


def broken_rule(simulation):
    try:
        simulation.run()
    except Violation as violation:
        return violation.rule
    return None
