"""The options that several commands share."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from outrider.cli.output import note
from outrider.engine.config import EngineConfig, one_of, whole
from outrider.engine.loading import meet
from outrider.engine.sampling import SamplingParams
from outrider.errors import InputError
from outrider.text.schemas import read_schema

MODEL_HELP = "OWNER/REPO[:QUANT][@REVISION], a folder, FILE.gguf or ollama:NAME."
DEFAULT_MODEL_HELP = "By default, the drafter's target, or else SmolLM2-360M-Instruct."
Threads = Annotated[int | None, Option(metavar="N", help="By default, one for each performance core.")]

# Each method, and how the kinds of drafter that it may stand for begin.
_METHODS = {
    "ngram": ("n-gram",),
    "eagle3": ("EAGLE-3", "P-EAGLE"),
    "peagle": ("P-EAGLE",),
    "dflash": ("DFlash",),
    "dspark": ("DSpark",),
    "mtp": ("MTP head", "Gemma 4 assistant"),
    "qwen3_next_mtp": ("MTP head",),  # as Qwen's model cards call it
    "draft_model": ("small model",),
}
_EXAMPLE = '{"method": "eagle3", "model": "DRAFTER", "num_speculative_tokens": 3}'


def read_adapter(text: str) -> tuple[str | None, str]:
    """The name, if any, and the folder in `[NAME=]DIR`."""
    name, equals, folder = text.partition("=")
    # Path.is_dir raises on a long name.
    if not equals or {"/", os.sep} & set(name) or os.path.isdir(text):  # noqa: PTH112
        name, folder = "", text
    if not folder:
        raise InputError(f"--lora takes DIR or NAME=DIR, but {text[:40]!r} names no folder.")
    return name or None, folder


def read_drafter_options(pairs: Iterable[str]) -> dict[str, Any]:
    """Only the form is checked here. A later value wins, so the advice of `inspect` can always be appended."""
    options: dict[str, Any] = {}
    for pair in pairs:
        key, _, text = (part.strip() for part in pair.partition("="))
        if not key or not text:
            raise InputError(f"--drafter-option takes KEY=VALUE, such as rope_theta=1e6, not {pair[:40]!r}.")
        options[key] = [_value(item) for item in text.strip("[]").split(",")] if key == "taps" else _value(text)
    return options


def _value(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return text


@dataclass(frozen=True)
class ModelOptions:
    """What to load and where to run it. Each flag sets the field of the same name in `EngineConfig`."""

    model: Annotated[
        str | None,
        Option("--model", "-m", metavar="M", help=f"{MODEL_HELP} {DEFAULT_MODEL_HELP}"),
    ] = None
    drafter: Annotated[
        str,
        Option(metavar="D", help="auto, none, recycle, ngram, mtp, bundled, or a drafter or model named like --model."),
    ] = "auto"
    drafter_option: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Correct the drafter's config, as outrider inspect suggests. Repeatable."),
    ] = None
    draft_tokens: Annotated[
        int | None, Option(metavar="K", help="Switch the planner off, and draft one chain of K tokens a round.")
    ] = None
    remember: Annotated[bool, Option("--remember", help="Keep prompts, answers and what drafting learns on disk.")] = (
        False
    )
    precision: Annotated[str, Option(metavar="P", help="auto, int8, int4, bfloat16 or float32.")] = "auto"
    drafter_precision: Annotated[
        str, Option(metavar="P", help="The same for the drafter. It affects only the speed.")
    ] = "auto"
    backend: Annotated[str | None, Option(metavar="B", help="native, triton or torch. By default, by --device.")] = None
    device: Annotated[str, Option(metavar="NAME", help="cpu, or a PyTorch device such as cuda or mps.")] = "cpu"
    compile: Annotated[bool, Option("--compile", help="Fuse the torch back end's ops with torch.compile.")] = False
    threads: Threads = None
    max_context: Annotated[int | None, Option(metavar="N", help="The most tokens of prompt and answer together.")] = (
        None
    )
    kv_memory: Annotated[str | None, Option(metavar="SIZE", help="The size of the KV cache, such as 2GiB.")] = None
    kv_precision: Annotated[str, Option(metavar="P", help="auto, float32, float16, k16v8, int8 or float8.")] = "auto"
    lora: Annotated[list[str] | None, Option(metavar="[NAME=]DIR", help="A PEFT adapter.")] = None
    tensor_parallel: Annotated[int, Option(metavar="N", help="Split each layer over N ranks.")] = 1
    pipeline_parallel: Annotated[int, Option(metavar="N", help="Split the layers into N stages.")] = 1
    expert_parallel: Annotated[
        bool, Option("--expert-parallel", help="Give each rank of --tensor-parallel whole experts.")
    ] = False

    def checked(
        self, concurrency: int = 1, *, named_adapters: bool = False, random_weights: bool = False
    ) -> EngineConfig:
        """Under torchrun, this returns only on the first rank. The others serve that one, and then exit."""
        if self.draft_tokens and self.drafter == "none":
            raise InputError("--draft-tokens needs a drafter, but --drafter is none. Drop one of them.")
        values = asdict(self)
        values["drafter_options"] = read_drafter_options(values.pop("drafter_option") or ())
        values["lora"] = (read_adapters if named_adapters else _lone_adapter)(self.lora or ())
        options = EngineConfig(**values, concurrency=concurrency, random_weights=random_weights)
        if self.expert_parallel and self.tensor_parallel == 1:
            note("Warning: --expert-parallel has no effect without --tensor-parallel, whose ranks it uses.")
        meet(options)
        return options


def _lone_adapter(given: Sequence[str]) -> str | None:
    if len(given) > 1:
        raise InputError("This command uses one adapter for every request. Give --lora once.")
    return read_adapter(given[0])[1] if given else None


def read_adapters(given: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, folder in map(read_adapter, given):
        if (name := name or Path(folder).resolve().name) in adapters:
            raise InputError(f"Two adapters are named {name!r}. Give each its own name: --lora NAME=DIR.")
        adapters[name] = folder
    return adapters


@dataclass(frozen=True)
class SamplingOptions:
    """How an answer is generated."""

    max_tokens: Annotated[int | None, Option(metavar="N", help="The longest answer.")] = None
    min_tokens: Annotated[int, Option(metavar="N", help="Nothing stops the answer before this.")] = 0
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 is greedy. This and the next three default to the model's own.")
    ] = None
    top_k: Annotated[int | None, Option(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, Option(metavar="P", help="Keep the likeliest tokens that add up to P.")] = None
    min_p: Annotated[float | None, Option(metavar="P", help="Keep tokens at least P times as likely as the best.")] = (
        None
    )
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None
    repetition_penalty: Annotated[
        float | None, Option(metavar="X", help="Divides the logits of tokens in the prompt or answer.")
    ] = None
    presence_penalty: Annotated[
        float, Option(metavar="X", help="Subtracted from the logits of tokens in the answer.")
    ] = 0.0
    frequency_penalty: Annotated[float, Option(metavar="X", help="The same, for each occurrence.")] = 0.0
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=VALUE", help="Add to a token's logit, from -100 to 100. Repeatable.")
    ] = None
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End the answer before this. Repeatable.")] = None
    stop_token: Annotated[list[int] | None, Option(metavar="ID", help="End at this token. Repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end tokens.")] = False
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Answer in JSON that conforms to the JSON Schema in this file.")
    ] = None

    def checked(self, top_logprobs: int = 0) -> SamplingParams:
        values = asdict(self)
        values["stop_token_ids"] = values.pop("stop_token")
        values["logit_bias"] = dict(map(_bias, self.logit_bias or ()))
        values["json_schema"] = self.json_schema and read_schema(self.json_schema)
        return SamplingParams(**values, top_logprobs=top_logprobs)


def _bias(text: str) -> tuple[int, float]:
    token, _, value = text.partition("=")
    try:
        return int(token), float(value)
    except ValueError:
        raise InputError(f"--logit-bias takes a token id and a number, such as 504=-100, not {text[:40]!r}.") from None


@dataclass(frozen=True)
class SpeculativeConfig:
    """vLLM's --speculative-config."""

    method: str | None
    drafter: str | None
    tokens: int | None

    @classmethod
    def read(cls, text: str) -> "SpeculativeConfig":
        try:
            given = json.loads(text)
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise InputError(f"--speculative-config takes a JSON object, such as '{_EXAMPLE}'.")
        method, drafter, tokens = (given.pop(key, None) for key in ("method", "model", "num_speculative_tokens"))
        if method is not None:
            one_of("The method in --speculative-config", method, _METHODS)
        if tokens is not None:
            whole("num_speculative_tokens", tokens, 1, 64)
        if method == "ngram" or drafter in ("ngram", "[ngram]"):
            drafter = "ngram"
        elif drafter is None and method and method.endswith("mtp"):
            drafter = "mtp"
        elif not isinstance(drafter, str) and (method or drafter is not None):
            raise InputError(f"--speculative-config needs the drafter's name as its model, as in '{_EXAMPLE}'.")
        if given:
            note(f"Warning: these keys of --speculative-config have no effect here: {', '.join(given)}.")
        return cls(method, drafter, tokens)

    def applied_to(self, options: ModelOptions) -> ModelOptions:
        if (self.drafter and options.drafter != "auto") or (self.tokens and options.draft_tokens is not None):
            raise InputError("--speculative-config repeats --drafter or --draft-tokens. Give each setting once.")
        return replace(
            options, drafter=self.drafter or options.drafter, draft_tokens=self.tokens or options.draft_tokens
        )

    def compare(self, kind: str) -> None:
        if self.method and not kind.startswith(_METHODS[self.method]):
            note(f"Warning: the method is given as {self.method}, but the drafter runs as what it is: {kind}.")
