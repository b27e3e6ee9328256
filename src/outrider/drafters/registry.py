"""Finds the drafter for a target, tells its kind and loads it."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, Protocol, cast

from outrider.backends.backend import Backend, PrecisionChoice
from outrider.checkpoints import Checkpoint, Config, open_checkpoint
from outrider.checkpoints.folder import FolderCheckpoint
from outrider.checkpoints.hub import is_offline
from outrider.checkpoints.names import named_on_hub, names_of
from outrider.drafters import draft_model, records
from outrider.drafters.learned import Shelf
from outrider.drafters.mtp.checkpoint import MTP, BuiltInHead, as_drafter, has_head
from outrider.drafters.ngram import NgramDrafter
from outrider.drafters.overrides import Overrides
from outrider.drafters.protocol import Drafter, LoadedDrafter
from outrider.drafters.recycle.drafter import RecycleDrafter
from outrider.errors import InputError
from outrider.models.registry import LoadedTarget
from outrider.models.target import Outline
from outrider.text.tokenizer import Tokenizer

BUNDLED = "bundled"
BUNDLED_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
BUNDLED_FOLDER = Path(__file__).parents[1] / "bundled" / "SmolLM2-360M-Instruct"
_BUNDLED_SHAPE = {"hidden_size": 960, "num_hidden_layers": 32, "vocab_size": 49152}

# By a model's name: a small one of its family, and the shape that the name must stand for. Only measured pairs.
_SIBLINGS = {
    "smollm2-1.7b-instruct": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"hidden_size": 2048, "num_hidden_layers": 24, "vocab_size": 49152},
    ),
}

# The drafters that need no checkpoint.
BUILT_IN = ("none", "ngram", "recycle", "auto")

# Folders here, each with a function that recognises a config, and `check` and `load` in its drafter.py. Anything else
# is a small model. They are imported in turn, so that no start waits for kinds that it does not use.
KINDS = {
    "eagle3": "config:is_eagle3",
    "block": "config:is_block_drafter",
    "mtp": "checkpoint:is_mtp",
    "assistant": "model:is_assistant",
}

_log = logging.getLogger("outrider")


class Published(NamedTuple):
    """A drafter that others have published. None has been tested with this engine."""

    target: str  # its name on the hub, without the owner
    drafter: str
    kind: str
    source: str  # where the pair is named


_RED_HAT = "README of vllm-project/speculators"
_DEEPSPEC = "README of deepseek-ai/DeepSpec"
_Z_LAB = "README of z-lab/dflash"
_CARD = "the drafter's model card"
_COPIED = "a published copy of the drafter's config"
_GOOGLE = "the converter of llama.cpp, and other engines' lists"
_LIQUID = "lablup/mlxcel, issue 1339"
_TRANSFORMERS = "the source of transformers"
_LAGUNA_POST = "vLLM blog: Accelerating Laguna XS.2 Inference with vLLM, Speculators, and LLM Compressor"

# A target's first row is the one that `auto` downloads. A model's own assistant leads, and then EAGLE-3, since they
# cost a processor least.
PUBLISHED = tuple(
    Published(*row)
    for row in (
        ("Llama-3.1-8B-Instruct", "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("Llama-3.1-8B-Instruct", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", "DFlash", _Z_LAB),
        ("Llama-3.3-70B-Instruct", "RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("Qwen3-4B", "deepseek-ai/eagle3_qwen3_4b_ttt7", "EAGLE-3", _DEEPSPEC),
        ("Qwen3-4B", "deepseek-ai/dspark_qwen3_4b_block7", "DSpark", _DEEPSPEC),
        ("Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16", "DFlash", _Z_LAB),
        ("Qwen3-8B", "RedHatAI/Qwen3-8B-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("Qwen3-8B", "RedHatAI/Qwen3-8B-speculator.peagle", "P-EAGLE", _RED_HAT),
        ("Qwen3-8B", "deepseek-ai/dspark_qwen3_8b_block7", "DSpark", _DEEPSPEC),
        ("Qwen3-8B", "z-lab/Qwen3-8B-DFlash-b16", "DFlash", _Z_LAB),
        ("Qwen3-14B", "RedHatAI/Qwen3-14B-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("Qwen3-14B", "deepseek-ai/dspark_qwen3_14b_block7", "DSpark", _DEEPSPEC),
        ("Qwen3-14B", "deepseek-ai/dflash_qwen3_14b_block7", "DFlash", _DEEPSPEC),
        ("Qwen3-32B", "RedHatAI/Qwen3-32B-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("Qwen3-30B-A3B-Instruct-2507", "RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("Qwen3-Coder-30B-A3B-Instruct", "z-lab/Qwen3-Coder-30B-A3B-DFlash", "DFlash", _Z_LAB),
        ("Qwen3-235B-A22B", "RedHatAI/Qwen3-235B-A22B-speculator.eagle3", "EAGLE-3", _RED_HAT),
        (
            "Qwen3-235B-A22B-Instruct-2507",
            "RedHatAI/Qwen3-235B-A22B-Instruct-2507-speculator.eagle3",
            "EAGLE-3",
            _RED_HAT,
        ),
        ("Qwen3.5-4B", "z-lab/Qwen3.5-4B-DFlash", "DFlash", _Z_LAB),
        ("Qwen3.5-9B", "z-lab/Qwen3.5-9B-DFlash", "DFlash", _Z_LAB),
        ("Qwen3.5-27B", "z-lab/Qwen3.5-27B-DFlash", "DFlash", _Z_LAB),
        ("Qwen3.5-35B-A3B", "z-lab/Qwen3.5-35B-A3B-DFlash", "DFlash", _Z_LAB),
        ("Qwen3.5-122B-A10B", "z-lab/Qwen3.5-122B-A10B-DFlash", "DFlash", _Z_LAB),
        ("Qwen3.6-27B", "z-lab/Qwen3.6-27B-DFlash", "DFlash", _Z_LAB),
        ("Qwen3.6-35B-A3B", "z-lab/Qwen3.6-35B-A3B-DFlash", "DFlash", _Z_LAB),
        ("Qwen3.6-35B-A3B", "incoai/Qwen3.6-35B-A3B-DFlash2", "DFlash2", _COPIED),
        ("Qwen3.6-35B-A3B", "RedHatAI/Qwen3.6-35B-A3B-speculator.dspark", "DSpark", _RED_HAT),
        ("Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2", "DFlash2", _COPIED),
        ("gpt-oss-20b", "RedHatAI/gpt-oss-20b-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("gpt-oss-20b", "z-lab/gpt-oss-20b-DFlash", "DFlash", _Z_LAB),
        ("gpt-oss-120b", "RedHatAI/gpt-oss-120b-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("gpt-oss-120b", "z-lab/gpt-oss-120b-DFlash", "DFlash", _Z_LAB),
        ("LFM2.5-1.2B-Instruct", "LiquidAI/LFM2.5-1.2B-Instruct-DSpark", "DSpark", _LIQUID),
        ("LFM2.5-2.6B", "LiquidAI/LFM2.5-2.6B-DSpark", "DSpark", _LIQUID),
        ("Muse-Glimmer-30B", "meta-models/Muse-Glimmer-30B-assistant", "DFlash", _TRANSFORMERS),
        *(
            (f"gemma-4-{size}-it", f"google/gemma-4-{size}-it-assistant", "Gemma 4 assistant", _GOOGLE)
            for size in ("E2B", "E4B", "12B", "26B-A4B", "31B")
        ),
        ("gemma-4-12B-it", "deepseek-ai/eagle3_gemma4_12b_ttt7", "EAGLE-3", _DEEPSPEC),
        ("gemma-4-12B-it", "deepseek-ai/dspark_gemma4_12b_block7", "DSpark", _DEEPSPEC),
        ("gemma-4-12B-it", "deepseek-ai/dflash_gemma4_12b_block7", "DFlash", _DEEPSPEC),
        ("gemma-4-26B-A4B-it", "RedHatAI/gemma-4-26B-A4B-it-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("gemma-4-31B-it", "RedHatAI/gemma-4-31B-it-speculator.eagle3", "EAGLE-3", _RED_HAT),
        ("gemma-4-31B-it", "RedHatAI/gemma-4-31B-it-speculator.dflash", "DFlash", _RED_HAT),
        ("Laguna-XS.2", "poolside/Laguna-XS.2-speculator.dflash", "DFlash", _LAGUNA_POST),
        ("Laguna-XS-2.1", "poolside/Laguna-XS-2.1-DFlash", "DFlash", _CARD),
        ("Laguna-XS-2.1-FP8", "poolside/Laguna-XS-2.1-DFlash-FP8", "DFlash", _CARD),
        ("Laguna-XS-2.1-INT4", "poolside/Laguna-XS-2.1-DFlash-INT4", "DFlash", _CARD),
        ("Laguna-S-2.1", "poolside/Laguna-S-2.1-DFlash", "DFlash", _CARD),
        ("Laguna-S-2.1-FP8", "poolside/Laguna-S-2.1-DFlash-FP8", "DFlash", _CARD),
        ("Laguna-S-2.1-INT4", "poolside/Laguna-S-2.1-DFlash-INT4", "DFlash", _CARD),
        ("Laguna-S-2.1-NVFP4", "poolside/Laguna-S-2.1-DFlash-NVFP4", "DFlash", _CARD),
    )
)


def open_drafter(source: str | os.PathLike[str], *, download: bool = True) -> Checkpoint:
    if source == MTP:
        raise InputError(
            "A model's MTP head can draft, but not be exported, and only `outrider learn` trains it. "
            "Choose another drafter."
        )
    if source == BUNDLED:
        return FolderCheckpoint(BUNDLED, BUNDLED_FOLDER)
    return open_checkpoint(source, download=download)


def paired(drafter: str | Checkpoint, target: Checkpoint) -> str | Checkpoint:
    """What a drafter's name or checkpoint stands for, beside this target."""
    if isinstance(drafter, str):
        return BuiltInHead(target) if drafter == MTP else drafter
    return as_drafter(drafter, target)


