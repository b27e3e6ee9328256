"""Divides a budget between writing answers and learning from them, and says beforehand what a run will take."""

import time
from dataclasses import dataclass

import torch

from outrider.engine.sampling import SamplingParams
from outrider.errors import InputError
from outrider.machine import available_memory, format_size
from outrider.training.folder import RunState
from outrider.training.learner import Learner
from outrider.training.options import TrainingOptions
from outrider.training.teacher import TOP_TOKENS, Example, Teacher
from outrider.training.writer import stored_bytes

_PROBE_TOKENS = 96
_LONGEST_PROBE = 256  # tokens of an answer
_ANSWER_SHARE = 0.75  # a typical answer's length, relative to the longest
_PROMPT_SHARE = 0.4  # a typical prompt's length, relative to its answer's
_SAMPLING_OVERHEAD = 1.3  # of decoding in a full batch, relative to reading a prompt


@dataclass(frozen=True)
class Rates:
    """Seconds for each token of an answer."""

    writing: float
    training: float


@dataclass(frozen=True)
class Budget:
    """Of tokens or of seconds. Only with tokens is a run independent of the clock, and so reproducible."""

    tokens: int | None
    seconds: float | None
    epochs: int
    probed: Rates  # stands in until the run has timed itself

    def rates(self, state: RunState) -> Rates:
        return Rates(
            state.writing_seconds / state.written_tokens if state.written_tokens else self.probed.writing,
            state.training_seconds / state.trained_tokens if state.steps >= 3 else self.probed.training,
        )

    def tokens_to_write(self, state: RunState) -> int:
        if self.tokens is not None:
            return max(self.tokens - state.written_tokens, 0)
        rates = self.rates(state)
        owed = max(self.epochs * state.written_tokens - state.trained_tokens, 0) * rates.training
        each = max(rates.writing + self.epochs * rates.training, 1e-9)
        return max(int((self._seconds_left(state) - owed) / each), 0)

    def progress(self, state: RunState) -> float:
        """The share of the learning that is done, which the learning rate follows."""
        if self.tokens is not None:
            return state.trained_tokens / (self.epochs * max(self.tokens, state.written_tokens))
        writing = self.tokens_to_write(state) * self.rates(state).writing
        left = self._seconds_left(state) - writing
        return state.training_seconds / (state.training_seconds + left) if left > 0 else 1.0

    def spent(self, state: RunState, more_tokens: int = 0, more_seconds: float = 0) -> float:
        """The share of all the work, for a progress bar. The state may lag by a wave of answers."""
        if self.tokens is not None:
            return (state.written_tokens + more_tokens + state.trained_tokens) / ((1 + self.epochs) * self.tokens)
        return (state.seconds + more_seconds) / (self.seconds or 1)

    def _seconds_left(self, state: RunState) -> float:
        return (self.seconds or 0) - state.seconds


@dataclass(frozen=True)
class Plan:
    tokens: int
    epochs: int
    seconds: float
    memory: int
    disk: int
    parameters: int

    def __str__(self) -> str:
        return (
            f"Plan (estimates): the target writes {self.tokens:,} tokens, and a drafter of "
            f"{self.parameters / 1e6:.1f}M trained weights goes over each {self.epochs} times.\n"
            f"That takes {self.seconds / 60:.1f} minutes, {format_size(self.memory)} of memory "
            f"and {format_size(self.disk)} of disk."
        )


def probe(teacher: Teacher, learner: Learner, options: TrainingOptions, ranks: int) -> Rates:
    """Time this machine for a few seconds. `learner` is spoilt by it."""
    vocab_size, length = teacher.target.model.vocab_size, min(_PROBE_TOKENS, teacher.driver.max_context - 2)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocab_size, (length,), generator=generator)
    teacher.write([[0, 0]], [SamplingParams(max_tokens=1)])  # The first pass also has to page the weights in.
    started = time.monotonic()
    teacher.write([tokens.tolist()], [SamplingParams(max_tokens=1)])
    writing = (time.monotonic() - started) / length * (_PROMPT_SHARE + _SAMPLING_OVERHEAD)

    # Of a typical length, and with a few likely tokens at each position: a step's time depends on both.
    answer = int(_ANSWER_SHARE * min(options.recipe.answer_tokens, _LONGEST_PROBE))
    tokens = torch.randint(vocab_size, (int(answer * (1 + _PROMPT_SHARE)),), generator=generator)
    features = torch.randn(len(tokens) - 1, teacher.feature_width, generator=generator)
    top = torch.randint(vocab_size, (answer, TOP_TOKENS), generator=generator)
    example = Example(tokens, features, top, -2.0 * torch.arange(TOP_TOKENS).expand(top.shape))
    seconds = []
    threads = max(min(torch.get_num_threads(), options.recipe.batch // 2), 1)  # which take an answer each
    # The first step warms up; the other two tell an answer's cost from the optimiser's.
    for count in (threads, threads, 3 * threads):
        started = time.monotonic()
        learner.step([(0, example)] * count, answer * count, 1, 0)
        seconds.append(time.monotonic() - started)
    each = max(seconds[2] - seconds[1], seconds[2] / 4) / 2  # for as many answers as threads
    step_tokens = options.recipe.batch * options.recipe.answer_tokens * _ANSWER_SHARE
    return Rates(writing / ranks, each / (answer * threads * ranks) + max(seconds[1] - each, 0) / step_tokens)


def make_plan(teacher: Teacher, learner: Learner, options: TrainingOptions, budget: Budget, state: RunState) -> Plan:
    recipe, rates = options.recipe, budget.rates(state)
    to_write = budget.tokens_to_write(state)
    tokens = state.written_tokens + to_write
    seconds = to_write * rates.writing + max(recipe.epochs * tokens - state.trained_tokens, 0) * rates.training
    learned = 4 * sum(tensor.numel() for tensor in learner.student.parameters.values())
    frozen = sum(tensor.nbytes for tensor in learner.student.tensors.values() if not tensor.requires_grad)
    rows = int(recipe.answer_tokens * (1 + _PROMPT_SHARE))
    model, driver = teacher.target.model, teacher.driver
    page_bytes = sum(
        driver.target.backend.page_bytes(kind, n, "float16") for kind, n in teacher.target.cache.counts.items()
    )
    in_flight = driver.config.concurrency * rows * (page_bytes // 16 + 4 * teacher.feature_width)
    # Weights, gradients, optimiser state and a checkpoint being written; the embedding; and PyTorch itself.
    memory = teacher.target.weight_bytes + in_flight + 8 * learned + frozen + 4 * model.vocab_size * model.hidden_size
    memory += 500_000_000
    answers = stored_bytes(int(tokens * _PROMPT_SHARE), tokens, teacher.feature_width)
    plan = Plan(
        tokens, recipe.epochs, seconds, memory, min(answers, options.max_disk) + 6 * learned + 2 * frozen, learned // 4
    )
    if options.device == "cpu" and 4 * learned > available_memory():
        raise InputError(
            f"Training needs about {format_size(memory)} of memory, more than is free. Use a larger machine."
        )
    return plan
