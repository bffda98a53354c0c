"""Where on the timeline a moment lies."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator

from retinue.display import text
from retinue.display.recorded import Recording

_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
_TICKS = 7
_PAUSES_MARKED = 12


class Axis:
    """Counts only time in which some agent ran. The pause before a resume, which may be days, is left out."""

    def __init__(self, recording: Recording) -> None:
        self.now = recording.now
        spans = sorted(
            (span.start, self.now if span.end is None else span.end)
            for node in recording.root.walk()
            for span in node.spans
        )
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in spans or [(self.now, self.now)]:
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(max(start, end))
        lengths = (end - start for start, end in zip(self._starts, self._ends, strict=True))
        self._before = list(itertools.accumulate(lengths, initial=0.0))
        self.length = max(self._before[-1], 0.001)
        self.step = _round_step(self.length / _TICKS)

    def seconds(self, at: float) -> float:
        index = max(bisect.bisect_right(self._starts, at) - 1, 0)
        return self._before[index] + max(min(at, self._ends[index]) - self._starts[index], 0)

    def place(self, start: float, end: float | None) -> str:
        left, right = self.seconds(start), self.seconds(self.now if end is None else end)
        return f"left:{left / self.length:.2%};width:{max(right - left, 0) / self.length:.2%}"

    def ticks(self) -> Iterator[tuple[float, str]]:
        for count in range(int(self.length * 0.96 / self.step) + 1):
            at = count * self.step
            yield at / self.length, f"{at:g}s" if at < 60 else text.duration(at)

    def pauses(self) -> list[tuple[float, float]]:
        """Gives the place and the seconds of each of the longest pauses."""
        pauses = (
            (self._before[index] / self.length, self._starts[index] - self._ends[index - 1])
            for index in range(1, len(self._starts))
        )
        return heapq.nlargest(_PAUSES_MARKED, pauses, key=lambda pause: pause[1])


def _round_step(least: float) -> float:
    if least < 1:
        unit = 10.0 ** math.floor(math.log10(least))
        return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
    return next((each for each in _ROUND_SECONDS if each >= least), math.ceil(least / 3600) * 3600)