def name_of(drafter: Checkpoint, target: Checkpoint) -> str:
    """As `--drafter` takes it."""
    return MTP if isinstance(drafter, BuiltInHead) and drafter.model is target else drafter.name


def is_bundled_target(target: Checkpoint) -> bool:
    """Other models have the same shape, and anything may be in a folder of that name."""
    return _BUNDLED_SHAPE.items() <= target.config.values.items() and BUNDLED_FOLDER.name.lower() in names_of(target)


def published_for(target: Checkpoint | str) -> list[Published]:
    matches = ([row for row in PUBLISHED if row.target.lower() == name] for name in names_of(target))
    return next(filter(None, matches), [])


def known_drafter(
    target: Outline,
    backend: Backend,
    precision: PrecisionChoice,
    adapters: Sequence[str] = (),
    *,
    download: bool = True,
    learned: bool = True,
) -> Checkpoint | None:
    """What `auto` takes: the best drafter on this machine that fits, or else one that is still to be downloaded."""
    checkpoint, shared = target.checkpoint, _shared_drafters(target.checkpoint)
    own, absent = records.trained_for(checkpoint, adapters), []
    if shelved := learned and Shelf(checkpoint, adapters).drafters():
        own = [*records.trained_for(checkpoint, adapters, int(shelved[0].name) / 1e9), *map(str, shelved), *own]
    for name in (*own, *([MTP] if has_head(checkpoint) else []), *shared):
        try:
            drafter = BuiltInHead(checkpoint) if name == MTP else _open_for(checkpoint, name, download=False)
        except InputError:
            absent.append(name)
            continue
        with suppress(InputError):
            check_drafter(drafter, target, backend, precision, Overrides())
            if name == MTP or drafter.tensors:  # the head is downloaded with the model
                return drafter

    # Whoever names a path does not expect a download.
    wanted = next((name for name in shared if name in absent), None)
    if not (wanted and download and named_on_hub(checkpoint)) or is_offline() or records.asked_lately(checkpoint):
        return None
    _log.warning("Downloading the drafter %s. To do without, give --drafter recycle.", wanted, extra={"notice": True})
    try:
        drafter = _open_for(checkpoint, wanted, download=True)
        check_drafter(drafter, target, backend, precision, Overrides())
    except InputError as error:
        give_up_drafter(checkpoint, wanted, error)
        return None
    return drafter


