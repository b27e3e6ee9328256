"""Learning from traffic: the target reads each answer once, and the drafter goes over them in memory."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, islice, takewhile, tee

from outrider.engine.sampling import SamplingParams
from outrider.training.learner import Learner
from outrider.training.options import Recipe
from outrider.training.student import Student
from outrider.training.teacher import Example, Teacher, Text

GENERAL_SHARE = 0.25  # of the answers in a step


def size_of(examples: Iterable[Example]) -> int:
    return sum(tensor.nbytes for example in examples for tensor in vars(example).values())


def read(
    teacher: Teacher, texts: Iterable[Text], room: int, go_on: Callable[[], bool], least: int = 0
) -> list[Example]:
    """The first texts, until they take `room` bytes or `go_on` fails, but `least` of them in any case."""
    return _gathered(teacher.read, texts, room, go_on, least)


def answer_again(
    teacher: Teacher, texts: Sequence[Text], recipe: Recipe, room: int, go_on: Callable[[], bool]
) -> list[Example]:
    """Sampled answers to the same prompts, within the same limits. They teach more than further passes would."""
    adapters = list(teacher.driver.config.adapters())
    longest = min(max(len(text.tokens) - text.prompt_length for text in texts), recipe.answer_tokens)

    def params(seed: int, text: Text) -> SamplingParams:
        lora = adapters[text.adapter] if text.adapter >= 0 else None
        return replace(recipe.sampling(seed), max_tokens=longest, lora=lora)

    def answer(wanted: Iterable[Text]) -> Iterator[tuple[int, Example]]:
        asked, again = tee(wanted)
        return teacher.answer((text.tokens[: text.prompt_length] for text in asked), map(params, count(), again))

    return _gathered(answer, texts, room, go_on, 0)


def _gathered(
    make: Callable[[Iterable[Text]], Iterable[tuple[int, Example]]],
    texts: Iterable[Text],
    room: int,
    go_on: Callable[[], bool],
    least: int,
) -> list[Example]:
    examples: dict[int, Example] = {}

    def is_wanted(text: Text) -> bool:
        return len(examples) < least or (room > 0 and go_on())

    for index, example in make(takewhile(is_wanted, texts)):
        examples[index] = example
        room -= size_of([example])
    return [examples[index] for index in sorted(examples)]


def fit(
    learner: Learner, own: Sequence[Example], general: Sequence[Example], recipe: Recipe, spent: Callable[[], float]
) -> None:
    """Go over `own` for the recipe's epochs, or until the share of the time that is `spent` reaches 1."""
    rng, mixed_in = random.Random(0), int(GENERAL_SHARE * recipe.batch) if general else 0
    own_turns, general_turns = _in_turns(own, rng), _in_turns(general, rng)
    steps = math.ceil(recipe.epochs * len(own) / (recipe.batch - mixed_in))
    for step in range(steps):
        if (progress := max((step + 0.5) / steps, spent())) >= 1:
            return
        batch = [*islice(own_turns, recipe.batch - mixed_in), *islice(general_turns, mixed_in)]
        seeded = [(rng.getrandbits(56), example) for example in batch]
        learner.step(seeded, sum(example.answer_length for example in batch), step + 1, progress)


@contextmanager
def keeping(student: Student, share: float) -> Iterator[None]:
    """Afterwards, only that share remains of what the block has done to the weights."""
    before = {name: tensor.detach().clone() for name, tensor in student.parameters.items()}
    yield
    for name, tensor in student.parameters.items():
        tensor.detach().lerp_(before[name], 1 - share)


def _in_turns(examples: Sequence[Example], rng: random.Random) -> Iterator[Example]:
    while examples:
        yield from rng.sample(examples, len(examples))
