"""Runs every contender on every case, interleaved, so that a change in the machine's pace hits them all alike."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import psutil

from outrider.engine.driver import Driver
from outrider.engine.results import Round
from outrider.engine.sampling import SamplingParams
from outrider.progress import progress
from outrider.system import children_seconds
from outrider.text.prompts import PromptLine

_WARM_UP_TOKENS = 32

PLAIN = "plain"
SPECULATIVE = "speculative"


@dataclass(frozen=True)
class Case:
    line: int
    category: str
    tokens: list[int]
    params: SamplingParams


@dataclass(frozen=True)
class Answer:
    token_ids: Sequence[int]
    rounds: int
    prefill_seconds: float
    decode_seconds: float
    logprobs: Sequence[float] = ()
    trace: Sequence[Round] = ()


Contender = Callable[[Case], Answer]
Answers = list[list[Answer]]  # by run, then by case


def race(contenders: Mapping[str, Contender], cases: Sequence[Case], runs: int) -> dict[str, Answers]:
    names = list(contenders)
    answers: dict[str, Answers] = {name: [[] for _ in range(runs)] for name in names}
    tokens = min(cases[0].params.max_tokens or _WARM_UP_TOKENS, _WARM_UP_TOKENS)
    warm_up = replace(cases[0], params=replace(cases[0].params, max_tokens=tokens))
    with progress("Measuring", len(names) * (1 + runs * len(cases))) as advance:
        for name in names:
            contenders[name](warm_up)
            advance(1)
        for run in range(runs):
            for index, case in enumerate(cases):
                first = (run + index) % len(names)
                for name in names[first:] + names[:first]:
                    answers[name][run].append(contenders[name](case))
                    advance(1)
    return answers


def our_answer(driver: Driver, case: Case, *, drafting: bool) -> Answer:
    driver.engine.scheduler.reset()  # or the prompt would be found in the prefix cache,
    driver.engine.drafter.forget()  # and the answer in what `recycle` has learned
    request = driver.request(case.tokens, case.params)
    request.hidden = not drafting
    [result] = driver.results([request])
    stats = result.stats
    return Answer(
        result.token_ids, stats.rounds, stats.prefill_seconds, stats.decode_seconds, result.logprobs, result.trace
    )


class OutsideLoad:
    """How busy other programs keep the processor. Engines suffer unequally from that, so it skews the ratios."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds = _outside_seconds()

    def cores(self) -> float:
        """The mean number of cores taken since the start. A child counts as our own once it has been waited for."""
        return max(_outside_seconds() - self._seconds, 0) / (time.perf_counter() - self._started)


def _outside_seconds() -> float:
    cpus = psutil.cpu_times(percpu=True)
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cpus))
    busy = sum(cpu.user + getattr(cpu, "nice", 0) + cpu.system for number, cpu in enumerate(cpus) if number in usable)
    own = os.times()
    return busy - (own.user + own.system + children_seconds())


# Prompts

_NOTICE = (
    "The town library will close for repairs from 3 March to 14 April. The roof over the reading room has leaked "
    "since the autumn, and the heating is forty years old. While the building is closed, a van will bring books to "
    "the market square on Tuesdays and Saturdays, between ten and two. Loans that fall due in that time are extended "
    "to the end of April, and no fines will be charged. The children's story hour moves to the school hall."
)
_FUNCTION = """\
def summarise(orders):
    totals = {}
    for o in orders:
        if o["status"] == "cancelled":
            continue
        totals[o["customer"]] = totals.get(o["customer"], 0) + o["price"] * o["quantity"]
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
"""

# From answers that a drafter can mostly copy to answers that it can hardly predict.
_BUILT_IN = {
    "editing": (
        f"Rename the variable o to order in this function, and show the whole function.\n\n{_FUNCTION}",
        f"Repeat this notice, with every Tuesday changed to Wednesday.\n\n{_NOTICE}",
    ),
    "code": (
        "Write a Python function that merges two sorted lists, with a docstring and an example.",
        "Write a C function that counts the words in a string, and explain how it works.",
    ),
    "maths": (
        "A baker makes 14 trays of 12 rolls and sells three quarters of them. How many are left? Work step by step.",
        "Solve 5x - 7 = 2x + 11, and check the answer. Show each step.",
    ),
    "explaining": (
        "Why does the sea have tides? Explain it to a twelve-year-old.",
        "What is the difference between a process and a thread?",
    ),
    "writing": (
        "Write the opening of a story about a ferry pilot who finds a locked box on deck.",
        "Write a friendly email that asks a neighbour to water the garden for a week.",
    ),
}


def built_in_prompts() -> list[PromptLine]:
    pairs = [(category, text) for category, texts in _BUILT_IN.items() for text in texts]
    return [PromptLine(number, text, None, category) for number, (category, text) in enumerate(pairs, 1)]


def first_of_each_category(lines: Iterable[PromptLine], count: int) -> list[PromptLine]:
    seen: Counter[str | None] = Counter()
    kept = []
    for line in lines:
        seen[line.category] += 1
        if seen[line.category] <= count:
            kept.append(line)
    return kept
