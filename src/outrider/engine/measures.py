"""The planner's running measurements: what a pass costs, and what a drafter's scores are worth."""

import math
from bisect import bisect_left
from collections import deque
from statistics import median_low

from outrider.backends.draft import ROOT, Draft


class Average:
    """A mean that forgets. It starts from `prior`, which counts as `weight` observations."""

    def __init__(self, memory: float, prior: float = 0.0, weight: float = 0.0) -> None:
        self.value = prior
        self._memory = memory
        self._weight = weight

    def add(self, value: float) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (value - self.value) / self._weight


class CostCurve:
    """Seconds for a target pass, by its number of rows.

    A cost is a shape times a pace. The pace follows what slows every pass alike, such as a busy machine, so that row
    counts measured in other conditions stay comparable. A count is known once it has been measured twice, as one slow
    pass proves nothing. Until then it is estimated hopefully, so that it gets tried.
    """

    _FREE_ROWS = 8  # a usual estimate: reading the weights costs as much as this many rows
    _HOPED_ROWS = 32  # and a hopeful one, for more rows than have been measured, unless those are many already
    _STALE_AFTER = 400  # passes
    _REFIT_EVERY = 4

    def __init__(self) -> None:
        self._pace = 1.0
        self._passes = 0
        self._samples: dict[int, deque[float]] = {}
        self._seen_at: dict[int, int] = {}
        self._known: dict[int, float] = {}
        self._rows: list[int] = []
        self._shape: list[float] = []

    def age(self, rows: int) -> float:
        """Passes since that row count was last measured; infinite unless it is known."""
        rows = _rounded(rows)
        return self._passes - self._seen_at[rows] if rows in self._known else math.inf

    def samples(self, rows: int) -> int:
        return len(self._samples.get(_rounded(rows), ()))

    def __call__(self, rows: int) -> float:
        """0 while nothing is known."""
        known, shape = self._rows, self._shape
        if not known:
            return 0.0
        above = bisect_left(known, rows)
        if 0 < above < len(known):
            share = (rows - known[above - 1]) / (known[above] - known[above - 1])
            return self._pace * (shape[above - 1] + share * (shape[above] - shape[above - 1]))
        nearest = min(above, len(known) - 1)
        free = self._HOPED_ROWS if above and known[0] < self._FREE_ROWS else self._FREE_ROWS
        slope = shape[nearest] / (known[nearest] + free)
        if above > 1:  # the curve bends upwards, so its mean slope so far is a hopeful estimate too
            slope = max(slope, (shape[-1] - shape[0]) / (known[-1] - known[0]))
        return self._pace * (shape[nearest] + slope * (rows - known[nearest]))

    def record(self, rows: int, seconds: float) -> None:
        count = _rounded(rows)
        seconds = max(seconds, 1e-9) * (count + self._FREE_ROWS) / (rows + self._FREE_ROWS)
        samples = self._samples.setdefault(count, deque(maxlen=21))
        if len(samples) >= 5 and count in self._known:  # which Ctrl-C may have kept it from
            self._pace *= min(max(seconds / self._pace / self._known[count], 0.7), 1.4) ** 0.2
        samples.append(seconds / self._pace)
        self._seen_at[count] = self._passes = self._passes + 1
        if len(samples) == samples.maxlen and self._passes % self._REFIT_EVERY:
            return  # a median of so many hardly moves
        if len(samples) >= 2:
            self._known[count] = median_low(samples)
        for stale in [count for count, at in self._seen_at.items() if self._passes - at > self._STALE_AFTER]:
            del self._seen_at[stale], self._samples[stale]
            self._known.pop(stale, None)
        counts = sorted(self._known)
        shape = _rising([(self._known[count], len(self._samples[count])) for count in counts])
        self._rows, self._shape = counts, shape  # together, wherever Ctrl-C lands


def _rounded(rows: int) -> int:
    """To four significant bits, so that large counts, which seldom recur, pool their measurements."""
    spare = max(rows.bit_length() - 4, 0)
    return rows >> spare << spare


def _rising(weighted: list[tuple[float, int]]) -> list[float]:
    """More rows never cost less: neighbours that say otherwise are replaced by their weighted mean."""
    pools: list[tuple[float, int, int]] = []
    for value, weight in weighted:
        size = 1
        while pools and pools[-1][0] > value:
            other, other_weight, other_size = pools.pop()
            value = (value * weight + other * other_weight) / (weight + other_weight)
            weight, size = weight + other_weight, size + other_size
        pools.append((value, weight, size))
    return [value for value, _, size in pools for _ in range(size)]


class Calibration:
    """Turns a draft token's scores into the chance that it is accepted, given that its parent is."""

    _BINS = 10

    def __init__(self) -> None:
        self._chances = [Average(100, prior=(index + 0.5) / self._BINS, weight=4) for index in range(self._BINS)]
        self.typical = Average(100, prior=0.6, weight=4)  # that a node's best child is accepted

    def __call__(self, score: float) -> float:
        return self._bin(score).value

    def chances(self, draft: Draft) -> list[float]:
        """For each node. `recycle` calibrates its trees itself."""
        return draft.scores if draft.calibrated else list(map(self, draft.scores))

    def learn(self, draft: Draft, emitted: list[int]) -> None:
        """Score each draft token whose parent came true. That includes those that were never sent to the target."""
        node: int | None = ROOT
        for token in emitted:
            children = [child for child, parent in enumerate(draft.parents) if parent == node]
            for child in children:
                right = draft.tokens[child] == token
                self._bin(draft.scores[child]).add(right)
                if child == children[0]:
                    self.typical.add(right)
            node = next((child for child in children if draft.tokens[child] == token), None)

    def _bin(self, score: float) -> Average:
        return self._chances[min(int(score * self._BINS), self._BINS - 1)]
