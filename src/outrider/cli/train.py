"""`outrider train`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from outrider.cli.options import MODEL_HELP, Threads, read_adapter
from outrider.cli.output import note, write
from outrider.engine.config import EngineConfig
from outrider.extras import require_extra
from outrider.machine import parse_size
from outrider.text.terminal import printable
from outrider.training.options import Recipe, TrainingOptions

if TYPE_CHECKING:  # It imports PyTorch, which may be missing.
    from outrider.training.folder import RunState

_DEFAULT = Recipe()
_DEFAULT_MINUTES = 60
_CONCURRENCY = 64


def train(
    *,
    model: Annotated[str, Option("--model", "-m", metavar="M", help=f"The target: {MODEL_HELP}")],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder, or that of a run to resume.")],
    method: Annotated[
        str | None, Option(metavar="NAME", help="eagle3 (the default), peagle, dflash or dspark.")
    ] = None,
    minutes: Annotated[
        float | None, Option(metavar="N", help=f"The time budget; {_DEFAULT_MINUTES} by default.")
    ] = None,
    tokens: Annotated[int | None, Option(metavar="N", help="Instead: how many tokens the target writes.")] = None,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE", help="Text lines, JSON, JSON Lines or CSV. By default the target invents them."),
    ] = None,
    init: Annotated[str | None, Option(metavar="D", help="A drafter to continue from, such as bundled.")] = None,
    max_disk: Annotated[str, Option(metavar="SIZE", help="The bound on stored answers.")] = "8GB",
    compact: Annotated[bool, Option("--compact", help="Save 8-bit weights and no head, for outrider alone.")] = False,
    layers: Annotated[int, Option(metavar="N", help="Of a new drafter.")] = _DEFAULT.layers,
    epochs: Annotated[int, Option(metavar="N", help="How often each answer is learned from.")] = _DEFAULT.epochs,
    batch_size: Annotated[int, Option(metavar="N", help="Answers a step, over all ranks.")] = _DEFAULT.batch,
    learning_rate: Annotated[float, Option(metavar="X", help="At its peak.")] = _DEFAULT.learning_rate,
    answer_tokens: Annotated[int, Option(metavar="N", help="The longest answer.")] = _DEFAULT.answer_tokens,
    seed: Annotated[int, Option(metavar="N", help="For the prompts, the answers and the first weights.")] = 0,
    precision: Annotated[str, Option(metavar="P", help="Of the target, as it will be served.")] = "auto",
    lora: Annotated[str | None, Option(metavar="[NAME=]DIR", help="A PEFT adapter on the target.")] = None,
    device: Annotated[str, Option(metavar="NAME", help="cpu, or a PyTorch device such as cuda.")] = "cpu",
    threads: Threads = None,
) -> None:
    adapter = read_adapter(lora)[1] if lora else None
    options = TrainingOptions(
        target=EngineConfig(
            model, "none", precision=precision, threads=threads, lora=adapter, concurrency=_CONCURRENCY
        ),
        output=output.expanduser(),
        method=method,
        minutes=_DEFAULT_MINUTES if minutes is None and tokens is None else minutes,
        tokens=tokens,
        prompts=prompts,
        init=init,
        max_disk=parse_size(max_disk),
        seed=seed,
        compact=compact,
        device=device,
        recipe=Recipe(
            layers=layers, epochs=epochs, batch=batch_size, learning_rate=learning_rate, answer_tokens=answer_tokens
        ),
    )
    require_extra("train", "Training")
    from outrider.training import run

    with _progress() as show:
        summary = run.train(options, note, show)
    if summary:
        served = summary["served"]
        write(
            f"Saved the drafter in {printable(str(output))}. On {served['prompts']} held-out prompts it gives "
            f"{served['tokens_per_round']:.2f} tokens a round with chains of {served['draft_tokens']}, and decodes "
            f"{served['speed_up']:.2f} times as fast as plain {summary['precision']}.\n"
        )


def _status(state: "RunState") -> str:
    doing = "learning" if state.cycle_full else "writing answers"
    if not state.history:
        return doing
    latest = state.history[-1]
    return f"{doing}; held out: {latest.tokens_per_round:.2f} tokens a round, first token {latest.first_guess:.0%}"


@contextmanager
def _progress() -> Iterator[Callable[[float, "RunState"], None]]:
    """A bar on a terminal; elsewhere, a line for each measurement."""
    if not sys.stderr.isatty():
        shown = 0

        def log(share: float, state: "RunState") -> None:
            nonlocal shown
            if len(state.history) > shown:
                shown = len(state.history)
                note(f"{min(share, 1):4.0%}  {state.trained_tokens:,} tokens; {_status(state)}")

        yield log
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}"),
    )
    bar = bars.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2)
    task = bar.add_task("", total=1)

    def update(share: float, state: "RunState") -> None:
        bar.start()  # only now, since loading has bars of its own
        bar.update(task, completed=share, description=_status(state))

    try:
        yield update
    finally:
        bar.stop()
