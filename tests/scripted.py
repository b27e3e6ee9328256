"""Drafters that know the answers beforehand, so that a test can force any path through verification."""

import random
from collections.abc import Callable, Sequence

from outrider.backends.draft import ROOT, Draft
from outrider.drafters.protocol import Budget, Context, Drafter

# From the true next tokens, as many as the draft may be deep, to a draft. Wrong guesses are ids below 256.
Script = Callable[[list[int]], Draft]


class ScriptedDrafter(Drafter):
    """Follows `script` for each request whose text it has been taught, and guesses nothing for any other."""

    name = "scripted"

    def __init__(self, script: Script | None = None) -> None:
        self.script = script or always_right
        self._texts: list[tuple[list[int], Script | None]] = []

    def teach(self, prompt: Sequence[int], answer: Sequence[int], script: Script | None = None) -> None:
        self._texts.append(([*prompt, *answer], script))

    def propose(self, contexts: Sequence[Context], budget: Budget) -> list[Draft]:
        return [self._draft(context.tokens, depth) for context, depth in zip(contexts, budget.depths, strict=True)]

    def _draft(self, tokens: list[int], depth: int) -> Draft:
        for text, script in self._texts:
            if text[: len(tokens)] == tokens:
                return (script or self.script)(text[len(tokens) : len(tokens) + depth])
        return Draft()


def always_right(future: list[int]) -> Draft:
    return Draft.chain(future, [0.95] * len(future))


def right_for(count: int) -> Script:
    """A chain in which only guess number `count` is wrong. Those after it would be right, had it been."""
    return lambda future: always_right([_other(t) if i == count else t for i, t in enumerate(future)])


always_wrong = right_for(0)


def random_chains(seed: int) -> Script:
    rng = random.Random(seed)
    return lambda future: right_for(rng.randint(0, len(future)))(future)


def random_trees(seed: int) -> Script:
    """The true path runs for a random depth among decoys, which mostly come first and hold true tokens further down."""
    rng = random.Random(seed)

    def script(future: list[int]) -> Draft:
        draft, tip, decoys = Draft(), ROOT, []
        true_depth = rng.randint(0, len(future))
        for depth, token in enumerate(future):
            level = [(token, parent) for parent in decoys if rng.random() < 0.5]
            if depth <= true_depth:
                level += [(_other(token, offset), tip) for offset in range(1, rng.randint(2, 3))]
            if depth < true_depth:
                level.insert(rng.randint(min(1, len(level)), len(level)), (token, tip))
            nodes = {guess: draft.add(*guess, rng.random()) for guess in level}
            if depth < true_depth:
                tip = nodes.pop((token, tip))
            decoys = list(nodes.values())
        return draft

    return script


def _other(token: int, offset: int = 1) -> int:
    return (token + offset) % 256
