"""`outrider bench`."""

import json
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from outrider.bench.llama_cpp import LlamaCpp
from outrider.bench.projection import USUAL_CHAIN, implied_chance, round_costs
from outrider.bench.race import Case, built_in_prompts, first_of_each_category
from outrider.bench.report import describe_setup, measure
from outrider.bench.table import render, render_rounds
from outrider.cli.interrupts import exit_promptly_on_interrupt
from outrider.cli.options import ModelOptions
from outrider.cli.output import write
from outrider.cli.prompting import TemplateOptions, load_with_jobs
from outrider.engine.config import EngineConfig, whole
from outrider.engine.loading import load, resolve
from outrider.engine.sampling import SamplingParams
from outrider.errors import InputError
from outrider.extras import require_extra
from outrider.text.prompts import read_prompts
from outrider.text.terminal import printable

_PLOT_FORMATS = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class LlamaOptions:
    llama_server: Annotated[str | None, Option(metavar="PATH", help="Measure llama.cpp too, with this program.")] = None
    ik_server: Annotated[str | None, Option(metavar="PATH", help="And ik_llama.cpp, with its llama-server.")] = None
    llama_model: Annotated[Path | None, Option(metavar="GGUF", help="The same model, for either.")] = None
    llama_drafter: Annotated[list[Path] | None, Option(metavar="GGUF", help="Their draft model. Repeatable.")] = None
    llama_setting: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Measure only these, such as plain, ngram, suffix or draft. Repeatable."),
    ] = None

    def checked(self) -> LlamaCpp | None:
        if self == LlamaOptions():
            return None
        if not (self.llama_server or self.ik_server) or not self.llama_model:
            raise InputError(
                "To measure a peer, give both --llama-server (or --ik-server) PATH and --llama-model GGUF."
            )
        drafters, settings = self.llama_drafter or (), self.llama_setting or ()
        return LlamaCpp(self.llama_server, self.llama_model, drafters, settings, self.ik_server)


def bench(
    *,
    loading: ModelOptions,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="As for generate; by default, built in.")] = None,
    per_category: Annotated[int | None, Option(metavar="N", help="Take the first N of each category.")] = None,
    template: TemplateOptions,
    runs: Annotated[int, Option(metavar="N", help="How often each prompt is answered in each way.")] = 3,
    max_tokens: Annotated[int, Option(metavar="N", help="The longest answer.")] = 128,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Make every answer that long.")] = False,
    temperature: Annotated[float, Option(metavar="T", help="0 is greedy.")] = 0.0,
    seed: Annotated[int, Option(metavar="N", help="For sampling.")] = 0,
    llama: LlamaOptions,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Read only the configs, and time a round at each draft length.")
    ] = False,
    tokens_per_round: Annotated[
        float | None, Option(metavar="X", help="With that: a published figure, from which to project the speed-up.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of tables.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the results too.")] = None,
) -> None:

    options, rival = loading.checked(random_weights=random_weights), llama.checked()
    options = replace(options, remember=False)  # or a run would gain from the one before
    whole("--runs", runs, 1, 1000)
    if random_weights:
        if prompts or rival or plot or temperature:
            raise InputError("Random weights write no text. Leave out --prompts, --temperature, --plot and any peer.")
        _time_rounds(options, runs, tokens_per_round, as_json)
        return
    if tokens_per_round is not None:
        raise InputError("--tokens-per-round is for --random-weights. Real weights show their own acceptance.")
    # The model's own filters and penalty are switched off, so that every engine does the same job.
    params = SamplingParams(
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
        temperature=temperature,
        seed=seed,
        top_k=0,
        top_p=1,
        min_p=0,
        repetition_penalty=1,
    )
    if plot:
        _check_plot(plot)
    lines = read_prompts(prompts) if prompts else built_in_prompts()
    if per_category is not None:
        lines = first_of_each_category(lines, whole("--per-category", per_category, 1, 2**31))

    driver, jobs = load_with_jobs(options, lines, prompts, template, params)
    cases = [
        Case(line.number, line.category or "other", job.tokens.tolist(), job.params)
        for line, job in zip(lines, jobs, strict=True)
    ]
    with exit_promptly_on_interrupt():
        report = measure(driver, driver.drafter_name, cases, runs, rival)
    write((json.dumps(asdict(report)) if as_json else printable(render(report))) + "\n")
    if plot:
        from outrider.bench.plot import save_plot

        save_plot(report, plot)
    if not report.identical and driver.backend.name == "native":
        raise Exit(1)


def _time_rounds(options: EngineConfig, runs: int, tokens_per_round: float | None, as_json: bool) -> None:
    if tokens_per_round is not None:
        implied_chance(tokens_per_round, options.draft_tokens or USUAL_CHAIN)  # before the slow packing
    driver = load(resolve(options))
    setup = describe_setup(driver, driver.drafter_name, SamplingParams(temperature=0), runs)
    with exit_promptly_on_interrupt():
        costs = round_costs(driver, runs, tokens_per_round)
    report = {"setup": asdict(setup), "rounds": list(map(asdict, costs))}
    write((json.dumps(report) if as_json else printable(render_rounds(setup, costs))) + "\n")


def _check_plot(path: Path) -> None:
    require_extra("plot", "--plot")
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise InputError(f"Cannot tell the format of {path}. End its name with {' or '.join(_PLOT_FORMATS)}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
