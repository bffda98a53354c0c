"""Checkers of what outlasts a process. They remember what the models and tools did in every process."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

from retinue.protocol import RunResult
from retinue.testing.scenarios.jobs import EFFECTS, MARK, Job, Plan, Reading
from retinue.testing.simulator.loop import report

_SERIAL = re.compile(r"\(reply (\d+)\)")
_STORED_WITHIN = 0.5  # seconds


@dataclass(slots=True)
class _Reply:
    serial: int
    at: float
    may_be_lost: bool = False


class Witness:
    """Each reply costs one token. `denies` and `cap` are the options that must bind from now on."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._serial = plan, 0
        self._replies: dict[Job, list[_Reply]] = defaultdict(list)
        self._effects: set[str] = set()
        self.approved: set[str] = set()
        self.was_interrupted = self.denies = False
        self.cap: int | None = None

    def lost_unsaved(self, at: float) -> None:
        """Notes that the store was last written about then. An agent's newest reply may have missed that."""
        for replies in self._replies.values():
            if replies and replies[-1].at > at - _STORED_WITHIN:
                replies[-1].may_be_lost = True

    def replied(self, job: Job, at: float, may_be_lost: bool) -> str:
        """Gives the words by which the reply will be known again."""
        self._serial += 1
        self._replies[job].append(_Reply(self._serial, at, may_be_lost))
        return f"(reply {self._serial})"

    def spent_on(self, job: Job) -> tuple[int, int]:
        """Gives the least and the most that its tree's kept replies can have cost."""
        replies = [reply for each in job.tree() for reply in self._replies[each]]
        return sum(not reply.may_be_lost for reply in replies), len(replies)

    def check_effect(self, step: str) -> None:
        if step in self._effects:
            report("durable.effects", f"the effect of {step} happened twice")
        if self._plan.steps[step].kind == "approved" and step not in self.approved:
            report("durable.prompt", f"{step} ran, and nobody had approved it")
        if self._plan.steps[step].kind == "effect" and self.denies:
            report("durable.options", f"{step} ran, though its tool had been denied")
        self._effects.add(step)

    def check_request(self, reading: Reading) -> None:
        job, given = reading.job, self._replies[reading.job]
        kept = [int(serial) for reply in reading.replies for serial in _SERIAL.findall(reply.content)]
        paid = [each.serial for each in given if each.serial in kept or not each.may_be_lost]
        given[:] = [_Reply(serial, -math.inf) for serial in paid]
        if kept != paid:
            report("durable.paid-once", f"{job.name} has had the replies {paid}, and goes on from {kept}")
        prompt = next(each for each in self._plan.prompts if job in each.tree())
        if self.cap is not None and (spent := self.spent_on(prompt)[0]) >= self.cap:
            report("durable.budget", f"{job.name} makes a request with {spent} tokens spent of {self.cap}")
        for name, result in reading.results.items():
            step = self._plan.steps.get(name)
            is_excused = name in reading.unknown and self.was_interrupted and step and step.kind in EFFECTS
            if result.is_error and not (is_excused or (self.denies and name in reading.denied)):
                report("durable.resume", f"the call {name} of {job.name} failed: {result.content}")

    def check_result(self, job: Job, result: RunResult) -> None:
        hooks = [f"{each.name}_hooked" for each in job.tree() if self._plan.is_hooked and each is not job]
        right, marks = sorted([*job.marks(), *hooks]), sorted(MARK.findall(result.text))
        if result.reason == "budget-exhausted" and self.cap is not None:
            if (spent := self.spent_on(job)[1]) < self.cap:
                report("durable.budget", f"{job.name} was stopped with {spent} tokens spent of {self.cap}")
        elif result.outcome != "completed":
            report("durable.resume", f"{job.name} is {result.outcome}: {result.reason}, {result.detail}")
        elif marks != right:
            report("durable.same", f"the answer of {job.name} has {marks}, and should have {right}")
