"""`outrider inspect`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from outrider.cli.interrupts import exit_promptly_on_interrupt
from outrider.cli.options import ModelOptions
from outrider.cli.output import write
from outrider.cli.prompting import JobMaker, TemplateOptions
from outrider.errors import InputError
from outrider.inspection.recording import ANSWER, Question, built_in_questions
from outrider.inspection.report import examine
from outrider.inspection.subject import open_subject
from outrider.inspection.table import render
from outrider.text.prompts import read_prompts
from outrider.text.terminal import printable

_CONCURRENCY = 16


def inspect(
    *,
    loading: ModelOptions,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="As for generate; by default, built in.")] = None,
    template: TemplateOptions,
    search: Annotated[bool, Option("--search", help="Try other settings even if acceptance is good.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object instead of tables.")] = False,
) -> None:
    options = replace(loading.checked(_CONCURRENCY), remember=False)  # It must see every prompt being read.
    if not prompts and template != TemplateOptions():
        raise InputError("--raw and --system apply to the prompts in a file. Add --prompts FILE.")
    lines = read_prompts(prompts) if prompts else None
    subject = open_subject(options)
    if lines is None:
        questions = built_in_questions(subject.driver)
    else:
        jobs = map(JobMaker(subject.driver.prompts, prompts, template, ANSWER).job, lines)
        questions = [Question(job.tokens.tolist(), job.params) for job in jobs]
    with exit_promptly_on_interrupt():
        report = examine(subject, questions, search=search)
    write((json.dumps(asdict(report)) if as_json else printable(render(report))) + "\n")
