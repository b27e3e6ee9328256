"""Bets on the text repeating itself: finds its end earlier in the prompt or output, and proposes what came next."""

from bisect import bisect_left
from collections.abc import Sequence
from copy import copy

from outrider.backends.draft import Draft
from outrider.drafters.protocol import Budget, Context, Drafter

_KEY_SIZES = (4, 2, 1)  # longest first
_CANDIDATES = 8  # latest occurrences of a key that are compared
_LONGEST_MATCH = 24
_SURE_MATCH = 3
_COPY = 5  # a match this long is likely to be taken up again after a small change,
_SMALL_CHANGE = 8  # of up to this many tokens,
_RESUMED_BONUS = 3  # and a match that does so counts as longer by this many


class _Index:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], list[int]] = {}  # the positions that come right after each n-gram
        self._size = 1
        self._best = 0, 0

    def best_match(self, tokens: list[int]) -> tuple[int, int]:
        """The length of the best earlier match for the end of `tokens`, and the position after it."""
        if len(tokens) > self._size:
            self.extend(tokens)
            self._best = _longest(tokens, self.followers(tokens), tokens)
            if self._best[0] < _SMALL_CHANGE + _RESUMED_BONUS:
                self._best = max(self._resumed(tokens), self._best, key=lambda match: match[0])
        return self._best

    def _resumed(self, tokens: list[int]) -> tuple[int, int]:
        """The match just past where a copy broke off, as at a renamed word or a changed indentation."""
        for gap in range(1, min(_SMALL_CHANGE, len(tokens) - _COPY) + 1):
            found = self._followers[tuple(tokens[-gap - _KEY_SIZES[0] : -gap])]
            if len(found) == 1:  # only this very place
                continue
            before = tokens[-gap - _COPY : -gap]
            run, broke = _longest(tokens, found[: bisect_left(found, len(tokens) - gap)], before)
            if run >= _COPY and tokens[broke] != tokens[-gap]:
                places = range(broke, min(broke + gap + _SMALL_CHANGE, len(tokens)))
                length, _, at = max((_match_length(tokens, at, tokens), -abs(at - broke - gap), at) for at in places)
                return (length + _RESUMED_BONUS, at) if length else (0, 0)
        return 0, 0

    def extend(self, source: list[int]) -> None:
        for position in range(self._size, len(source)):
            for size in _KEY_SIZES:
                if size <= position:
                    self._followers.setdefault(tuple(source[position - size : position]), []).append(position)
        self._size = len(source)

    def followers(self, tokens: list[int]) -> list[int]:
        """Ascending, for the longest key at the end of `tokens` that has any."""
        return next(filter(None, (self._followers.get(tuple(tokens[-size:])) for size in _KEY_SIZES)), [])


def _longest(source: list[int], positions: list[int], tokens: list[int]) -> tuple[int, int]:
    return max(((_match_length(source, at, tokens), at) for at in positions[-_CANDIDATES:]), default=(0, 0))


def _match_length(source: list[int], position: int, tokens: list[int]) -> int:
    length, most = 0, min(position, len(tokens), _LONGEST_MATCH)
    while length < most and source[position - length - 1] == tokens[-length - 1]:
        length += 1
    return length


def _continuing(length: int, tokens: Sequence[int]) -> Draft:
    """The longer a match has held, the likelier it goes on."""
    return Draft.chain(tokens, [(length + i - 0.5) / (length + i + 2) for i in range(len(tokens))])


class Prediction:
    """Follows an answer through the text that its caller expects it to be, and finds the place again after a change."""

    def __init__(self, prompt: Sequence[int], expected: Sequence[int]) -> None:
        self._source = [*prompt[-_SURE_MATCH:], *expected]
        self._index = _Index()
        self._index.extend(self._source)
        self._position = len(self._source) - len(expected)  # just past the last long match
        self._match = 0, 0

    def copy(self) -> "Prediction":
        """For another answer. The index is shared."""
        return copy(self)

    def locate(self, tokens: list[int]) -> bool:
        """Whether the end of `tokens` matches well enough to outdo a drafter."""
        found = self._index.followers(tokens)
        near = bisect_left(found, self._position)
        # Of equal matches, the first from the last known place on.
        places = found[near : near + _CANDIDATES] + found[max(near - _CANDIDATES, 0) : near]
        matches = [(_match_length(self._source, position, tokens), position) for position in places]
        self._match = length, position = max(matches, key=lambda match: match[0], default=(0, 0))
        if length >= 2 * _SURE_MATCH:
            self._position = position
        return length >= _SURE_MATCH

    def draft(self, depth: int) -> Draft:
        length, position = self._match
        return _continuing(length, self._source[position : position + depth])


class NgramDrafter(Drafter):
    name = "ngram"

    def __init__(self) -> None:
        self._indexes: dict[Context, _Index] = {}

    def propose(self, contexts: Sequence[Context], budget: Budget) -> list[Draft]:
        return [self._draft(context, depth) for context, depth in zip(contexts, budget.depths, strict=True)]

    def _draft(self, context: Context, depth: int) -> Draft:
        if context not in self._indexes:
            self._indexes[context] = _Index()
        length, position = self._indexes[context].best_match(context.tokens)
        if not length:
            return Draft()
        # A match that runs into the end of the text is a loop, so the draft goes round it again.
        period = context.tokens[position : position + depth]
        return _continuing(length, [period[i % len(period)] for i in range(depth)])

    def stop(self, context: Context) -> None:
        self._indexes.pop(context, None)

    def reset(self) -> None:
        self._indexes.clear()
