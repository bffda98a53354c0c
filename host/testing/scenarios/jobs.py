"""A tree of jobs drawn from a seed, and a model that works through it by reading nothing but its messages.

Each step gives a mark, such as `#s4`, and a job's answer is all the marks that its agent has read. So the
right answer is known beforehand, and a step that is lost or heard twice changes it.
"""

import itertools
import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from retinue.agent_loop.wording import NOT_RUN_YET, SET_ASIDE
from retinue.protocol import Message, ToolCall
from retinue.tools.wording import denied_by_rule
from retinue.transcript.wording import OUTCOME_UNKNOWN

Style = Literal["agent", "task", "background task"]
Kind = Literal["effect", "approved", "look", "ask_parent", "hold", "start", "continue", "note"]

EFFECTS = ("effect", "approved")
MARK = re.compile(r"#(\w+)")
_BRIEF = re.compile(r"\[job (\w+)\]")
_QUESTION = re.compile(r"\[question (\w+) of (worker-\d+)\]")
_AGENT_ID = re.compile(r"worker-\d+")
_DENIED = denied_by_rule("effect")
_MAX_DEPTH = 3


@dataclass(slots=True, eq=False)
class Step:
    """One thing that a job's agent does.

    `name` begins its call's id. `job` is the one that it hands out, and `to` the start of its agent.
    """

    name: str
    kind: Kind
    job: "Job | None" = None
    to: "Step | None" = None
    background: bool = False


@dataclass(slots=True, eq=False)
class Job:
    """One that `waits` calls `task_wait` for its background children, and another ends its turn."""

    name: str
    waits: bool
    rounds: list[list[Step]] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        return [step for steps in self.rounds for step in steps]

    @property
    def brief(self) -> str:
        return f"[job {self.name}]"

    def tree(self) -> Iterator["Job"]:
        yield self
        for step in self.steps:
            yield from step.job.tree() if step.job else ()

    def marks(self) -> list[str]:
        """Lists the marks of its right answer. The mark of `hold` comes in the parent's note."""
        steps = (step for job in self.tree() for step in job.steps if not (step.job or step.to))
        return sorted([*(job.name for job in self.tree()), *(step.name for step in steps)])


class Plan:
    """The jobs of one seed. `prompts` are the root's, one for each run or conversation."""

    def __init__(self, choose: random.Random) -> None:
        self._choose, self._number = choose, itertools.count(1).__next__
        self._children_left = choose.choice((1, 2, 3, 4, 6))
        styles: tuple[Style, ...] = ("agent", "agent", "task", "background task")
        self.style = choose.choice(styles)
        self.prompts = [self._job(0) for _ in range(choose.choice((1, 1, 2)))]
        self.jobs = {job.name: job for prompt in self.prompts for job in prompt.tree()}
        self.steps = {step.name: step for job in self.jobs.values() for step in job.steps}
        self.is_hooked = choose.random() < 0.4
        # A child that holds still for a note would keep the slot from a sibling that the note waits for.
        holds_still = any(step.kind == "hold" for step in self.steps.values())
        self.max_live = 20 if holds_still else choose.choice((1, 2, 20))

    def _job(self, depth: int) -> Job:
        choose = self._choose
        job = Job(f"j{self._number()}", waits=choose.random() < 0.4)
        for _ in range(choose.choice((0, 1, 1, 2) if depth else (1, 2, 3))):
            steps = [self._step(depth) for _ in range(choose.choice((1, 1, 2, 3)))]
            job.rounds.append(steps)
            starts = [step for step in steps if step.job and self.style == "agent"]
            if starts and choose.random() < 0.5:
                job.rounds.append([self._message(choose.choice(starts), depth)])
        return job

    def _step(self, depth: int) -> Step:
        choose, name = self._choose, f"s{self._number()}"
        if self._children_left and depth < _MAX_DEPTH and choose.random() < 0.55:
            self._children_left -= 1
            background = choose.random() < 0.5 if self.style == "agent" else self.style != "task"
            return Step(name, "start", self._job(depth + 1), background=background)
        kinds: list[Kind] = ["effect", "effect", "approved", "look"]
        return Step(name, "ask_parent" if depth and choose.random() < 0.4 else choose.choice(kinds))

    def _message(self, start: Step, depth: int) -> Step:
        """Plans a message. A child that is to get a note holds still until then, so it cannot have ended."""
        assert start.job is not None
        name = f"s{self._number()}"
        if not start.background:
            return Step(name, "continue", self._job(depth + 1), start, background=True)
        start.job.rounds.insert(0, [Step(f"{name}_read", "hold")])
        return Step(name, "note", to=start)


