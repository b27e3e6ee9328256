"""A table of hashed n-grams. It can be larger than the memory, so its rows are read where they lie, when needed."""

import os
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np
from numpy.typing import NDArray

from outrider.checkpoints.checkpoint import Checkpoint
from outrider.checkpoints.gguf.tensors import GgufTensor
from outrider.checkpoints.matrices import Floats
from outrider.checkpoints.quantized.coded import FP4, FP8, Bytes, unpack
from outrider.checkpoints.quantized.encoding import FLOATS, Module, read_positive
from outrider.checkpoints.quantized.ggml import dequantise
from outrider.checkpoints.random_weights import RandomCheckpoint
from outrider.checkpoints.tensor import StoredTensor, damaged, reading
from outrider.errors import InputError
from outrider.system import read_at

Integers = NDArray[np.int64]

_FP4_GROUP = 16


@dataclass(frozen=True, eq=False)
class NgramTable:
    """For each length from 2 on, some heads hash a token's n-gram, each into its own range of rows."""

    name: str
    width: int  # of all heads' rows, side by side
    end_token: int  # hides all that came before it, and stands for that
    multipliers: Integers  # for the token, the one before, and so on
    sizes: Integers  # of each head's range
    offsets: Integers
    read: Callable[[Integers], Floats]

    @property
    def order(self) -> int:
        return len(self.multipliers)

    def rows(self, ngrams: Integers) -> Floats:
        hidden = np.logical_or.accumulate((ngrams[:, 1:] == self.end_token) | (ngrams[:, 1:] < 0), axis=1)
        tokens = np.hstack([ngrams[:, :1], np.where(hidden, self.end_token, ngrams[:, 1:])])
        hashes = np.bitwise_xor.accumulate(tokens * self.multipliers, axis=1)[:, 1:]
        numbers = hashes.repeat(len(self.sizes) // (self.order - 1), axis=1) % self.sizes + self.offsets
        values = self.read(numbers.ravel())
        if not np.isfinite(values).all():
            raise InputError(
                f"The table {self.name!r} holds values that are not finite. "
                "The checkpoint is damaged: download or save it again."
            )
        return values.reshape(len(ngrams), self.width)


def open_ngram_table(
    checkpoint: Checkpoint, name: str, order: int, heads: int, head_width: int, end_token: int
) -> NgramTable:
    """`heads` counts those of all lengths."""
    if isinstance(checkpoint, RandomCheckpoint):
        made_up = np.ones(order, np.int64), np.ones(heads, np.int64), np.zeros(heads, np.int64)
        return NgramTable(name, heads * head_width, end_token, *made_up, lambda n: np.ones((len(n), head_width), "f"))
    module = Module(checkpoint, name)
    checkpoint.ignore(rf"{re.escape(name)}\.(hashstats_\w+|token_lookup)")  # left over from training
    multipliers = module.take("layer_multipliers", (order,), "int64").read()
    sizes = module.take("ngram_heads_vocab_sizes", (heads,), "int64").read()
    offsets = module.take("ngram_heads_offsets", (heads,), "int64").read()
    rows, read = _open_rows(Module(checkpoint, f"{name}.ngram_embedding"), head_width)
    if sizes.min() < 1 or offsets.min() < 0 or (sizes > rows - offsets).any():
        raise InputError(
            f"In {checkpoint.name}, the heads of {name!r} do not fit the {rows:,} rows of its table. "
            "A shard is missing or the checkpoint is damaged: download or save it again."
        )
    return NgramTable(name, heads * head_width, end_token, multipliers, sizes, offsets, read)


def _open_rows(table: Module, width: int) -> tuple[int, Callable[[Integers], Floats]]:
    """How many rows there are, and a function that reads some. The tensors decide the format, not the config."""
    numbered = list(takewhile(lambda shard: table.find(f"{shard}weight"), (f"shard_{n}." for n in count())))
    shards = numbered or [""]
    first = table.checkpoint.take(f"{table.name}.{shards[0]}weight", (None, None))

    def plane(part: str, columns: int, kind: str) -> _Plane:
        return _Plane([table.take(shard + part, (None, columns), kind) for shard in shards])

    kind = first.element.name
    if kind == "uint8" and width % _FP4_GROUP == 0:
        codes, scales = plane("weight", width // 2, kind), plane("weight_scale", width // _FP4_GROUP, "float8_e4m3fn")
        factor = np.float32(read_positive(table.take_one("weight_scale_2", *FLOATS)))
        return min(
            codes.count, scales.count
        ), lambda rows: FP4[unpack(codes.read(rows), 4)] * (FP8[scales.read(rows)] * factor).repeat(_FP4_GROUP, axis=1)
    stored = plane("weight", width, kind if kind in (*FLOATS, "float8_e4m3fn") else "bfloat16")
    if isinstance(first, GgufTensor) and first.type.weights > 1:
        return stored.count, lambda rows: dequantise(first.type, stored.read(rows))
    if kind == "float8_e4m3fn":
        values = FP8 * np.float32(read_positive(table.take_one("weight_scale", *FLOATS)))
        return stored.count, lambda rows: values[stored.read(rows)]
    return stored.count, lambda rows: stored.read(rows).view(first.dtype).astype(np.float32)


class _Plane:
    """The rows of some tensors, one after another. The files stay open, so on Unix they may be moved or deleted.

    A memory map would count the rows' surroundings as resident, and kill the process if a file shrank.
    """

    def __init__(self, shards: Sequence[StoredTensor]) -> None:
        first = shards[0]
        self._size = first.row_bytes if isinstance(first, GgufTensor) else first.shape[1] * first.element.itemsize
        self._shards = shards
        self._starts = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self._origins = np.array([shard.offset for shard in shards]) - self._starts[:-1] * self._size
        self.count = int(self._starts[-1])
        opened: dict[object, int] = {}
        for shard in shards:
            if shard.strides is not None:
                raise InputError(f"Tensor {shard.name!r} in {shard.file.path} is not contiguous. Save it again.")
            if shard.file not in opened:
                with reading(shard.file.path) as file:
                    opened[shard.file] = os.dup(file.fileno())
                weakref.finalize(self, os.close, opened[shard.file])
        self._descriptors = np.array([opened[shard.file] for shard in shards])

    def read(self, rows: Integers) -> Bytes:
        shards, size = np.searchsorted(self._starts, rows, side="right") - 1, self._size
        places = list(
            zip(self._descriptors[shards].tolist(), (self._origins[shards] + rows * size).tolist(), strict=True)
        )
        if sys.platform == "linux":
            for descriptor, offset in places:  # so that the disk fetches them all at once
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        found = [read_at(descriptor, size, offset) for descriptor, offset in places]
        if len(content := b"".join(found)) < len(rows) * size:
            short = self._shards[shards[np.argmin(list(map(len, found)))]]
            raise damaged(short.file.path, "it was truncated while in use")
        return np.frombuffer(content, np.uint8).reshape(len(rows), size)
