"""The races that four mailboxes open, each driven through the actor classes in its bad order."""

import pytest

from retinue.protocol import messages as m

from support.wires import BUS, CHILD, SCOPE, SIBLING, Wires

ANSWER = m.Answer("answer", "worker-1", "answer", "Blue.")
WAIT = m.Wait("wait", "worker-1")


# A stop overtakes an admission


@pytest.mark.guarantee("cancel.window")
@pytest.mark.parametrize("stop", [m.Stop(SCOPE), m.StopChild(SCOPE, CHILD)], ids=["run", "child"])
def test_a_stop_queues_behind_an_admission_that_is_still_travelling(stop):
    wires = Wires()
    wires.send("composer", m.Batch(SCOPE, 20, (wires.delegation(CHILD),)))
    wires.send("composer", stop)
    wires.run(holding=["composer>supervisor"])
    assert not wires.inbox

    wires.run()
    assert [type(each) for each in wires.heard(m.Admitted, m.StopSignal)] == [m.Admitted, m.StopSignal]


@pytest.mark.guarantee("cancel.window")
def test_a_stop_that_passes_an_admission_waiting_on_the_bus_is_remembered():
    wires = Wires(bus=True)
    wires.send("composer", m.Batch(SCOPE, 20, (wires.delegation(CHILD),)))
    wires.send("composer", m.Stop(SCOPE))
    wires.run(holding=["bus>supervisor"])
    wires.run()
    assert [type(each) for each in wires.heard(m.Admitted, m.StopSignal)] == [m.StopSignal, m.Admitted]


# A question arrives as its child ends


@pytest.mark.guarantee("question.swept")
def test_a_question_just_before_the_end_is_swept_however_late_the_broker_hears():
    wires = Wires()
    wires.start(CHILD)
    wires.ask(CHILD, "worker-1", "Which colour?")
    wires.end(CHILD, "Done.")
    wires.run(holding=["composer>broker"])
    assert wires.results(holding=["composer>broker"]) == ["Done."]

    wires.run()
    assert [resolved.action for resolved in wires.heard(m.Resolved)] == ["cancel"]
    assert wires.actors["broker"].is_empty()


@pytest.mark.guarantee("question.swept")
def test_a_question_just_after_the_end_never_opens():
    wires = Wires()
    wires.start(CHILD)
    wires.end(CHILD, "Done.")
    wires.ask(CHILD, "worker-1", "Which colour?")
    wires.run(holding=["composer>broker"])
    assert [resolved.action for resolved in wires.heard(m.Resolved)] == ["cancel"]


@pytest.mark.guarantee("question.wave")
def test_late_news_of_an_ended_childs_question_releases_no_sibling():
    wires = Wires()
    wires.start(CHILD, SIBLING)
    wires.ask(CHILD, "worker-1", "Which colour?")
    wires.end(CHILD, "First.")
    wires.run(holding=["broker>composer"])
    wires.run()
    assert not wires.heard(m.BatchDone)

    wires.end(SIBLING, "Second.")
    wires.run()
    assert wires.results() == ["First.", "Second."]


@pytest.mark.guarantee("question.wave")
def test_questions_that_are_put_together_come_in_one_wave():
    wires = Wires()
    wires.start(CHILD, SIBLING)
    wires.ask(CHILD, "worker-1", "Which colour?")
    wires.ask(SIBLING, "worker-2", "Which size?", token=51)
    wires.run(holding=["composer>broker"])
    wires.run()
    first, second = wires.results()
    assert "Which colour?" in first and "worker-2 asks:\nWhich size?" in second


# A wait parks before its batch's answer has reached the broker, or just as a question opens


@pytest.mark.guarantee("question.answer")
@pytest.mark.parametrize("calls", [(ANSWER, WAIT), (WAIT, ANSWER)], ids=["answer first", "wait first"])
def test_a_wait_is_not_released_by_the_question_that_its_own_batch_answers(calls):
    wires = Wires()
    wires.start(CHILD)
    wires.ask(CHILD, "worker-1", "Which colour?")
    wires.run()
    wires.results()

    wires.send("composer", m.Batch(SCOPE, 21, calls))
    wires.run(holding=["composer>broker"])
    wires.run()
    assert not wires.heard(m.BatchDone)

    wires.end(CHILD, "Painted blue.")
    wires.run()
    assert wires.results()[calls.index(WAIT)] == "Painted blue."


