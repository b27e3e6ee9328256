"""How much faster a drafter makes decoding than `recycle` alone, on the first turns of the two-turn questions.

Both have the planner, learn from the answers in order, and take turns pass by pass.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from outrider.chat.plain_request import encoded
from outrider.drafters.traffic import Exchange
from outrider.engine.config import EngineConfig
from outrider.engine.loading import load_checkpoint, resolve_checkpoint
from outrider.training.trial import LONGEST_ANSWER, Contender, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--model", required=True)
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--every", default=1, type=int, help="Take only one question in so many.")
    given = parser.parse_args()
    alone = load_checkpoint(resolve_checkpoint(EngineConfig(given.model, "recycle", concurrency=1)))
    helped = load_checkpoint(resolve_checkpoint(EngineConfig(given.model, given.drafter, concurrency=1)), like=alone)

    def exchange(question: str) -> Exchange:
        """Of the answer, only the length is read."""
        prompt = encoded(alone.prompts, [{"role": "user", "content": question}])
        return Exchange(0, len(prompt), -1, 0.0, np.array(prompt + [0] * LONGEST_ANSWER, np.int32))

    race([Contender(alone), Contender(helped)], exchange("How do tides work?"))  # The planners learn their costs.
    old, new = Contender(alone), Contender(helped)
    rows = [row for row in map(json.loads, given.questions.read_text("utf-8").splitlines()) if len(row["turns"]) == 2]
    for count, row in enumerate(rows[:: given.every], 1):
        race([old, new], exchange(row["turns"][0]))
        wholes = [sum(each.seconds) + each.prefill_seconds for each in (old, new)]
        print(
            f"{count} questions: {new.speed_up(old):.3f} times as fast ({wholes[0] / wholes[1]:.3f} with prefill), "
            f"{new.tokens_per_round:.2f} tokens a round against {old.tokens_per_round:.2f}, "
            f"{new.tokens / sum(new.seconds):.1f} tokens/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
