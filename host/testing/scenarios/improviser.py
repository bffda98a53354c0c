"""Agents whose every move is drawn from a seed."""

import asyncio
import contextlib
import random
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from retinue.backends.base import Backend, BackendError
from retinue.protocol import Message, Reply, Request, ToolCall, ToolResult, ToolSpec
from retinue.runs.run import Run
from retinue.system.system import System
from retinue.testing.scenarios.parts import Narrow, pause, this_run
from retinue.testing.scenarios.shown import split_at_unread
from retinue.testing.scenarios.stage import ONE_TOKEN, Stage

MAX_DEPTH = 3
GRACE = 30.0
SCHEMA = {"type": "object", "properties": {"way": {"type": "string"}}, "required": ["way"]}

_AGENT_ID = re.compile(r"\b(?:worker|general-purpose)-\d+")
_ASKER = re.compile(r"(?:^- |Your agent |^)((?:worker|general-purpose)-\d+)(?::| asks)", re.MULTILINE)
_DELAYS = (1.0, GRACE / 2, GRACE, GRACE, GRACE + 1)  # some end just as a grace does


@dataclass(slots=True)
class Mind:
    """What one run's model remembers."""

    moves_left: int
    children: list[str] = field(default_factory=list)
    askers: list[str] = field(default_factory=list)


