"""Tokens a round by category, with chains of four, on the first turns of a prompts file."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from outrider import LLM, SamplingParams
from outrider.drafters.registry import BUNDLED_TARGET

# Spec-Bench's 80 two-turn questions come under these.
TWO_TURN = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default=BUNDLED_TARGET)
    parser.add_argument("--drafter", default="bundled")
    parser.add_argument("--temperature", default=0.0, type=float)
    parser.add_argument("--two-turn-only", action="store_true")
    parser.add_argument("--per-category", default=80, type=int)
    given = parser.parse_args()
    groups = defaultdict(list)
    for row in map(json.loads, given.prompts.read_text().splitlines()):
        category = row.get("category", given.prompts.stem)
        groups["two-turn" if category in TWO_TURN else category].append([{"role": "user", "content": row["turns"][0]}])
    llm = LLM(given.model, drafter=given.drafter, draft_tokens=4)
    params = SamplingParams(max_tokens=128, temperature=given.temperature, top_k=0, top_p=1, seed=0)
    for name in ["two-turn"] if given.two_turn_only else groups:
        results = llm.generate(groups[name] if name == "two-turn" else groups[name][: given.per_category], params)
        tokens, rounds = sum(len(each.token_ids) - 1 for each in results), sum(each.stats.rounds for each in results)
        print(f"{name}, {len(results)} prompts: {tokens / rounds:.2f}", flush=True)


if __name__ == "__main__":
    main()
