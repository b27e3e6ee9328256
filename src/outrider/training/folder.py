"""A run's output folder: the best drafter so far and, until the run ends, what it needs to resume."""

import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from outrider.checkpoints import Config
from outrider.drafters.target_view import BORROWS_HEAD_ROWS
from outrider.errors import InputError
from outrider.system import move
from outrider.training.options import Recipe

_PARTIAL = ".partial"

FORMAT_VERSION = 1  # of the summary
_RUN_VERSION = 2
_FIRST_RECIPE = {"least_chance": 0.0}  # what the settings of version 1 leave unsaid
# The user has no say in these, so a run keeps those that it began with.
_FIXED = ("mlp_ratio", "negatives", "least_chance")
SUMMARY = "training.json"


@dataclass
class Measurement:
    trained_tokens: int
    written_tokens: int
    seconds: float
    loss: float | None  # for each token, since the measurement before
    tokens_per_round: float
    first_guess: float


@dataclass
class RunState:
    """How far a run has got. With the weights and the optimiser's state, this is all that resuming needs.

    Work comes in cycles: the target fills the buffer, and the drafter goes over it for some epochs.
    """

    first_prompt: int = 0
    next_prompt: int = 0
    seen: list[int] = field(default_factory=list)  # digests of the prompts so far
    held_out: list[int] = field(default_factory=list)
    held_out_bytes: int = 0

    cycle: dict[int, int] = field(default_factory=dict)  # the answer's length, for each prompt in the buffer
    cycle_bytes: int = 0
    cycle_full: bool = False
    cycle_is_last: bool = False
    cycle_steps: int = 0

    steps: int = 0
    written_answers: int = 0
    written_tokens: int = 0
    trained_tokens: int = 0
    writing_seconds: float = 0.0
    training_seconds: float = 0.0
    seconds: float = 0.0

    loss_sum: float = 0.0
    loss_tokens: int = 0
    history: list[Measurement] = field(default_factory=list)
    next_measurement: float = 0.0  # as a share of the budget
    finished: bool = False

    @property
    def best(self) -> Measurement | None:
        return max(self.history, key=lambda entry: entry.tokens_per_round, default=None)


class WriteError(InputError):
    """Its cause is the system's error."""


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place of `path`. A failure leaves the earlier file as it was."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        move(partial, path)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        mend = "The disk is full: free some space or lower --max-disk" if full else "Check the folder's permissions"
        raise WriteError(
            f"Cannot write {path} ({error.strerror}). {mend}, then run the same command to go on from the last "
            "checkpoint, which is intact."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as partial:
        partial.write_bytes(content)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / "unfinished"
        self.buffer = self.work / "answers"
        self.start = self.work / "start"  # a new drafter's first weights
        self._settings = self.work / "settings.json"
        self._checkpoint = self.work / "checkpoint.safetensors"
        self._lock = FileLock(self.work / "lock", blocking=False)

    def resumed(self, recipe: Recipe) -> Recipe:
        """The recipe for this folder's unfinished run, if it has one."""
        if not self._settings.exists():
            return recipe
        earlier = self._earlier()
        kept: dict[str, Any] = {name: type(getattr(recipe, name))(earlier.number(name)) for name in _FIXED}
        return replace(recipe, **kept)

    def check(self, settings: Mapping[str, Any]) -> None:
        """Fail unless the folder is free, or holds an unfinished run with the same settings."""
        if self._settings.exists():
            earlier = self._earlier()
            for name, value in json.loads(json.dumps(settings)).items():
                if (old := earlier.values.get(name)) != value:
                    raise InputError(
                        f"{self.path} holds an unfinished run whose {name} is {old!r}, not {value!r}. "
                        "Repeat that run's command to resume it, or choose another --output."
                    )
        elif (self.path / SUMMARY).exists():
            raise InputError(
                f"{self.path} holds a finished drafter. To train it on, give --init {self.path} and a new --output."
            )
        elif self.path.exists() and (not self.path.is_dir() or self._holds_other_files()):
            raise InputError(f"{self.path} already holds something else. Choose a new or empty folder as --output.")

    def claim(self, settings: Mapping[str, Any]) -> None:
        if not self._settings.exists():
            write_atomically(self._settings, json.dumps({"version": _RUN_VERSION, **settings}).encode())
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is training into {self.path}. Stop it, or choose another --output."
            ) from None

    def release(self) -> None:
        self._lock.release()

    def save_checkpoint(self, state: RunState, tensors: Mapping[str, Tensor]) -> None:
        described = json.dumps(asdict(state)).encode()
        tensors = {**tensors, "state": torch.frombuffer(bytearray(described), dtype=torch.uint8)}
        write_atomically(self._checkpoint, _serialised(tensors))

    def load_checkpoint(self) -> tuple[RunState, dict[str, Tensor]] | None:
        if not self._checkpoint.exists():
            return None
        try:
            tensors = load(self._checkpoint.read_bytes())  # Windows would not let a mapped file be replaced.
            state = RunState(**json.loads(tensors.pop("state").numpy().tobytes()))
            state.cycle = {int(number): length for number, length in state.cycle.items()}
            state.history = [Measurement(**entry) for entry in state.history]  # type: ignore[arg-type]
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._checkpoint} is damaged ({error}). The best drafter so far is intact: "
                f"give --init {self.path} and a new --output to go on from it."
            ) from None
        return state, tensors

    def finish(self, summary: Mapping[str, Any]) -> None:
        write_atomically(self.path / SUMMARY, json.dumps({"version": FORMAT_VERSION, **summary}, indent=1).encode())
        self._settings.unlink()
        self.release()  # Windows keeps a file that is open.
        shutil.rmtree(self.work, ignore_errors=True)

    def _earlier(self) -> Config:
        settings = Config.read(self._settings)
        if settings.integer("version") > _RUN_VERSION:
            raise InputError(f"{self.path} holds a run of a newer outrider. Upgrade to resume it.")
        return Config({**_FIRST_RECIPE, **settings.values}, settings.source)

    def _holds_other_files(self) -> bool:
        ours = {
            self.work,
            self._settings.with_name(self._settings.name + _PARTIAL),
        }  # left by a run killed at its start
        return any(entry not in ours for entry in self.path.rglob("*"))


def write_drafter(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """The config never changes during a run, so replacing the weights is all that has to be atomic."""
    write_atomically(folder / "config.json", json.dumps(config, indent=2).encode())
    write_atomically(folder / "model.safetensors", _serialised(tensors))


def in_bfloat16(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.detach().to(torch.bfloat16) if x.is_floating_point() else x for name, x in tensors.items()}


def compacted(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """With 8-bit matrices, and without the head, which must be the target's own rows."""
    small = in_bfloat16(tensors)
    del small["lm_head.weight"]
    for name, matrix in tensors.items():
        if name in small and matrix.ndim == 2:
            matrix = matrix.detach().float()
            scale = matrix.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            small[name], small[f"{name}_scale"] = (matrix / scale).round().to(torch.int8), scale
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    quantisation = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": {"targets": ["re:.*"], "weights": weights}},
    }
    return {**config, "quantization_config": quantisation, BORROWS_HEAD_ROWS: True}, small


def _serialised(tensors: Mapping[str, Tensor]) -> bytes:
    return save({name: x.detach().cpu().contiguous() for name, x in tensors.items()}, {"format": "pt"})
