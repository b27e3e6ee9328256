"""`outrider generate`."""

import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, fields
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from outrider.cli.answers_file import AnswersFile, locked
from outrider.cli.interrupts import exit_promptly_on_interrupt
from outrider.cli.options import ModelOptions, SamplingOptions
from outrider.cli.output import Summary, TextPrinter, hint_at_a_better_drafter, note, write
from outrider.cli.prefill import after_prefill
from outrider.cli.prompting import Job, JobMaker, TemplateOptions, at_line, load_for, lone_prompt
from outrider.engine.driver import Driver, ModelInfo
from outrider.engine.loading import resolve
from outrider.engine.request import Request
from outrider.engine.results import Piece, Result
from outrider.engine.sampling import SamplingParams
from outrider.errors import InputError
from outrider.progress import progress
from outrider.text.prompts import PromptFile, PromptLine

_STATS = ("rounds", "drafted", "accepted", "prefill_seconds", "decode_seconds")


def generate(
    *,
    prompt: Annotated[str | None, Argument(help="The prompt. Any text on standard input goes before it.")] = None,
    loading: ModelOptions,
    template: TemplateOptions,
    sampling: SamplingOptions,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Answer each line of a JSON Lines or CSV file.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --prompts: write JSON lines here. A repeated command adds what is missing."),
    ] = None,
    concurrency: Annotated[int, Option(metavar="N", help="Requests in flight.")] = 1,
    show_drafts: Annotated[bool, Option("--show-drafts", help="Colour the accepted draft tokens.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each prompt.")] = False,
    trace: Annotated[bool, Option("--trace", help="With --json: add each round's draft.")] = False,
    top_logprobs: Annotated[int, Option(metavar="N", help="With --json: add the N likeliest tokens.")] = 0,
) -> None:
    as_json = as_json or output is not None
    if prompt is not None and prompts:
        raise InputError("There is both a prompt and --prompts. Give only one.")
    if output and not prompts:
        raise InputError("--output is for the answers to --prompts FILE. To save one answer, redirect it with >.")
    if (trace or top_logprobs) and not as_json:
        raise InputError(f"{'--trace' if trace else '--top-logprobs'} shows only in JSON. Add --json.")
    if show_drafts and as_json:
        raise InputError("--show-drafts shows only in text. With --json, use --trace.")
    options, params = loading.checked(concurrency), sampling.checked(top_logprobs)
    lines = PromptFile(prompts) if prompts else [lone_prompt(prompt)]
    with locked(output) if output else nullcontext():
        info = resolve(options)
        file = AnswersFile(output, lines, _decisive(info, template, params)) if output else None
        left = int(file.missing.sum()) if file else len(lines)
        if file and left < len(lines):
            note(f"{output} has {len(lines) - left} of the {len(lines)} answers already.")

        def unanswered() -> Iterator[tuple[int, PromptLine]]:
            return compress(enumerate(lines), file.missing) if file else enumerate(lines)

        maker = JobMaker(info.prompts, prompts, template, params)
        longest = maker.check(info, (line for _, line in unanswered()), left)
        if file:
            file.begin()
        report = _Report(file, prompts, as_json, trace)
        if longest:
            driver = load_for(info, maker, longest)
            hint_at_a_better_drafter(driver)
            printer = TextPrinter(show_drafts=show_drafts, as_ids=not driver.tokenizer)
            summary, jobs = Summary(driver), ((index, line, maker.job(line)) for index, line in unanswered())
            counting = _counting(len(lines), len(lines) - left, sys.stdout.isatty() and not file)
            with exit_promptly_on_interrupt(), closing(driver), counting as count, closing(printer):
                answers = _answers(driver, jobs)
                for index, line, job, made in after_prefill(driver, answers) if len(lines) == 1 else answers:
                    if isinstance(made, InputError):
                        report.failure(index, line, made)
                        count()
                        continue
                    if not as_json:
                        printer.print(made)
                    if made.result:
                        report.answer(index, line, job, made.result)
                        summary.add(made.result)
                        count()
            note(str(summary))
        report.finish()


