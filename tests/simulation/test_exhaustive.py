"""The small scenarios under every ordering, and the races that four mailboxes open."""

import functools

import pytest

from retinue.testing import Violation, explore
from retinue.testing.scenarios.small import SMALL

from support.planted import PLANTED

# A race, the scenario that has it, and the fault that opens it again.
RACES = [
    ("a stop overtakes an admission", "cancel, foreground", "stop_overtakes_admission"),
    (
        "a question arrives as its child ends",
        "two questions",
        "question_bypasses_the_composer",
    ),
    (
        "a wait parks before its batch's answer",
        "answer and wait, foreground",
        "wait_is_ruled_on_before_its_batchs_answer",
    ),
    ("a wait parks as a question opens", "answer and wait, foreground", "question_releases_no_parked_call"),
    ("a drain overtakes a withdrawal", "settle, wait, drain", "unconfirmed_withdrawal"),
    (
        "a question's turn outlives it",
        "question against end, background",
        "question_turn_outlives_its_question",
    ),
    ("an answer is seen before it is recorded", "settle, wait, drain", "end_recorded_late"),
    ("a round starts before spend is added", "cancel, foreground", "parent_billed_late"),
]
# The late question comes after its scope has closed, so it is found among what the broker keeps.
SEEN_AS = {"question_bypasses_the_composer": "system.no-leftovers"}


def explore_small(name):
    return explore(SMALL[name].scenario, latency=SMALL[name].latency)


as_built = functools.cache(explore_small)


@pytest.mark.sweep
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", SMALL)
def test_no_ordering_breaks_a_rule(name):
    found = as_built(name)
    assert found.finished
    assert found.orderings > 1


@pytest.mark.sweep
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("race", "name", "fault"), RACES, ids=[race for race, *_ in RACES])
def test_a_race_is_closed_and_would_be_found_if_it_were_open(race, name, fault, monkeypatch):
    assert as_built(name).finished
    plant, rule = PLANTED[fault]
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        explore_small(name)
    assert caught.value.rule == SEEN_AS.get(fault, rule)
    assert caught.value.seed is None
    assert "host > composer" in caught.value.trace.story()
