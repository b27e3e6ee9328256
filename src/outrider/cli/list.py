"""`outrider list`."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from outrider.backends import open_backend
from outrider.backends.backend import Backend
from outrider.checkpoints import Checkpoint, open_checkpoint
from outrider.checkpoints.gguf import role_of
from outrider.checkpoints.stores import StoredModel, stored_models
from outrider.cli.output import note, write
from outrider.drafters.learned import LEARNED, Gain, Shelf, drafters_on, gain_of, shelves
from outrider.drafters.registry import kind_of, known_drafter, name_of
from outrider.errors import InputError
from outrider.machine import format_size
from outrider.models.registry import FAMILIES, check_target
from outrider.text.terminal import one_line

_HEADER = ("MODEL", "SIZE", "FROM", "DRAFTER")
_WIDEST = 60  # a longer name does not widen every row


def list() -> None:
    backend = open_backend("native", "cpu", 1)
    rows = [
        (one_line(model.name), _size(model), model.store, one_line(drafter))
        for model in sorted(stored_models(), key=lambda model: model.name.lower())
        if (drafter := _drafter(model, backend))
    ]
    if not rows:
        return note("There are no models on this machine yet. Get one with `outrider pull OWNER/REPO`.")
    width = min(max(len(row[0]) for row in (_HEADER, *rows)), _WIDEST)
    for name, size, store, drafter in (_HEADER, *rows):
        write(f"{name:<{width}}  {size:>8}  {store:<9}  {drafter}\n")
    return None


def _drafter(model: StoredModel, backend: Backend) -> str | None:
    """The one that `auto` would take now, or why the model cannot run. None for what is no language model."""
    try:
        checkpoint = open_checkpoint(model.name, download=False)
        len(checkpoint.tensors)
    except InputError:
        with suppress(InputError):
            if model.is_gguf and model.files:
                return "(not supported)" if role_of(model.files[0]) == "model" else None
        return "(damaged or incomplete)"
    try:
        config = checkpoint.config
        if kind_of(config):
            return None
        if checkpoint.text_config.text("model_type", "") not in FAMILIES:
            generates = any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.texts("architectures", ()))
            return "(not supported)" if generates else None
        target = check_target(checkpoint, backend, "int4")
    except InputError:
        return "(not supported)"
    drafter = known_drafter(target, backend, "int4", download=False)
    if drafter and (gain := gain_of(drafter.name)):
        usual = f"{LEARNED} ({gain})"
    else:
        usual = name_of(drafter, checkpoint) if drafter else "recycle"
    return "; ".join([usual, *(f"with --lora, {LEARNED} ({gain})" for gain in _gains_with_adapters(checkpoint))])


def _gains_with_adapters(checkpoint: Checkpoint) -> Iterator[Gain]:
    """Of the newest drafter for each set of adapters. Nothing on disk says which adapters those were."""
    own = Shelf(checkpoint).path
    for shelf, model in shelves().items():
        if model == checkpoint.name and shelf != own:
            yield from islice(filter(None, map(gain_of, drafters_on(shelf))), 1)


def _size(model: StoredModel) -> str:
    size = 0
    for path in model.files:
        with suppress(OSError):
            size += path.stat().st_size if path.is_file() else 0
    return format_size(size)
