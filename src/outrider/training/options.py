"""What a user asks of a training run. Imports no PyTorch, so that it can be checked without."""

from dataclasses import dataclass, field
from pathlib import Path

from outrider.engine.config import EngineConfig, one_of, real, whole
from outrider.engine.sampling import SamplingParams
from outrider.errors import InputError

METHODS = ("eagle3", "peagle", "dflash", "dspark")


@dataclass(frozen=True)
class Recipe:
    """docs/training.md has the findings behind the defaults."""

    # The target's answers
    answer_tokens: int = 256
    temperature: float = 0.6
    held_out: int = 32  # prompts

    # The network
    layers: int = 1
    mlp_ratio: float = 1.0
    vocabulary_share: float = 1 / 3
    block_size: int = 5
    markov_rank: int = 64

    # The loss
    depth: int = 3  # draft tokens that an EAGLE head is unrolled for
    decay: float = 0.8  # on the weight of each further draft token
    least_chance: float = 0.003  # under which the target's tokens are neither sampled nor learned
    negatives: int = 256  # random tokens that the head scores beside those that the target considered

    # The optimiser
    epochs: int = 2
    batch: int = 8  # answers
    learning_rate: float = 3e-3
    muon_block: int = 192  # rows
    momentum: float = 0.9
    warm_up: float = 0.03
    cool_down: float = 0.7

    def sampling(self, seed: int) -> SamplingParams:
        """For an answer to learn from, whatever the model's own defaults."""
        return SamplingParams(
            max_tokens=self.answer_tokens,
            min_tokens=2,
            temperature=self.temperature,
            top_k=0,
            top_p=1,
            min_p=self.least_chance,
            repetition_penalty=1,
            seed=seed,
        )


@dataclass(frozen=True)
class TrainingOptions:
    target: EngineConfig
    output: Path
    method: str | None = None  # by default that of `init`, or else eagle3
    minutes: float | None = None
    tokens: int | None = None  # that the target writes
    prompts: Path | None = None
    init: str | None = None
    max_disk: int = 8_000_000_000
    seed: int = 0
    compact: bool = False
    device: str = "cpu"
    recipe: Recipe = field(default_factory=Recipe)

    def __post_init__(self) -> None:
        if self.method is not None:
            one_of("--method", self.method, METHODS)
        if (self.minutes is None) == (self.tokens is None):
            raise InputError("Give one budget: either --minutes or --tokens.")
        if self.minutes is not None:
            real("--minutes", self.minutes, 0, 1e6, above=True)
        if self.tokens is not None:
            whole("--tokens", self.tokens, 1, 10**13)
        whole("--seed", self.seed, 0, 2**31 - 1)
        whole("--epochs", self.recipe.epochs, 1, 1000)
        whole("--batch-size", self.recipe.batch, 1, 4096)
        whole("--layers", self.recipe.layers, 1, 16)
        whole("--answer-tokens", self.recipe.answer_tokens, 8, 32768)
        real("--learning-rate", self.recipe.learning_rate, 0, 1e30, above=True)