@pytest.mark.guarantee("question.blunt")
def test_a_wait_that_parks_as_a_question_opens_is_released_with_it():
    wires = Wires(bus=True)
    wires.start(CHILD, SIBLING)
    wires.send("composer", m.Batch(SCOPE, 21, (WAIT,)))
    wires.ask(SIBLING, "worker-2", "Which colour?")
    wires.run(holding=["broker>composer"])
    assert wires.heard(m.Parked)

    wires.run()
    [interim] = wires.results()
    assert interim.startswith("STATUS: interim") and "Which colour?" in interim
    assert wires.drain() == []


@pytest.mark.guarantee("question.once")
def test_a_question_fetched_for_a_wait_that_got_its_answer_meanwhile_goes_as_a_turn():
    wires = Wires(bus=True)
    wires.start(CHILD, SIBLING)
    wires.send("composer", m.Batch(SCOPE, 21, (WAIT,)))
    wires.ask(SIBLING, "worker-2", "Which colour?")
    wires.run(holding=["broker>composer"])
    wires.run(holding=["composer>broker"])
    assert isinstance(wires.channels["composer", "broker"][0], m.Carry)
    wires.end(CHILD, "Done.")
    wires.run(holding=["composer>broker"])

    wires.run()
    assert wires.results() == ["Done."]
    assert wires.drain() == ["Which colour?"]


# task_wait returns, and the loop drains, before the bus has heard of the withdrawal


@pytest.mark.guarantee("background.said-once")
@pytest.mark.parametrize("wait_is_parked", [True, False])
def test_an_answer_collected_before_the_bus_hears_of_it_makes_no_turn(wait_is_parked):
    slow = ["composer>bus"]
    wires = Wires(bus=True)
    wires.start(CHILD)
    if wait_is_parked:
        wires.send("composer", m.Batch(SCOPE, 21, (WAIT,)))
        wires.run()
    wires.end(CHILD, "Done.")
    wires.run(holding=slow)
    if not wait_is_parked:
        wires.send("composer", m.Batch(SCOPE, 21, (WAIT,)))
        wires.run(holding=slow)
    assert wires.results(holding=slow) == ["Done."]

    wires.send("bus", m.Settle(BUS, f"worker-1#{CHILD}", collected=True))
    assert wires.drain(holding=slow) == []
    wires.run()
    assert wires.actors["bus"].is_empty()


@pytest.mark.guarantee("provider.abandoned")
def test_an_answer_is_held_while_a_call_carries_it_and_becomes_a_turn_if_that_is_abandoned():
    wires = Wires(bus=True)
    wires.start(CHILD)
    wires.send("composer", m.Batch(SCOPE, 21, (WAIT,)))
    wires.run()
    wires.end(CHILD, "Done.")
    wires.run()
    assert wires.drain() == []

    wires.send("composer", m.Abandoned(SCOPE, 21))
    wires.run()
    assert wires.drain() == ["Done."]


# A question's turn is queued after its child's answer, or stays queued after the question is gone


@pytest.mark.guarantee("background.question")
def test_a_questions_turn_that_arrives_after_the_childs_answer_is_dropped():
    wires = Wires(bus=True)
    wires.start(CHILD)
    wires.ask(CHILD, "worker-1", "Which colour?")
    wires.run(holding=["broker>bus"])
    wires.end(CHILD, "Done.")
    wires.run(holding=["broker>bus", "composer>broker"])
    assert wires.channels["broker", "bus"]

    wires.run(holding=["composer>broker"])
    assert wires.drain(holding=["composer>broker"]) == ["Done."]


@pytest.mark.guarantee("background.question")
def test_a_queued_question_goes_with_its_childs_end_before_the_sweep_arrives():
    wires = Wires(bus=True)
    wires.start(CHILD)
    wires.ask(CHILD, "worker-1", "Which colour?")
    wires.run()
    wires.end(CHILD, "Done.")
    wires.run(holding=["composer>broker"])
    assert wires.drain(holding=["composer>broker"]) == ["Done."]


@pytest.mark.guarantee("background.question")
def test_an_answer_is_confirmed_only_once_the_questions_turn_is_withdrawn():
    wires = Wires(bus=True)
    wires.start(CHILD)
    wires.ask(CHILD, "worker-1", "Which colour?")
    wires.run()
    wires.send("composer", m.Batch(SCOPE, 21, (ANSWER,)))
    wires.run(holding=["broker>bus"])
    assert not wires.heard(m.BatchDone, m.Resolved)

    wires.run()
    assert [type(each) for each in wires.heard(m.BatchDone, m.Resolved)] == [m.Resolved, m.BatchDone]
    assert wires.drain() == []
