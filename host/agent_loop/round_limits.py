"""The limits on a run's rounds of tool calls: how many there are, and how many in a row get nowhere."""

from collections.abc import Sequence
from itertools import islice

import msgspec

from retinue.agent_loop import wording
from retinue.agent_loop.settings import LoopSettings
from retinue.protocol import Message, ToolCall
from retinue.protocol.names import STARTING, TASK_ANSWER, TASK_WAIT
from retinue.protocol.records import RunAtLimit
from retinue.tools.base import matches
from retinue.transcript.history import History

MAX_FUTILE_ROUNDS = 5  # in a row, in which it only asks for children and none starts


class RoundLimits(msgspec.Struct):
    """What one run has used of those limits.

    `repeats` counts the rounds in a row that made `last_calls`, whatever the spacing and order of keys.
    """

    rounds: int = 0
    futile: int = 0
    repeats: int = 0
    last_calls: Sequence[tuple[str, str]] = ()
    warning: str = ""  # for the model, with the results of this round

    def take_up(self, history: History, settings: LoopSettings) -> None:
        """Counts the rounds that a run had finished before a sleep or a restart."""
        run, messages = history.run, history.window.messages
        assert run is not None
        unfinished, given = bool(history.calls), len(run.opened.given_rounds)
        self.rounds = run.rounds - given - unfinished
        latest = max(0, run.rounds - max(given, run.last_deferred_round))
        replies = (at for at in reversed(range(len(messages))) if messages[at].tool_calls)
        for at in reversed(list(islice(replies, unfinished, latest))):
            calls = messages[at].tool_calls
            self._count_repeats(calls, settings.identical_call_exempt)
            self._count_futile(calls, messages[at + 1 : at + 1 + len(calls)])

    def begin(self, calls: Sequence[ToolCall], settings: LoopSettings) -> RunAtLimit | None:
        """Counts a round, and gives the limit that keeps it from running, if there is one."""
        limits = settings.limits
        self.rounds += 1
        repeats = self._count_repeats(calls, settings.identical_call_exempt)
        self.warning = wording.REPEATING if 1 < repeats == limits.max_identical_calls else ""
        if self.rounds > limits.max_rounds:
            return RunAtLimit(
                reason="max-rounds", detail=f"it used its {limits.max_rounds} rounds of tool calls"
            )
        if repeats > limits.max_identical_calls:
            detail = f"it called {self.last_calls[0][0]} with the same arguments in {repeats} rounds in a row"
        elif self.futile >= MAX_FUTILE_ROUNDS and all(call.name in STARTING for call in calls):
            detail = f"it was refused agents in {self.futile} rounds in a row"
        else:
            return None
        return RunAtLimit(reason="repeated-calls", detail=detail)

    def end(self, calls: Sequence[ToolCall], history: History) -> None:
        if history.run and history.run.last_deferred_round == history.run.rounds:
            self.last_calls = ()  # to wait for the next late result is no loop
        self._count_futile(calls, history.window.messages[-len(calls) :])

    def _count_futile(self, calls: Sequence[ToolCall], results: Sequence[Message]) -> None:
        were_refused = all(each.is_error and not each.origin for each in results)
        self.futile = self.futile + 1 if were_refused and all(call.name in STARTING for call in calls) else 0

    def _count_repeats(self, calls: Sequence[ToolCall], exempt: Sequence[str]) -> int:
        passed = {
            name for name in {call.name for call in calls} if matches(name, (TASK_WAIT, TASK_ANSWER, *exempt))
        }
        counted = [(call.name, call.arguments) for call in calls if call.name not in passed]
        if not counted:
            return 0
        self.repeats = self.repeats + 1 if _same_calls(counted, self.last_calls) else 1
        self.last_calls = counted
        return self.repeats


def _same_calls(first: Sequence[tuple[str, str]], second: Sequence[tuple[str, str]]) -> bool:
    try:
        return len(first) == len(second) and all(
            name == other_name and (text == other or msgspec.json.decode(text) == msgspec.json.decode(other))
            for (name, text), (other_name, other) in zip(first, second, strict=True)
        )
    except (msgspec.DecodeError, ValueError, RecursionError):
        return False