def _decisive(info: ModelInfo, template: TemplateOptions, params: SamplingParams) -> object:
    """The options that shape the answers. The rest may change when a batch is resumed."""
    config, usual = info.config, SamplingParams()
    names = [info.prompts.name, *map(str, config.adapters().values())]
    # Only what was set, so that a later release's new options do not disown the file.
    given = {f.name: value for f in fields(params) if (value := getattr(params, f.name)) != getattr(usual, f.name)}
    models = [os.path.realpath(name) if os.path.lexists(name) else name for name in names]
    return models, config.precision, config.kv_precision, template.raw, template.system, sorted(given.items())


def _answers(
    driver: Driver, jobs: Iterable[tuple[int, PromptLine, Job]]
) -> Iterator[tuple[int, PromptLine, Job, Piece | InputError]]:
    """Each job with each of its pieces in turn, or with why it cannot be finished."""
    begun: deque[tuple[int, PromptLine, Job]] = deque()

    def requests() -> Iterator[Request]:
        for each in jobs:
            begun.append(each)
            yield each[2].request(driver)

    for _, made in driver.outcomes(requests()):
        if not isinstance(made, Piece | InputError):
            raise made
        yield *begun[0], made
        if isinstance(made, InputError) or made.result:
            begun.popleft()


@dataclass
class _Report:
    """Writes the JSON, and says at the end which lines did not go as asked."""

    file: AnswersFile | None
    prompts: Path | None
    as_json: bool
    trace: bool

    def __post_init__(self) -> None:
        self._troubles: dict[str, tuple[int, int]] = {}  # how many answers, and the first one's line
        self._failures, self._first_failure = 0, ""

    def answer(self, index: int, line: PromptLine, job: Job, result: Result) -> None:
        if job.params.json_schema is not None and result.finish_reason == "length":
            trouble = "the JSON was closed early" if _is_json(result.text or "") else "the JSON is incomplete"
            count, first = self._troubles.get(trouble, (0, line.number))
            self._troubles[trouble] = count + 1, first
        if self.file:
            self.file.append(index, line.echo | _as_json(result, self.trace))
        elif self.as_json:
            write(json.dumps(line.echo | _as_json(result, self.trace)) + "\n")  # in ASCII, which suits any terminal

    def failure(self, index: int, line: PromptLine, error: InputError) -> None:
        """A file has a place for the error, so that one line cannot hold up the rest of a long batch."""
        if not self.file:
            raise at_line(error, line, self.prompts) from None
        self.file.append(index, line.echo | {"error": str(error)})
        self._failures += 1
        self._first_failure = self._first_failure or str(at_line(error, line, self.prompts))

    def finish(self) -> None:
        if self.file:
            self.file.finish()
        for trouble, (count, first) in self._troubles.items():
            which = f"{count} answers, the first for line {first}," if count > 1 else f"the answer for line {first}"
            note(
                f"Warning: {which if self.prompts else 'the answer'} ran out of tokens, so {trouble}. Raise "
                "--max-tokens, or bound the schema with maxLength, maxItems and additionalProperties: false."
            )
        if self._failures:
            raise InputError(
                f'{self._failures} of the lines have an "error" in place of an answer, and repeating the command tries '
                f"them again. The first: {self._first_failure}"
            )


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _as_json(result: Result, trace: bool) -> dict[str, Any]:
    line: dict[str, Any] = {
        "text": result.text,
        "token_ids": result.token_ids,
        "logprobs": result.logprobs,
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.prompt_tokens,
        "stats": {name: getattr(result.stats, name) for name in _STATS},
    }
    if result.reasoning:
        line["reasoning"] = result.reasoning
    if result.top_logprobs:
        line["top_logprobs"] = result.top_logprobs
    if trace:
        line["trace"] = [
            {name: value for name, value in asdict(entry).items() if value is not None} for entry in result.trace
        ]
    return line


@contextmanager
def _counting(total: int, done: int, amid_answers: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each answer."""
    if total == 1 or not sys.stderr.isatty():
        yield lambda: None
    elif amid_answers:
        # A bar would be redrawn over the text that is streaming in.
        counts = iter(range(1, total + 1))
        yield lambda: note(f"-- {next(counts)}/{total} --")
    else:
        with progress("Generating", total, done=done) as advance:
            yield lambda: advance(1)
