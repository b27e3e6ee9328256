"""Judges the saved drafter through the serving path, and writes its model card and training curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from outrider.engine.config import EngineConfig
from outrider.engine.loading import load, resolve
from outrider.engine.sampling import SamplingParams
from outrider.training.folder import Measurement, replacing, write_atomically
from outrider.training.objective import MEASURED_DEPTH

ANSWER_TOKENS = 128
_TIMED_PROMPTS = 4
_NAMES = {"eagle3": "EAGLE-3", "peagle": "P-EAGLE", "dflash": "DFlash", "dspark": "DSpark"}


@dataclass(frozen=True)
class Served:
    prompts: int
    draft_tokens: int
    tokens_per_round: float
    speed_up: float  # with the planner, over plain decoding


def serve(target: EngineConfig, drafter: Path, prompts: Sequence[list[int]], answer_tokens: int) -> Served:
    params = SamplingParams(max_tokens=min(ANSWER_TOKENS, answer_tokens), min_tokens=2, temperature=0)
    driver = load(resolve(replace(target, drafter=drafter)))
    seconds = {True: 0.0, False: 0.0}
    for prompt in prompts[:_TIMED_PROMPTS]:
        for drafting in seconds:  # interleaved, since machines drift
            request = driver.request(prompt, params)
            request.drafting, request.hidden = drafting, not drafting
            seconds[drafting] += driver.results([request])[0].stats.decode_seconds

    depth = min(MEASURED_DEPTH, driver.drafter.max_depth or MEASURED_DEPTH)
    del driver
    driver = load(resolve(replace(target, drafter=drafter, draft_tokens=depth)))
    results = driver.results([driver.request(prompt, params) for prompt in prompts])
    tokens, rounds = sum(len(r.token_ids) - 1 for r in results), sum(r.stats.rounds for r in results)
    return Served(len(prompts), depth, tokens / max(rounds, 1), seconds[False] / max(seconds[True], 1e-9))


def write_card(folder: Path, summary: Mapping[str, Any]) -> None:
    served, target = summary["served"], summary["target"].replace("`", "'").replace("\n", " ")
    local = Path(summary["target"]).is_absolute()  # Its path is the user's business, and means nothing elsewhere.
    shown = Path(target).name if local else target
    source = "prompts that the target invented" if summary["prompts"] is None else "the prompts in a file"
    measure = f"with chains of {served['draft_tokens']}, greedy, on {served['prompts']} held-out prompts"
    card = f"""---
library_name: speculators
{"" if local else f"base_model: {target}"}
tags: [speculative-decoding, {summary["method"]}, outrider]
---

# {_NAMES[summary["method"]]} drafter for `{shown}`

A drafter proposes tokens for its target to check. It changes how fast the text comes, never the text.

    outrider generate --drafter THIS_FOLDER "Write a haiku about rain."

| | |
|---|---|
| Tokens a round | {served["tokens_per_round"]:.2f}, {measure} |
| Speed-up | {served["speed_up"]:.2f}× over plain decoding at {summary["precision"]}, on {summary["machine"]} |
| Data | {summary["total_written_tokens"]:,} tokens of the target's own answers to {source} |
| Training time | {summary["total_seconds"] / 60:.1f} minutes |

![Held-out acceptance during the last run](curve.png)
"""
    write_atomically(folder / "README.md", card.encode())


def plot_curve(folder: Path, history: Sequence[Measurement]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    acceptance, loss = figure.subplots(1, 2)
    acceptance.plot([m.trained_tokens for m in history], [m.tokens_per_round for m in history], marker="o")
    acceptance.set(title=f"Held-out tokens a round (chains of {MEASURED_DEPTH})", xlabel="Tokens trained on")
    with_loss = [m for m in history if m.loss is not None]
    loss.plot([m.trained_tokens for m in with_loss], [m.loss or 0 for m in with_loss], marker="o", color="C1")
    loss.set(title="Training loss", xlabel="Tokens trained on")
    for axes in (acceptance, loss):
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value / 1e3:,.0f}k")
    with replacing(folder / "curve.png") as path:
        figure.savefig(path, format="png", dpi=110)
