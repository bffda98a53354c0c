"""Checkers of what outlasts a process. They remember what the models and tools did in every process."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from retinue.protocol import RunResult
from retinue.testing.rules.conversations import Problem
from retinue.testing.scenarios.jobs import EFFECTS, MARK, Job, Plan, Reading

_SERIAL = re.compile(r"\(reply (\d+)\)")
_STORED_WITHIN = 0.5  # seconds


@dataclass(slots=True)
class _Reply:
    serial: int
    at: float
    may_be_lost: bool = False


class Witness:
    """Each reply costs one token."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._serial = plan, 0
        self._replies: dict[Job, list[_Reply]] = defaultdict(list)
        self._effects: set[str] = set()
        self._approved: set[str] = set()
        self._interrupted = False

    def interrupted(self) -> None:
        self._interrupted = True

    def lost_unsaved(self, at: float) -> None:
        """The store was last written to at about this time. An agent's newest reply may have missed that."""
        for replies in self._replies.values():
            if replies and replies[-1].at > at - _STORED_WITHIN:
                replies[-1].may_be_lost = True

    def replied(self, job: Job, at: float) -> str:
        """The words by which the reply will be known again."""
        self._serial += 1
        self._replies[job].append(_Reply(self._serial, at))
        return f"(reply {self._serial})"

    def approved(self, step: str) -> None:
        self._approved.add(step)

    def problems_in_effect(self, step: str) -> Iterator[Problem]:
        if step in self._effects:
            yield "durable.effects", f"the effect of {step} happened twice"
        if self._plan.steps[step].kind == "approved" and step not in self._approved:
            yield "durable.prompt", f"{step} ran, and nobody had approved it"
        self._effects.add(step)

    def problems_in_request(self, reading: Reading) -> Iterator[Problem]:
        job, given = reading.job, self._replies[reading.job]
        kept = [int(serial) for reply in reading.replies for serial in _SERIAL.findall(reply.content)]
        if given and given[-1].may_be_lost and given[-1].serial not in kept:
            given.pop()
        if kept != (paid := [reply.serial for reply in given]):
            yield "durable.paid-once", f"{job.name} has had the replies {paid}, and goes on from {kept}"
        for name, result in reading.results.items():
            step = self._plan.steps.get(name)
            is_excused = name in reading.unknown and self._interrupted and step and step.kind in EFFECTS
            if result.is_error and not is_excused:
                yield "durable.resume", f"the call {name} of {job.name} failed: {result.content}"

    def problems_in_result(self, job: Job, result: RunResult, hooked: bool, billed: int) -> Iterator[Problem]:
        """`billed` is the sum over all the results of its run, the suspended ones included."""
        hooks = [f"{each.name}_hooked" for each in job.tree() if hooked and each is not job]
        right, marks = sorted([*job.marks(), *hooks]), sorted(MARK.findall(result.text))
        if result.outcome != "completed":
            yield "durable.resume", f"{job.name} is {result.outcome}: {result.reason}, {result.detail}"
        elif marks != right:
            yield "durable.same", f"the answer of {job.name} has {marks}, and should have {right}"
        used = sum(len(self._replies[each]) for each in job.tree())
        if billed != used:
            yield "durable.spend", f"{job.name} was billed {billed} tokens for {used} spent"