class Improviser(Stage):
    """The model and the tools of every agent in a scenario. `faults` names what may go wrong in it."""

    dialect: str

    def __init__(self, system: System, choose: random.Random, faults: Sequence[str]) -> None:
        super().__init__(system)
        self.choose, self._faults = choose, faults
        self.sent: dict[str, tuple[str, str]] = {}  # a call of `send_message`: its recipient and its text
        self._children_left = choose.choice((4, 6) if "never drains" in faults else (1, 2, 2, 3, 4, 6))
        self._curiosity = choose.choice((0.0, 0.4, 0.8))
        self._minds: dict[Run, Mind] = {}
        self._room = choose.choice((2500, 4000, 6000)) if "small window" in faults else None

    def happens(self, fault: str, chance: float) -> bool:
        return fault in self._faults and self.choose.random() < chance

    async def pause(self, name: str) -> None:
        await pause(self.choose, name, _DELAYS)

    async def resist(self) -> None:
        """Goes on for up to three graces, whatever cancels come."""
        loop = asyncio.get_running_loop()
        until = loop.time() + GRACE * self.choose.choice((0.5, 1, 1, 2, 3))
        while loop.time() < until:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(until - loop.time())

    def padded(self, text: str) -> str:
        """Makes a text long enough to fill a small window, if there is one."""
        lengths = (0, 100, 100, 200, 400, 1500, 4000) if self._room else (0,)
        return text + " word" * self.choose.choice(lengths)

    # As a model

    def _backend(self, reply: Callable[[Request], Awaitable[Reply]]) -> Backend:
        if self._room is None:
            return super()._backend(reply)
        return Narrow(reply, self._summarise, self._room, is_told=self.choose.random() < 0.5)

    async def _summarise(self) -> Reply:
        """Gives the worst that is still a summary: it names nothing."""
        await self.pause("a summary is written")
        if self.happens("summary fails", 0.6):
            raise BackendError("on purpose", kind=self.choose.choice(("permanent", "overflow")))
        self.count_token(this_run())
        return Reply(
            "" if self.happens("summary fails", 0.5) else self.padded("So far, so good."), (), ONE_TOKEN
        )

    async def script(self, run: Run, messages: Sequence[Message]) -> str | list[ToolCall]:
        choose, depth = self.choose, depth_of(run)
        is_new = run not in self._minds
        if is_new:
            self._minds[run] = Mind(choose.randint(1, 4) if depth == 0 else choose.choice((0, 1, 1, 2, 3)))
        mind = self._minds[run]
        self._read(mind, messages if is_new else split_at_unread(messages)[1])
        await self.pause(f"the model of {run.agent_id or run.id} replies")
        if depth and self.happens("model fails", 0.15):
            raise RuntimeError("on purpose")
        calls = self._answers(mind)
        if mind.moves_left > 0:
            mind.moves_left -= 1
            for _ in range(choose.choice((1, 1, 2, 3))):
                calls += self._move(mind, depth)
            choose.shuffle(calls)
        return calls or self.padded(f"answer {self.number()}")

    def _read(self, mind: Mind, messages: Sequence[Message]) -> None:
        for message in messages:
            if message.role in ("user", "tool") and not message.content.startswith("{"):
                mind.children += _AGENT_ID.findall(message.content)
                mind.askers += _ASKER.findall(message.content)

    def _answers(self, mind: Mind) -> list[ToolCall]:
        choose, calls = self.choose, []
        askers, mind.askers = dict.fromkeys(mind.askers), []
        for asker in askers:
            draw = choose.random()
            if draw < 0.2:
                continue
            if draw < 0.3:
                calls.append(self.call("task_answer", {"agent-id": asker, "decline": True, "reason": "no"}))
            elif draw < 0.45 and self.dialect == "agent":
                calls.append(self._send(asker))
            elif draw < 0.45:
                calls.append(self.call("task_answer", {"agent-id": asker, "fields": {"way": f"for {asker}"}}))
            else:
                calls.append(self.answer(asker))
            if choose.random() < 0.6:
                calls.insert(choose.randint(0, len(calls)), self.wait(asker))
        return calls

    def _move(self, mind: Mind, depth: int) -> list[ToolCall]:
        choose = self.choose
        if self.happens("misuse", 0.2):
            return [self._misuse(mind)]
        if depth and choose.random() < self._curiosity:
            return [self.call("ask", {"n": self.number()})]
        if mind.children and choose.random() < 0.6:
            child = choose.choice(mind.children)
            draw = choose.random() if self.dialect == "agent" else 1
            if draw < 0.45:
                return [self._send(child)]
            return [self.call("task_stop", {"agent-id": child}) if draw < 0.75 else self.wait(child)]
        if self._children_left > 0 and depth < MAX_DEPTH and (depth == 0 or choose.random() < 0.8):
            self._children_left -= 1
            return [self._start()]
        return [self.call("work", {"n": self.padded(str(self.number()))})] if choose.random() < 0.4 else []

    def _start(self) -> ToolCall:
        prompt = f"job {self.choose.randrange(3)}"
        if self.dialect == "task":
            return self.task(prompt)
        background = self.choose.random() < 0.6
        return self.call("agent", {"description": "job", "prompt": prompt, "run_in_background": background})

    def _send(self, agent_id: str) -> ToolCall:
        text = f"[message {self.number()} for {agent_id}]"
        call = self.call("send_message", {"to": agent_id, "message": text})
        self.sent[call.id] = agent_id, text
        return call

    def _misuse(self, mind: Mind) -> ToolCall:
        kind = "worker" if self.dialect == "task" else "general-purpose"
        someone = self.choose.choice([*mind.children, f"{kind}-1", f"{kind}-2"])
        mistakes = (
            self.wait(someone),
            self.answer(someone),
            self.call("task_answer", {"agent-id": someone, "fields": {"way": 1}}),
            self.call("task_answer", {"agent-id": someone}),
            self.call(self.dialect, {"prompt": "cut off", "in the": "middle"}),
            ToolCall("", self.dialect, '{"prompt": '),
            self.call("no_such_tool", {}),
        )
        return self.choose.choice(mistakes)

    # As a provider

    async def tools_for_llm(self) -> list[ToolSpec]:
        return [ToolSpec("ask", "Ask the parent.", {}), ToolSpec("work", "Do some work.", {})]

    async def execute_tool_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        tools = {"ask": self._ask, "work": self._work}
        return [ToolResult(call.id, await tools[call.name](this_run())) for call in calls]

    async def _ask(self, run: Run) -> str:
        return await self.ask(run, SCHEMA if self.choose.random() < 0.15 else None)

    async def _work(self, run: Run) -> str:
        if self.happens("never drains", 0.6):
            await self.resist()
        await self.pause(f"a tool of {run.agent_id or run.id} ends")
        return self.padded(f"worked {self.number()}")

    # As another framework's agent

    async def foreign(self, run: Run) -> str:
        """It may ask twice at once, or not wait for the answer, or not stop."""
        self.spend(run)
        asked = [
            asyncio.ensure_future(self._ask(run)) for _ in range(2) if self.choose.random() < self._curiosity
        ]
        if self.happens("will not stop", 0.7):
            await self.resist()
        if asked and self.choose.random() < 0.6:
            await asyncio.wait(asked)
        if asked and self.choose.random() < 0.5:
            await asyncio.sleep(0)  # its end follows hard on its question
        else:
            await self.pause(f"{run.agent_id} ends")
        self.spend(run)
        return self.padded(f"answer {self.number()}")


def depth_of(run: Run) -> int:
    return depth_of(run.parent) + 1 if run.parent else 0
