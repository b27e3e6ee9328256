"""Products with weight matrices, plain or quantised.

The weights are the left operand of `tl.dot`, at least 64 channels of them, and the rows the right one. So every tile
uses one family of instructions, and each sum is one chain over its inputs in order, however many rows there are.

A narrow matrix has too few tiles to keep a GPU busy, so its inputs are cut into parts, by its shape alone. With few
rows each part has programs of its own, and whoever reads the parts adds them. With many, one program adds them, in the
same order.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.triton import formats
from outrider.backends.triton.decoding import STRIPE, decode, factors_of
from outrider.backends.triton.launch import ceil_div, chip_of, empty_rows, kernel, launch, power_of_two, round_up
from outrider.backends.triton.numbers import activate, narrowed
from outrider.backends.triton.rowwise import take_rows
from outrider.backends.triton.transforms import reordered, rotated
from outrider.backends.triton.weights import DeviceMatrix
from outrider.graph.ops import ClampedSwiglu, Gating

_FEW_ROWS = 64
_NARROW = 64  # channels of a tile for few rows
_PROGRAMS = 128  # that fill the largest GPUs. Decoding takes twice as many, to hide its latency.
_DEEPEST = 256  # inputs of a tile
_SHORTEST_PART = 512
_JOINED = 1024  # values


def embed(table: DeviceMatrix, tokens: Tensor) -> Tensor:
    if table.format is None:
        return take_rows(table.values, tokens)
    assert table.order is None and not table.hadamard
    (size, width), run = table.shape, formats.pairs_in_a_run(chip_of(tokens.device))
    result, depth = empty_rows(len(tokens), width, tokens.device), min(power_of_two(width, formats.UNIT), _DEEPEST)
    constants = {"FORMAT": table.format, "SIZE": size, "WIDTH": width, "DEPTH": depth, "RUN": run}
    launch(_embed, (len(tokens), ceil_div(width, depth)), table.values, tokens, result, result.stride(0), **constants)
    return result


def parts_of(matrices: Sequence[DeviceMatrix]) -> int:
    """The fewest equal parts that fill a GPU, or else the most. Matrices that more than half fill it stay whole."""
    tiles, inputs = sum(ceil_div(matrix.shape[0], _NARROW) for matrix in matrices), matrices[0].shape[1]
    programs = _PROGRAMS * (2 if any(matrix.format for matrix in matrices) else 1)
    if 2 * tiles > programs or any(matrix.columns != inputs for matrix in matrices):
        return 1
    counts = [count for count in range(2, 9) if inputs % (count * _DEEPEST) == 0 and inputs >= count * _SHORTEST_PART]
    return next((count for count in counts if count * tiles >= programs), max(counts, default=1))


def linear(x: Tensor, matrices: Sequence[DeviceMatrix], parts: int = 1) -> list[Tensor]:
    """Each matrix's parts, in float32. Neighbours that read alike share a launch, and their results a buffer."""
    results = []
    for _, alike in groupby(matrices, lambda matrix: matrix.reading):
        results += _run(x, list(alike), torch.float32, parts, GATED=False, **gating_of(None))
    return results


def gated_linear(
    x: Tensor, gate: DeviceMatrix, up: DeviceMatrix, function: Gating | None, dtype: torch.dtype
) -> Tensor:
    if gate.reading != up.reading:
        gates, ups = linear(x, [gate, up])
        return joined(gates, ups, function, dtype)
    return _run(x, [gate, up], dtype, 1, GATED=True, **gating_of(function))[0]


def joined(gates: Tensor, ups: Tensor, function: Gating | None, dtype: torch.dtype) -> Tensor:
    """For a gate and an up projection that cannot share a kernel."""
    result, width = empty_rows(len(ups), ups.shape[1], ups.device, dtype), ups.shape[1]
    operands = gates, gates.stride(0), ups, ups.stride(0), result, result.stride(0)
    launch(_join, (len(ups), ceil_div(width, _JOINED)), *operands, WIDTH=width, BLOCK=_JOINED, **gating_of(function))
    return result


def gating_of(function: Gating | None) -> dict[str, Any]:
    """The constants of `join_gated`."""
    if isinstance(function, ClampedSwiglu):
        return {"FUNCTION": None, "LIMIT": float(function.limit), "SLOPE": float(function.slope)}
    return {"FUNCTION": function, "LIMIT": None, "SLOPE": None}


