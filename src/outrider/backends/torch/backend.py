"""The torch back end's entry points."""

import math
from collections.abc import Sequence
from typing import cast

import torch

from outrider import _core
from outrider.backends.backend import (
    PAGE_SLOTS,
    CachePrecision,
    Origin,
    PageStorage,
    Precision,
    Program,
    Span,
    StateRoom,
    StateStorage,
    Storage,
    Store,
    kept_as,
)
from outrider.backends.look_ups import look_up
from outrider.backends.memory import host_room, require_memory
from outrider.backends.runner import CpuRunner, Runner, TargetProgram
from outrider.backends.torch.paged import Caches, CodedPages, PagedStep, TorchPages
from outrider.backends.torch.quantised import Quantised
from outrider.backends.torch.recurrent import TorchStates, input_widths, state_shape
from outrider.checkpoints.matrices import Floats, MatrixSource
from outrider.checkpoints.quantized.coded import as_coded
from outrider.checkpoints.quantized.mxfp4 import as_fp4_codes
from outrider.errors import InputError
from outrider.graph.graph import replay, trace
from outrider.graph.ops import CacheKind, Forward, Matrix, StateKind, Vector
from outrider.machine import format_size
from outrider.progress import progress
from outrider.system import at_fork

_CACHE_TYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "float8": torch.float8_e4m3fn,
    "int8": torch.int8,
    "k16v8": torch.float16,  # which exists for the CPU's integer instructions
}
_CHUNK_VALUES = 1 << 22
_CACHE_SHARE = 0.85  # of a GPU's free memory at most. Passes need the rest.


