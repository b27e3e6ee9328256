"""The ops in PyTorch. Tensors may have batch axes in front of [rows, width]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from outrider.backends.torch import recurrent, sparse
from outrider.backends.torch.quantised import Quantised
from outrider.graph.ops import (
    Activation,
    CacheLayer,
    ClampedSwiglu,
    ConvKind,
    DeltaKind,
    Expert,
    Gating,
    HostTable,
    LowRank,
    Rope,
    Routing,
    StateKind,
    StateLayer,
)

_MOST_SCORES = 1 << 23
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "softplus": lambda x: functional.softplus(x.float()).to(x.dtype),
    "tanh": torch.tanh,
    "signed_sqrt": lambda x: x.sign() * x.abs().clamp(min=1e-6).sqrt(),
}


class TorchStep(ABC):
    """Everything but attention and recurrence, which decide what kind of step this is.

    Parameters are typed `Any` where the interface has an opaque handle; here all of those are tensors.
    """

    def __init__(self, tokens: Tensor, positions: Tensor, inputs: Mapping[str, Tensor], picked: Tensor | None) -> None:
        self.tokens = tokens
        self.positions = positions
        self.adapters: Tensor | None = None  # each row's choice, or -1
        self.long_rope: Tensor | None = None  # for each row
        self.first_rows = [0]  # of the spans
        self._inputs = inputs
        self._picked = picked
        self._has_picked = False
        self._angles: dict[object, tuple[Tensor, Tensor]] = {}

    def add(self, x: Any, y: Any) -> Any:
        return x + y

    def scale(self, x: Any, factor: float) -> Any:
        return x * factor

    def constant(self, vector: Any) -> Any:
        return vector

    def linear(self, x: Any, matrices: Sequence[Any]) -> list[Any]:
        return [m.multiply(x) if isinstance(m, Quantised) else functional.linear(x.to(m.dtype), m) for m in matrices]

    def rms_norm(self, x: Any, gain: Any, width: int, epsilon: float) -> Any:
        groups = x.float().unflatten(-1, (-1, width))
        groups = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + epsilon)
        if gain is not None:
            groups = groups * (gain if len(gain) == width else gain.view(-1, width))
        return groups.flatten(-2).to(x.dtype)

    def activate(self, function: Activation, x: Any) -> Any:
        return _FUNCTIONS[function](x)

    def gate(self, function: Activation | None, x: Any, y: Any) -> Any:
        x = x if function is None else _FUNCTIONS[function](x)
        if x.shape[-1] == y.shape[-1]:
            return x * y
        return (x.unflatten(-1, (y.shape[-1], -1)) * y.unsqueeze(-1)).flatten(-2)

    def concat(self, parts: Sequence[Any]) -> Any:
        return torch.cat(list(parts), dim=-1)

    def experts(self, x: Any, logits: Any, routing: Routing, experts: Sequence[Expert], function: Gating) -> Any:
        rows, (chosen, weights) = x.flatten(0, -2), route(logits.flatten(0, -2), routing)
        results = rows.new_zeros(*chosen.shape, rows.shape[-1])
        for index in chosen.unique().tolist():
            row, rank = (chosen == index).nonzero(as_tuple=True)
            expert, weight = experts[index], weights[row, rank, None]
            gate, up, down = (partial(self._affine, *pair) for pair in zip(expert.matrices, expert.biases, strict=True))
            given = rows[row] * weight if routing.on_input else rows[row]
            y = down(self.join_gated(function, gate(given), up(given)))
            results[row, rank] = (y if routing.on_input else y * weight).to(results.dtype)
        return results.sum(1).view_as(x)

    def join_gated(self, function: Gating, gate: Tensor, up: Tensor) -> Any:
        if not isinstance(function, ClampedSwiglu):
            return self.gate(function, gate, up)
        gate, up = gate.clamp(max=function.limit), up.clamp(-function.limit, function.limit)
        return gate * torch.sigmoid(gate * function.slope) * (up + 1)

    def _affine(self, matrix: Any, bias: Any, x: Tensor) -> Any:
        [y] = self.linear(x, [matrix])
        return y if bias is None else y + bias

    def adapt(self, x: Any, y: Any, adapters: Sequence[LowRank | None]) -> Any:
        if self.adapters is None:
            return y
        choices = self.adapters[self._picked] if self._has_picked else self.adapters
        for index, pair in enumerate(adapters):
            if pair is not None:
                [change] = self.linear(self.linear(x, [pair.a])[0], [pair.b])
                y = torch.where((choices == index)[..., None], y + change.to(y.dtype), y)
        return y

    def columns(self, x: Any, start: int, count: int, every: int = 0) -> Any:
        if every:
            return x.unflatten(-1, (-1, every)).narrow(-1, start, count).flatten(-2)
        return x.narrow(-1, start, count)

    def embed(self, table: Any) -> Any:
        return table.rows(self.tokens) if isinstance(table, Quantised) else functional.embedding(self.tokens, table)

    def look_up(self, table: HostTable) -> Any:
        return self._inputs[table.name]

    def input(self, name: str, width: int) -> Any:
        return self._inputs[name]

    def pick(self, x: Any) -> Any:
        self._has_picked = self._picked is not None  # Only the head comes after this, and may have an adapter.
        return x if self._picked is None else x.index_select(-2, self._picked)

    def preceding(self, x: Any) -> Any:
        shifted = x.roll(1, -2)
        shifted[..., self.first_rows, :] = 0
        return shifted

    def rotate(self, x: Any, rope: Rope) -> Any:
        key = rope.angles
        if key not in self._angles:
            frequencies, positions = torch.tensor(rope.frequencies, device=x.device), self.positions[..., None, None]
            if rope.long_frequencies and self.long_rope is not None:
                long = torch.tensor(rope.long_frequencies, device=x.device)
                frequencies = torch.where(self.long_rope[..., None, None], long, frequencies)
            angles = (positions - rope.lag if rope.lag else positions) * frequencies
            factor = rope.factor * growth(rope, positions)
            self._angles[key] = angles.cos() * factor, angles.sin() * factor
        cos, sin = self._angles[key]
        heads, pairs = x.unflatten(-1, (-1, rope.head_dim)), len(rope.frequencies)
        turning, rest = heads[..., : 2 * pairs], heads[..., 2 * pairs :]
        a, b = (turning[..., 0::2], turning[..., 1::2]) if rope.interleaved else turning.chunk(2, dim=-1)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if rope.interleaved else -2).flatten(-2)
        return torch.cat([turned.to(x.dtype), rest], dim=-1).flatten(-2)

    def pool(self, layer: CacheLayer, keys: Any, count: int) -> Any:
        self.store(layer, keys, keys)
        return self.each_sequence(lambda sight, rows: sparse.pooled(sight, layer, count), keys).to(keys.dtype)

    def attend_sparsely(
        self, layer: CacheLayer, queries: Any, scale: float, index: CacheLayer, probes: Any, size: int, groups: int
    ) -> Any:
        def attend(sight: sparse.Sight, queries: Tensor, probes: Tensor) -> Tensor:
            slots, visible = sparse.chosen_slots(sight, index, probes, size, groups)
            return attention(layer, queries, *sight.read(layer, slots), visible, scale, None, folded=True)

        return self.each_sequence(attend, queries, probes)

    def each_sequence(self, compute: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Give `compute` each sequence's `Sight` of the layers without a window, and its rows of the tensors."""
        raise NotImplementedError(f"{type(self).__name__} has no sparse attention.")

    def convolve(self, layer: StateLayer[ConvKind], x: Any, weights: Any, function: Activation | None = None) -> Any:
        y = self.recur(layer, partial(recurrent.convolve, layer.kind, weights), x.float())
        return (y if function is None else _FUNCTIONS[function](y)).to(x.dtype)

    def delta_rule(
        self, layer: StateLayer[DeltaKind], queries: Any, keys: Any, values: Any, log_decay: Any, beta: Any
    ) -> Any:
        rows = torch.cat([x.float() for x in (queries, keys, values, log_decay, beta)], dim=-1)
        return self.recur(layer, partial(recurrent.delta_rule, layer.kind), rows).to(values.dtype)

    def recur(self, layer: StateLayer[StateKind], recurrence: recurrent.Recurrence, rows: Tensor) -> Tensor:
        """Give the recurrence each sequence's state, and its rows since."""
        raise NotImplementedError(f"{type(self).__name__} keeps no recurrent state.")

    @abstractmethod
    def store(self, layer: CacheLayer, keys: Any, values: Any) -> None: ...

    @abstractmethod
    def attend(
        self, layer: CacheLayer, queries: Any, scale: float, *, causal: bool = True, sinks: Any = None
    ) -> Any: ...