def _open_for(target: Checkpoint, name: str, *, download: bool) -> Checkpoint:
    return as_drafter(open_drafter(name, download=download), target)


def give_up_drafter(target: Checkpoint, drafter: str, error: InputError) -> None:
    """For one that `auto` chose. The user did not ask for it, so its failure must not stop them."""
    _log.warning("Going on without the drafter %s. %s", drafter, error)
    if drafter != MTP:
        records.note_failure(target)


def _shared_drafters(target: Checkpoint) -> list[str]:
    """Those that the user did not train, the best first."""
    siblings = filter(None, map(_SIBLINGS.get, names_of(target)))
    return [
        *([BUNDLED] if is_bundled_target(target) else []),
        *target.drafter_names,
        *(row.drafter for row in published_for(target)),
        *(name for name, shape in siblings if shape.items() <= target.config.values.items()),
    ]


class Kind(Protocol):
    check: Callable[[Checkpoint, Outline, Overrides], None]
    load: Callable[[Checkpoint, LoadedTarget, Backend, PrecisionChoice, Overrides], LoadedDrafter]


def kind_of(config: Config) -> Kind | None:
    for folder, recognises in KINDS.items():
        if resolve_name(f"outrider.drafters.{folder}.{recognises}")(config):
            return cast(Kind, resolve_name(f"outrider.drafters.{folder}.drafter"))
    return None


