"""Turns what the user gave into checked token ids."""

import os
import re
import stat
import sys
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from outrider.chat.plain_request import plain_request, rendered
from outrider.chat.thoughts import Thought
from outrider.cli.output import note
from outrider.engine.config import EngineConfig
from outrider.engine.driver import Driver, ModelInfo
from outrider.engine.loading import load, resolve
from outrider.engine.prompts import Prompt, PromptReader
from outrider.engine.request import Request
from outrider.engine.sampling import SamplingParams
from outrider.errors import InputError
from outrider.progress import progress
from outrider.system import is_readable
from outrider.text.json_lines import read_text, source_name
from outrider.text.messages import check_text
from outrider.text.prompts import PromptLine

_LINES_WORTH_A_BAR = 1000
_SETTINGS = [field.name for field in fields(SamplingParams) if field.name != "lora"]  # which a line may set
_PIPE_SECONDS = 3
_PROMPT_BYTES = 16 << 20


@dataclass(frozen=True)
class TemplateOptions:
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message for prompts that have none.")] = None

    def __post_init__(self) -> None:
        if self.system is not None:
            check_text(self.system, "--system")
            if self.raw:
                raise InputError("--system needs the chat template, which --raw leaves out. Drop one of them.")


@dataclass(frozen=True, slots=True)
class Job:
    """A prompt that is known to make a valid request."""

    tokens: "array[int]"
    params: SamplingParams
    thought: Thought | None

    def request(self, driver: Driver) -> Request:
        return plain_request(driver, self.tokens.tolist(), self.thought, self.params)


def lone_prompt(argument: str | None) -> PromptLine:
    """What is piped in, and then the prompt on the command line."""
    if argument is None and sys.stdin.isatty():
        raise InputError("There is no prompt. Give one as an argument or on standard input, or use --prompts FILE.")
    if argument in (None, "-"):
        text = _piped_text()
    else:
        check_text(argument, "The prompt")
        text = "\n\n".join(filter(None, (_piped_text() if _input_is_offered() else "", argument)))
    if not text:
        raise InputError("The prompt is empty. Give one as an argument or on standard input, or use --prompts FILE.")
    return PromptLine(1, text, None, None)


def _input_is_offered() -> bool:
    """Many scripts and services hand down a standard input that nobody will write to or close."""
    try:
        source = sys.stdin.fileno()
        mode = os.fstat(source).st_mode
    except (OSError, ValueError):
        return False
    if stat.S_ISREG(mode):
        return os.lseek(source, 0, os.SEEK_CUR) == 0  # or else it is being read by a loop around this command
    if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return False
    if not (ready := is_readable(source, _PIPE_SECONDS)):
        note(
            f"Warning: nothing came on standard input in {_PIPE_SECONDS} seconds, so it is left unread. To wait for a "
            f"slow program, give no prompt argument. To skip this wait, add <{os.devnull}."
        )
    return ready


def _piped_text() -> str:
    return read_text(Path("-"), _PROMPT_BYTES).removesuffix("\n").removesuffix("\r")


class JobMaker:
    """Checks lines against the model. A mistake is reported by its line in `file`."""

    def __init__(
        self, reader: PromptReader, file: Path | None, template: TemplateOptions, params: SamplingParams
    ) -> None:
        reader.check_params(params)
        self.file, self.params, self._reader, self._template = file, params, reader, template
        self._notice = ""  # for the first prompt that it concerns
        if reader.tokenizer and not reader.tokenizer.has_chat_template and not template.raw:
            if template.system is not None:
                raise InputError(f"{reader.name} has no chat template, so it cannot take --system. Leave that out.")
            self._notice = f"{reader.name} has no chat template, so it continues the prompt as raw text."
            self._template = TemplateOptions(raw=True)

    def job(self, line: PromptLine) -> Job:
        if self._notice and isinstance(line.prompt, str):
            note(self._notice)
            self._notice = ""
        try:
            params = _with_own(self.params, line)
            self._reader.check_params(params)
            prompt, thought = rendered(self._reader, _prompt(line, self._template))
            return Job(array("i", self._reader.read(prompt)[0]), params, thought)
        except InputError as error:
            raise at_line(error, line, self.file) from None

    def check(self, info: ModelInfo, lines: Iterable[PromptLine], count: int) -> tuple[PromptLine, int] | None:
        """Before the weights, which may take minutes to download and pack. Returns the longest line, and its tokens."""
        longest = None
        with progress("Checking prompts", count, shown=count >= _LINES_WORTH_A_BAR) as advance:
            for line in lines:
                job = self.job(line)
                try:
                    if job.params.json_schema is not None:
                        from outrider.chat.grammar import schema_grammar

                        schema_grammar(info, job.params.json_schema, job.thought)
                except InputError as error:
                    raise at_line(error, line, self.file if "json_schema" in line.params else None) from None
                if not longest or len(job.tokens) > longest[1]:
                    longest = line, len(job.tokens)
                advance(1)
        return longest


def load_for(info: ModelInfo, maker: JobMaker, longest: tuple[PromptLine, int]) -> Driver:
    driver = load(info)
    driver.request([0], maker.params)  # so that a mistake in the options is not blamed on a line
    try:
        driver.prompts.check_length(longest[1])  # now that the KV cache has its size
    except InputError as error:
        raise at_line(error, longest[0], maker.file) from None
    return driver


def load_with_jobs(
    options: EngineConfig,
    lines: Sequence[PromptLine],
    file: Path | None,
    template: TemplateOptions,
    params: SamplingParams,
) -> tuple[Driver, list[Job]]:
    info = resolve(options)
    maker = JobMaker(info.prompts, file, template, params)
    jobs = list(map(maker.job, lines))
    longest = max(((line, len(job.tokens)) for line, job in zip(lines, jobs, strict=True)), key=itemgetter(1))
    return load_for(info, maker, longest), jobs


def _with_own(params: SamplingParams, line: PromptLine) -> SamplingParams:
    own: dict[str, Any] = line.params | ({"max_tokens": line.max_tokens} if line.max_tokens else {})
    if unknown := [name for name in own if name not in _SETTINGS]:
        raise InputError(f"params has no setting {unknown[0][:40]!r}. It takes {', '.join(_SETTINGS)}.")
    if isinstance(biases := own.get("logit_bias"), dict):  # JSON's keys are strings.
        own["logit_bias"] = {int(key) if re.fullmatch("[0-9]{1,10}", key) else key: biases[key] for key in biases}
    return replace(params, **own) if own else params


def at_line(error: InputError, line: PromptLine, file: Path | None) -> InputError:
    return InputError(f"{source_name(file)}, line {line.number}: {error}" if file else str(error))


def _prompt(line: PromptLine, template: TemplateOptions) -> Prompt:
    prompt = line.prompt
    if isinstance(prompt, str):
        if template.raw:
            return prompt
        prompt = [{"role": "user", "content": prompt}]
    if template.system is not None and isinstance(prompt[0], dict) and prompt[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": template.system}, *(turn for turn in prompt if isinstance(turn, dict))]
    return prompt