def growth(rope: Rope, positions: Tensor) -> Tensor | float:
    return 1 + rope.growth * ((positions // rope.period).float() + 1).log() if rope.growth else 1.0


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their weights."""
    scores = logits.float().sigmoid() if routing.scores == "sigmoid" else logits.float().softmax(-1)
    chosen = (scores if routing.bias is None else scores + cast(Tensor, routing.bias)).topk(routing.top_k).indices
    weights = scores.gather(-1, chosen)
    if routing.normalise:
        weights = weights / weights.sum(-1, keepdim=True)
    return chosen, weights if routing.scales is None else weights * cast(Tensor, routing.scales)[chosen]


def attention(
    layer: CacheLayer,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    sinks: Tensor | None,
    *,
    folded: bool = False,
) -> Tensor:
    """Grouped-query attention. Keys and values are [keys, width], and `visible` is [rows, keys]."""
    heads, dim = layer.kind.heads, layer.kind.head_dim
    q, k, v = (torch.unflatten(x.to(queries.dtype), -1, (-1, dim)).transpose(-2, -3) for x in (queries, keys, values))
    mask = visible[..., None, :, :]
    # On a processor, the fused kernel's gradient takes several times as long as plain products, but keeps no scores.
    plainly = q.requires_grad and q.device.type == "cpu" and q.shape[-3] * mask.numel() <= _MOST_SCORES
    if sinks is None and not plainly:
        lone = q.ndim == 3  # the fused kernel needs a batch axis
        q, k, v, mask = (x[None] if lone else x for x in (q, k, v, mask))
        group = q.shape[-3] // heads
        if q.device.type == "cpu" and not folded:
            result = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        else:  # A GPU's fused kernels take a mask or grouped heads, but not both. So a group becomes more rows.
            q, mask = q.unflatten(-3, (heads, group)).flatten(-3, -2), mask.tile(group, 1)
            result = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
            result = result.unflatten(-2, (group, -1)).flatten(-4, -3)
        return (result[0] if lone else result).transpose(-2, -3).flatten(-2)
    if (group := q.shape[-3] // heads) > 1:
        k, v = (x.repeat_interleave(group, dim=-3) for x in (k, v))
    if sinks is None:
        scores = (q * scale) @ k.mT + torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)
        return (scores.softmax(-1) @ v).transpose(-2, -3).flatten(-2)
    scores = ((q @ k.mT).float() * scale).masked_fill(~mask, -torch.inf)
    sink = sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, sink], dim=-1).softmax(-1)[..., :-1]
    return (weights.to(q.dtype) @ v).transpose(-2, -3).flatten(-2)


def within_window(layer: CacheLayer, visible: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    if not layer.kind.window:
        return visible
    return visible & ((query_positions[..., :, None] - key_positions[..., None, :]).abs() < layer.kind.window)
