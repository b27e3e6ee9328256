"""Times drafters against each other on held-out prompts, through the engine as it serves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import thread_time

import numpy as np

from outrider.drafters.recycle.drafter import RecycleDrafter
from outrider.drafters.traffic import FEWEST_HELD_OUT, Exchange
from outrider.engine.driver import Driver
from outrider.engine.sampling import SamplingParams
from outrider.training.teacher import Example

_MOST_PROMPTS = 24
LONGEST_ANSWER = 128  # tokens
_LEAST_SPEED_UP = 1.03
_DOUBT = 2  # standard errors


@dataclass
class Contender:
    driver: Driver
    seconds: list[float] = field(default_factory=list)  # of decoding, for each prompt
    prefill_seconds: float = 0.0
    tokens: int = 0
    rounds: int = 0

    @property
    def tokens_per_round(self) -> float:
        return self.tokens / max(self.rounds, 1)

    def speed_up(self, other: "Contender") -> float:
        return sum(other.seconds) / max(sum(self.seconds), 1e-9)  # Windows counts in steps of 16 ms.

    def beats(self, other: "Contender") -> bool:
        """By a margin that neither chance nor the drafter's own reading of the prompts takes away."""
        ratio, count = self.speed_up(other), len(self.seconds)
        spread = sum((theirs - ratio * ours) ** 2 for ours, theirs in zip(self.seconds, other.seconds, strict=True))
        error = math.sqrt(spread * count / (count - 1)) / max(sum(self.seconds), 1e-9)
        in_all = sum(self.seconds) + self.prefill_seconds < sum(other.seconds) + other.prefill_seconds
        return ratio >= _LEAST_SPEED_UP and ratio - _DOUBT * error > 1 and in_all


def rehearse(driver: Driver, examples: Sequence[Example]) -> None:
    """In use `recycle` knows the earlier traffic. Its journal would not do here, as that has the held-out answers."""
    if isinstance(drafter := driver.engine.drafter, RecycleDrafter):
        for example in examples:
            context = driver.request(example.tokens.tolist(), SamplingParams(max_tokens=1, temperature=0)).context
            drafter.rehearse(context, example.top_logprobs.numpy(), np.asarray(example.top_tokens))


def compare(
    drivers: Sequence[Driver], warm_up: Exchange, held_out: Sequence[Exchange], go_on: Callable[[], bool]
) -> list[Contender]:
    """Until `go_on` fails, but on the fewest prompts at least."""
    race([Contender(driver) for driver in drivers], warm_up)  # from which the planners learn their costs
    contenders = [Contender(driver) for driver in drivers]
    for number, exchange in enumerate(held_out[:_MOST_PROMPTS]):
        if number >= FEWEST_HELD_OUT and not go_on():
            break
        race(contenders, exchange)
    return contenders


def race(contenders: Sequence[Contender], exchange: Exchange) -> None:
    """All write the same answer. The next pass is always that of the hindmost, so they meet the same machine.

    This thread works or spins throughout a pass. So its own time is the pass's, less what other programs took.
    """
    length = min(exchange.answer_length, LONGEST_ANSWER)
    params = SamplingParams(max_tokens=length, min_tokens=2, temperature=exchange.temperature, seed=0)
    running = []
    for contender in contenders:
        request = contender.driver.request(exchange.prompt.tolist(), params)
        contender.driver.choose_adapter(request, exchange.adapter)
        contender.driver.submit(request)
        contender.seconds.append(0.0)
        running.append((contender, request))
    while running:
        contender, request = min(running, key=lambda pair: len(pair[1].tokens))
        answering, started = request.answering, thread_time()
        contender.driver.engine.step()
        if answering:
            contender.seconds[-1] += thread_time() - started
        else:
            contender.prefill_seconds += thread_time() - started
        if request.error:
            raise request.error
        if request.result:
            contender.tokens += len(request.result.token_ids) - 1
            contender.rounds += request.stats.rounds
            running = [pair for pair in running if pair[1] is not request]