def device_memory(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


class TorchStore:
    """Handles are plain tensors, so a trainer can ask for their gradients."""

    def __init__(self, origin: Origin, device: torch.device, *, shown: bool = True) -> None:
        self._shown = shown
        self._name = origin.name
        self._device = device
        self._matrices: list[tuple[torch.Tensor, MatrixSource]] = []
        self._quantised: list[Quantised] = []

    def matrix(self, source: MatrixSource, precision: Precision) -> Matrix:
        if precision == "int8":  # which here means as it is stored
            if (coded := as_coded(source) or as_fp4_codes(source)) and not coded.irregular:
                self._quantised.append(Quantised(coded, self._device))
                return Matrix(self._quantised[-1])
            precision = "bfloat16"
        self._matrices.append((torch.empty(0, dtype=getattr(torch, precision), device=self._device), source))
        return Matrix(self._matrices[-1][0])

    def vector(self, values: Floats) -> Vector:
        return Vector(torch.tensor(values, device=self._device))

    def size_of(self, matrix: Matrix) -> int:
        return cast(torch.Tensor, matrix).nbytes

    def finish(self) -> None:
        size = sum(math.prod(source.shape) * tensor.itemsize for tensor, source in self._matrices)
        if self._device.type != "cuda" and self._matrices:
            require_memory(self._name, size, str(self._matrices[0][0].dtype).removeprefix("torch."))
        size += sum(matrix.nbytes for matrix in self._quantised)
        if self._device.type == "cuda" and size > (free := torch.cuda.mem_get_info(self._device)[0]):
            raise InputError(
                f"{self._name} needs {format_size(size)}, but {self._device} has {format_size(free)} free. "
                "Choose a quantised checkpoint, or spread it with --tensor-parallel or --pipeline-parallel."
            )
        with progress(f"Loading {self._name}", size, in_bytes=True, shown=self._shown) as advance:
            for tensor, source in self._matrices:
                rows, cols = tensor.resize_(source.shape).shape
                chunk = max(1, _CHUNK_VALUES // cols)
                for first in range(0, rows, chunk):
                    tensor[first : first + chunk] = torch.from_numpy(source.floats(first, min(first + chunk, rows)))
                if not tensor.sum(1, dtype=torch.float32).isfinite().all():
                    raise self._damaged(source)
                advance(tensor.nbytes)
            for matrix in self._quantised:
                if not matrix.load():
                    raise self._damaged(matrix.source)
                advance(matrix.nbytes)

    def _damaged(self, source: MatrixSource) -> InputError:
        return InputError(
            f"Tensor {source.name!r} of {self._name} holds values that are not finite. "
            "The checkpoint is damaged: download or save it again."
        )


class TorchProgram:
    def __init__(self, forward: Forward, caches: Caches, device: torch.device, step: type[PagedStep]) -> None:
        self._graph = trace(forward)
        self._step = step
        self._caches = caches
        self._device = device

    def run(self, spans: Sequence[Span], **inputs: Floats) -> dict[str, Floats]:
        inputs |= look_up(self._graph.tables, spans)
        with torch.no_grad():
            given = {name: torch.tensor(rows, device=self._device) for name, rows in inputs.items()}
            results = replay(self._graph, self._step(spans, self._caches, given, self._device))
            return {name: cast(torch.Tensor, x).float().contiguous().cpu().numpy() for name, x in results.items()}


def _compiled_step() -> type[PagedStep]:
    """Fuses the ops that are made of several and see only their own rows, so that one kernel serves every pass."""
    fused = {name: torch.compile(getattr(PagedStep, name), dynamic=True) for name in ("rms_norm", "gate")}
    return type("CompiledStep", (PagedStep,), fused)


def _use_one_thread_from_now_on() -> None:
    """In a forked child, OpenMP would wait for ever for the parent's threads."""
    TorchBackend.forked = True
    torch.set_num_threads(1)


class TorchBackend:
    forked = False
    name = "torch"
    on_host = True
    precisions: tuple[Precision, ...] = ("float32", "bfloat16")

    def __init__(self, device: str, threads: int, *, compiled: bool = False, as_on_gpu: bool = False) -> None:
        try:
            self.device = torch.device(device)
            torch.zeros(1, device=self.device).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).partition("\n")[0][:200]
            raise InputError(f"PyTorch cannot use the device {device!r} ({reason}). Try --device cpu.") from None
        self._step = _compiled_step() if compiled else PagedStep
        self.keeps_codes = as_on_gpu or self.device.type != "cpu"
        if self.keeps_codes:
            self.precisions = ("bfloat16", "float32")
        if self.device.type == "cuda":
            self.device = torch.zeros(1, device=self.device).device  # with its index
            torch.cuda.set_device(self.device)
        self.threads = 1 if self.forked else threads
        torch.set_num_threads(self.threads)
        if self.threads > 1:
            at_fork(after_in_child=_use_one_thread_from_now_on)
        self.description = str(self.device)
        self._sampling = _core.Runtime(1, "")

    def store(self, origin: Origin, *, cached: bool = True) -> Store:
        return TorchStore(origin, self.device, shown=cached)

    def device_memory(self) -> int | None:
        return device_memory(self.device)

    def cache_room(self, weight_bytes: int, sharers: int = 1) -> int:
        if self.device.type == "cuda":
            return int(_CACHE_SHARE * torch.cuda.mem_get_info(self.device)[0])
        return host_room(weight_bytes, sharers)

    def page_bytes(self, kind: CacheKind, layers: int, precision: CachePrecision) -> int:
        precision = kept_as(kind, precision)
        head_bytes = kind.head_dim * _CACHE_TYPES[precision].itemsize + 2 * (precision == "int8")
        return PAGE_SLOTS * layers * 2 * kind.heads * head_bytes

    def page_storage(self, kind: CacheKind, layers: int, precision: CachePrecision, pages: int) -> PageStorage:
        if precision == "float8" and self.device.type == "mps":
            raise InputError("mps has no 8-bit floats. Leave --kv-precision out.")
        precision = kept_as(kind, precision)
        storage = CodedPages if precision == "int8" else TorchPages
        return storage(kind, layers, pages, _CACHE_TYPES[precision], self.device)

    def state_bytes(self, layers: Sequence[StateKind]) -> tuple[int, int]:
        state, record = sum(math.prod(state_shape(k)) for k in layers), sum(sum(input_widths(k)) for k in layers)
        return state * torch.float32.itemsize, record * torch.float32.itemsize

    def state_storage(self, layers: Sequence[StateKind], room: StateRoom) -> StateStorage:
        return TorchStates(layers, room, self.device)

    def compile(self, forward: Forward, storages: Sequence[Storage]) -> Program:
        return TorchProgram(forward, Caches.of(storages), self.device, self._step)

    def runner(self, program: TargetProgram) -> Runner:
        return CpuRunner(program)

    def sampler(self, settings: _core.SamplingSettings, prompt: Sequence[int]) -> _core.Sampler:
        return _core.Sampler(self._sampling, settings, prompt)
