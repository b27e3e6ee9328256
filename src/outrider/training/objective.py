"""The loss on one answer, and the acceptance that a drafter would reach on it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider.training.methods import DraftLevel, unroll
from outrider.training.options import Recipe
from outrider.training.student import Student
from outrider.training.teacher import Example

MEASURED_DEPTH = 4
_COLUMNS = 256


class RareTokens:
    """Scores an answer's rare tokens as serving does, each from where the text first holds it. There may be none.

    Serving keeps only the latest of them, which differs from this in texts of thousands of tokens.
    """

    def __init__(self, student: Student, example: Example) -> None:
        head, device = student.target_head, example.tokens.device
        first_seen: dict[int, int] = {}
        if head is not None:
            positions = (student.columns[example.tokens] < 0).nonzero()[:, 0]
            for position, token in zip(positions.tolist(), example.tokens[positions].tolist(), strict=True):
                first_seen.setdefault(token, position)
            if first_seen:
                rows = np.concatenate([head.floats(token, token + 1) for token in first_seen])
                self._rows = torch.from_numpy(rows).to(device)
        self.tokens = torch.tensor(list(first_seen), dtype=torch.long, device=device)
        self._first_seen = torch.tensor(list(first_seen.values()), dtype=torch.long, device=device)

    def widened(self, level: DraftLevel) -> Tensor:
        """The level's logits, and then those of `tokens`."""
        if level.normed is None or not len(self.tokens):
            return level.logits
        unseen = self._first_seen > level.anchors[:, None]
        with torch.autocast(unseen.device.type, enabled=False):
            logits = level.normed.float() @ self._rows.T
        return torch.cat([level.logits, logits.masked_fill(unseen, -torch.inf)], dim=1)


def loss_of(student: Student, example: Example, recipe: Recipe, generator: torch.Generator) -> Tensor | None:
    """Cross-entropy against the target's likeliest tokens, summed over the answer."""
    rare = RareTokens(student, example)
    rare_columns = torch.arange(len(rare.tokens), device=rare.tokens.device) + len(student.tokens)
    wanted = student.columns.index_put([rare.tokens], rare_columns)[example.top_tokens]
    chances = example.top_logprobs.softmax(-1)
    wanted = wanted.masked_fill(chances < recipe.least_chance, -1)
    chances = chances * (wanted >= 0)
    # The head would cost as much as the rest, so it scores only what the target considered anywhere in this answer,
    # which are the likely confusions, and a random few of the others.
    others = torch.randint(len(student.tokens), (recipe.negatives,), generator=generator).to(wanted.device)
    common = wanted[wanted < len(student.tokens)].clamp(min=0)
    columns = _filled_up(torch.cat([common, others]), len(student.tokens))
    wanted = torch.searchsorted(torch.cat([columns, rare_columns]), wanted)

    total = None
    for level in unroll(student, example, recipe.depth, columns, generator):
        rows = level.anchors + 1 + level.depth - example.prompt_length
        teacher = chances[rows]
        logprobs = rare.widened(level).float().log_softmax(-1).gather(-1, wanted[rows])
        loss = -(teacher * logprobs.masked_fill(logprobs.isneginf(), 0)).sum()  # No draft holds an unseen token.
        if level.confidence is not None:
            accepted = torch.minimum(teacher, logprobs.detach().exp()).sum(-1).clamp(max=1)
            with torch.autocast(accepted.device.type, enabled=False):
                confidence = level.confidence.float().nan_to_num()  # a diverged run is reported by its loss
                loss = loss + functional.binary_cross_entropy(confidence, accepted, reduction="sum")
        loss = loss * recipe.decay**level.depth / level.share
        total = loss if total is None else total + loss
    return total


def _filled_up(columns: Tensor, count: int) -> Tensor:
    """Each once and in order, with enough of the others to make a round number, so that the head's shapes repeat."""
    taken = torch.zeros(count, dtype=torch.bool, device=columns.device).index_fill_(0, columns, True)
    taken[(~taken).nonzero()[: -int(taken.sum()) % _COLUMNS]] = True
    return taken.nonzero()[:, 0]


@dataclass(frozen=True)
class Acceptance:
    """Counts over greedy answers, with chains of MEASURED_DEPTH."""

    tokens: int = 0
    rounds: int = 0
    first_hits: int = 0  # among first draft tokens at every position, not only where a round starts

    def __add__(self, other: "Acceptance") -> "Acceptance":
        return Acceptance(self.tokens + other.tokens, self.rounds + other.rounds, self.first_hits + other.first_hits)

    @property
    def tokens_per_round(self) -> float:
        return self.tokens / max(self.rounds, 1)

    @property
    def first_guess(self) -> float:
        return self.first_hits / max(self.tokens, 1)


@torch.no_grad()
def acceptance_of(student: Student, example: Example) -> Acceptance:
    count = example.answer_length - 1
    right = torch.zeros(count, MEASURED_DEPTH, dtype=torch.long)
    rare = RareTokens(student, example)
    tokens = torch.cat([student.tokens, rare.tokens])
    for level in unroll(student, example, MEASURED_DEPTH):
        if level.depth < MEASURED_DEPTH:
            hits = tokens[rare.widened(level).argmax(-1)] == example.tokens[level.anchors + 1 + level.depth]
            right[: len(hits), level.depth] = hits.cpu()
    accepted = right.cumprod(1).sum(1).tolist()
    anchor = rounds = 0
    while anchor < count:
        anchor += accepted[anchor] + 1
        rounds += 1
    return Acceptance(count, rounds, int(right[:, 0].sum()))