def tile_of(matrix: DeviceMatrix, rows: int, *, gated: bool) -> dict[str, Any]:
    """The constants of `multiply_tile`. Few rows get narrow, deep tiles, to keep many bytes in flight everywhere."""
    chip, size = chip_of(matrix.values.device), matrix.product_type.itemsize
    bits = sum(field.bits / field.span for field in matrix.format.fields.values()) if matrix.format else 8 * size
    bits *= 1 + gated
    if matrix.product_type == torch.float32:  # which tensor cores would round
        rows, channels, depth = 16, _NARROW, 64
    elif rows <= _FEW_ROWS:
        rows, channels = power_of_two(rows, 16), _NARROW
        depth = 64 if bits > 20 or (gated and rows > 16) else 128 if bits > 7 or rows > 16 else _DEEPEST
    else:  # Decoded weights take registers, of which two sums of the largest tile leave too few.
        crowded = matrix.format and (gated or _fills_registers(matrix.format))
        rows, channels, depth = 64 if crowded else 128, 128, 64
    stage = int(rows * size + channels * bits / 8) * depth
    stages = min(chip.shared_bytes // stage, 2 if matrix.product_type == torch.float32 else 4)
    tile = {"ROWS": rows, "CHANNELS": channels, "DEPTH": depth, "num_stages": stages, "num_warps": channels // 16}
    return {"FORMAT": matrix.format, "INPUTS": matrix.columns, "RUN": formats.pairs_in_a_run(chip), **tile}


def _fills_registers(stored: formats.Format) -> bool:
    """Even beside one sum: two planes of codes, and a float offset for each small block, as in Q5_1."""
    return bool(stored.codes.high_bits and stored.offset and not stored.minimum)


def _run(x: Tensor, matrices: Sequence[DeviceMatrix], dtype: torch.dtype, parts: int, **constants: Any) -> list[Tensor]:
    x = rotated(x, matrices[0])
    if matrices[0].order is not None:
        x = reordered(x, matrices[0].order)
    tile = tile_of(matrices[0], len(x), gated=constants["GATED"])
    sizes = tuple(matrix.shape[0] for matrix in (matrices[:1] if constants["GATED"] else matrices))
    *firsts, width = accumulate((round_up(size, tile["CHANNELS"]) for size in sizes), initial=0)
    grid = ceil_div(len(x), tile["ROWS"]), width // tile["CHANNELS"]  # Programs that run together share their weights.
    apart = parts if len(x) <= _FEW_ROWS or 2 * grid[0] * grid[1] <= chip_of(x.device).processors else 1
    result = empty_rows(len(x), apart * width, x.device, dtype)
    launch(
        _multiply,
        (*grid, apart),
        *(x, x.stride(0), tuple(matrix.values for matrix in matrices), result, apart * width, len(x)),
        SIZES=sizes,
        FIRSTS=(*firsts, width),
        PARTS=parts,
        APART=apart,
        **constants,
        **tile,
    )
    sums = [result[:, part * width : (part + 1) * width] for part in range(apart)]
    if apart < parts:
        sums += [result.new_zeros(width).expand(len(x), width)] * (parts - 1)
    return [part[:, first : first + size] for first, size in zip(firsts, sizes, strict=True) for part in sums]


@triton.jit
def join_gated(gate, up, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr):
    if LIMIT is None:
        result = activate(gate, FUNCTION) * up
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * activate(gate * SLOPE, "sigmoid") * (up + 1)
    return result


@triton.jit
def multiply_tile(
    x, has_row, matrix, other, first, size, part,
    PARTS: tl.constexpr, APART: tl.constexpr,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[CHANNELS, rows] for a matrix of `size` channels from `first` on, and the same for the `other`, if any.

    `x` points to each row, as [1, rows]. With `APART` programs for the parts, this one sums only its own.
    """
    STEPS: tl.constexpr = (INPUTS // PARTS + DEPTH - 1) // DEPTH
    # Channels past the end repeat the last, which spares the loop their masks.
    channel, depth = tl.minimum(first + tl.arange(0, CHANNELS)[:, None], size - 1), tl.arange(0, DEPTH)
    if FORMAT is None:
        starts = channel.to(tl.int64) * INPUTS + depth[None, :]
    else:
        stripe = tl.minimum(first // STRIPE + tl.arange(0, CHANNELS // STRIPE)[:, None], (size - 1) // STRIPE)
        starts = stripe.to(tl.int64) * FORMAT.words
    factors = _factors(matrix, channel, FORMAT)

    total = tl.zeros([CHANNELS, x.shape[1]], tl.float32)
    second = total
    # Two loops, since a branch that reads the sum would make sm_90 wait for each product before it starts the next.
    for done in range(PARTS // APART):
        running = tl.zeros_like(total)
        for step in range(STEPS):
            index = (part + done) * STEPS + step
            has_input = has_row if INPUTS % DEPTH == 0 else has_row & (depth < INPUTS - index * DEPTH)[:, None]
            inputs = tl.load(x + depth[:, None] + index * DEPTH, has_input, 0)
            weights = _weights(matrix + starts, index, FORMAT, INPUTS, DEPTH, RUN)
            running = tl.dot(weights, inputs, running, input_precision="ieee")
            if other is not None:
                weights = _weights(other + starts, index, FORMAT, INPUTS, DEPTH, RUN)
                second = tl.dot(weights, inputs, second, input_precision="ieee")
        total += running * factors  # As it starts from 0, a sum is never -0, and adding 0 to it changes no bit.
    if other is not None:
        second *= _factors(other, channel, FORMAT)
    return total, second


@triton.jit
def _weights(starts, index, FORMAT: tl.constexpr, INPUTS: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr):
    if FORMAT is not None:
        weights = decode(starts, index, FORMAT, DEPTH, RUN)
    elif INPUTS % DEPTH == 0:
        weights = tl.load(starts + index * DEPTH)
    else:
        weights = tl.load(starts + index * DEPTH, tl.arange(0, DEPTH)[None, :] < INPUTS - index * DEPTH, 0)
    return weights


@triton.jit
def _factors(matrix, channel, FORMAT: tl.constexpr):
    return factors_of(matrix, channel, FORMAT) if FORMAT is not None and FORMAT.has_factor else 1.0


@kernel
def _multiply(
    x, x_stride, matrices, result, result_stride, rows: int,
    SIZES: tl.constexpr, FIRSTS: tl.constexpr, PARTS: tl.constexpr, APART: tl.constexpr,
    GATED: tl.constexpr, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Matrix i fills a part's columns from `FIRSTS[i]` on. If `GATED`, there are two, for the same columns."""
    first, part = tl.program_id(1) * CHANNELS, tl.program_id(2) if APART > 1 else 0
    matrix, own, size = matrices[0], first, SIZES[0]
    for index in tl.static_range(1, len(SIZES)):
        later = first >= FIRSTS[index]
        matrix = tl.where(later, matrices[index], matrix)
        own, size = tl.where(later, first - FIRSTS[index], own), tl.where(later, SIZES[index], size)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]).to(tl.int64)
    total, up = multiply_tile(
        x + row * x_stride, row < rows, matrix, matrices[1] if GATED else None, own, size, part,
        PARTS, APART, FORMAT, INPUTS, RUN, CHANNELS, DEPTH,
    )  # fmt: skip
    if GATED:
        total = join_gated(total, up, FUNCTION, LIMIT, SLOPE)
    column = part * FIRSTS[len(SIZES)] + first + tl.arange(0, CHANNELS)[:, None]
    tl.store(result + row * result_stride + column, narrowed(total, result.dtype.element_ty), row < rows)


@kernel
def _join(
    gates, gate_stride, ups, up_stride, result, result_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gates + row * gate_stride + column, column < WIDTH, 0)
    values = join_gated(gate, tl.load(ups + row * up_stride + column, column < WIDTH, 0), FUNCTION, LIMIT, SLOPE)
    tl.store(result + row * result_stride + column, narrowed(values, result.dtype.element_ty), column < WIDTH)


@kernel
def _embed(
    table, tokens, result, result_stride,
    FORMAT: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Decodes the token's stripe, and keeps one channel. A token that is not in the table gives zeros."""
    row, index = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tl.load(tokens + row)
    known = tl.minimum(tl.maximum(token, 0), SIZE - 1)
    stripe = table + tl.full([1, 1], FORMAT.words, tl.int64) * (known // STRIPE)
    values = decode(stripe, index, FORMAT, DEPTH, RUN).to(tl.float32) * _factors(table, known, FORMAT)
    channel, column = tl.arange(0, STRIPE)[:, None], index * DEPTH + tl.arange(0, DEPTH)[None, :]
    place, _ = tl.broadcast(result + row * result_stride + column, channel)
    tl.store(place, tl.where(token == known, values, 0), (channel == known % STRIPE) & (column < WIDTH))