class Reading:
    """What an agent's messages say of its newest job."""

    def __init__(self, plan: Plan, messages: Sequence[Message]) -> None:
        start, name = max(
            (index, found[1])
            for index, message in enumerate(messages)
            if message.role == "user" and not message.origin and (found := _BRIEF.search(message.content))
        )
        self._plan, self.job, self._length = plan, plan.jobs[name], len(messages)
        self.replies = [each for each in messages[start:] if each.role == "assistant"]
        self.heard = [each for each in messages[start:] if each.role != "assistant"]
        self.results = {
            step_of(each.tool_call_id): each
            for each in self.heard
            if each.tool_call_id and each.content != NOT_RUN_YET
        }
        self._aside = [name for name, each in self.results.items() if each.content == SET_ASIDE]
        for each in self.heard:
            if each.origin and each.origin.kind == "outcome":
                self.results[step_of(each.origin.call_id or "")] = each
        ends = (each.origin for each in self.heard if each.origin and each.origin.kind == "subagent")
        self._ended = [step_of(origin.call_id or "") for origin in ends]
        self.unknown = [name for name, each in self.results.items() if each.content.endswith(OUTCOME_UNKNOWN)]
        self.denied = [name for name, each in self.results.items() if each.content.endswith(_DENIED)]
        self._marks = [mark for each in self.heard for mark in MARK.findall(each.content)]
        self._marks += self.unknown + self.denied

    def next_move(self, agent_id: str | None) -> str | list[ToolCall]:
        asked = dict(found for each in self.heard for found in _QUESTION.findall(each.content))
        if unanswered := [name for name in asked if f"answer_{name}" not in self.results]:
            return [
                self._call(f"answer_{name}", "task_answer", {"agent-id": asked[name], "answer": f"#{name}"})
                for name in unanswered
            ]
        started = [step for step in self.job.steps if step.job and step.name in self.results]
        unheard = [step for step in started if step.name not in self._ended]
        if in_foreground := [step for step in unheard if not step.background]:
            return self._waits(in_foreground)
        for steps in self.job.rounds:
            if left := [step for step in steps if step.name not in self.results]:
                return [self._call_for(step, agent_id) for step in left]
        if unheard:
            return self._waits(unheard) if self.job.waits else "I wait."
        if any(name not in self._marks for name in self._aside):
            return "I wait."
        return " ".join(f"#{mark}" for mark in (self.job.name, *self._marks))

    def _waits(self, steps: list[Step]) -> list[ToolCall]:
        return [
            self._call(f"wait_{step.name}", "task_wait", {"agent-id": self._agent_of(step)}) for step in steps
        ]

    def _agent_of(self, step: Step) -> str:
        found = _AGENT_ID.search(self.results[(step.to or step).name].content)
        return found[0] if found else "nobody"

    def _call_for(self, step: Step, agent_id: str | None) -> ToolCall:
        arguments: dict[str, Any]
        if step.to:
            message = step.job.brief if step.job else f"#{step.name}_read"
            tool, arguments = "send_message", {"to": self._agent_of(step), "message": message}
        elif step.job and self._plan.style == "agent":
            tool, arguments = "agent", {"subagent_type": "worker", "prompt": step.job.brief}
            arguments |= {"description": "job", "run_in_background": step.background}
        elif step.job:
            tool, arguments = "task", {"agent-type": "worker", "prompt": step.job.brief}
        elif step.kind == "ask_parent":
            tool, arguments = step.kind, {"question": f"[question {step.name} of {agent_id}]"}
        else:
            tool, arguments = step.kind, {}
        return self._call(step.name, tool, arguments)

    def _call(self, name: str, tool: str, arguments: dict[str, Any]) -> ToolCall:
        return ToolCall(f"{name}-{self._length}", tool, json.dumps(arguments))


def step_of(call_id: str) -> str:
    """Gives a call's step. A call that never ran is made again, under a new id."""
    return call_id.partition("-")[0]