def check_drafter(
    source: str | Checkpoint, target: Outline, backend: Backend, precision: PrecisionChoice, overrides: Overrides
) -> None:
    """Refuse what the configs and tokenizers rule out, before any weights are downloaded."""
    if isinstance(source, str):
        return overrides.refuse(f"--drafter {source}")
    if module := kind_of(source.config):
        return module.check(source, target, overrides)
    if kind := source.config.text("speculators_model_type", ""):
        raise InputError(
            f"{source.name} is a drafter of a kind that is not supported: {kind}. Choose EAGLE-3, P-EAGLE, DFlash, "
            "DFlash2, DSpark, a smaller model with the same tokenizer, or --drafter recycle."
        )
    overrides.refuse("a small model")
    return draft_model.check(source, target, backend, precision)


def load_built_in(name: str, tokenizer: Tokenizer | None, vocab_size: int) -> LoadedDrafter:
    if name == "none":
        return LoadedDrafter(lambda cache: Drafter(), details={"kind": "none"})
    if name == "ngram":
        return LoadedDrafter(lambda cache: NgramDrafter(), details={"kind": "n-gram"})
    return LoadedDrafter(lambda cache: RecycleDrafter(tokenizer, vocab_size), details={"kind": "recycle"})


def load_drafter(
    source: Checkpoint, target: LoadedTarget, backend: Backend, precision: PrecisionChoice, overrides: Overrides
) -> LoadedDrafter:
    """For a drafter that has passed `check_drafter`."""
    if module := kind_of(source.config):
        return module.load(source, target, backend, precision, overrides)
    return draft_model.load(source, target, backend, precision)
