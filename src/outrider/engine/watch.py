"""A mismatched drafter still gives the right text, so without a warning nobody would notice it."""

import logging

from outrider.drafters.ngram import NgramDrafter
from outrider.drafters.protocol import Draft, Drafter

_ROUNDS = 20
_MOST_HITS = 1  # a sound drafter's first guess is right about half of the time, or more


class AcceptanceWatch:
    """Judges a drafter once, by its first rounds."""

    def __init__(self, drafter: Drafter) -> None:
        self._name = drafter.name
        self._left = 0 if isinstance(drafter, NgramDrafter) else _ROUNDS  # text that never repeats is no fault
        self._hits = 0

    def stop(self) -> None:
        self._left = 0

    def record(self, draft: Draft, token: int) -> None:
        if not self._left or draft.is_only_copied(0):
            return
        self._left -= 1
        self._hits += draft.tokens[0] == token
        if not self._left and self._hits <= _MOST_HITS:
            logging.getLogger("outrider").warning(
                "The drafter %s is hardly ever accepted (%d of its first %d guesses). The text is unaffected, but no "
                "faster. Run `outrider inspect` with the same options to find out why.",
                self._name,
                self._hits,
                _ROUNDS,
            )
