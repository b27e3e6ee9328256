"""A step for training a drafter: many drafts branch off one sequence at once, and gradients flow through them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider.backends.torch.ops import TorchStep, attention, within_window
from outrider.backends.torch.recurrent import Recurrence, state_shape
from outrider.backends.torch.sparse import Sight
from outrider.graph.ops import CacheLayer, StateKind, StateLayer

TRUNK = -1
# On a processor, PyTorch compiles a bfloat16 product for each new shape, which takes longer than the product itself.
# Padded to multiples of these, shapes repeat.
_ROWS, _KEYS = 32, 64


@dataclass
class Memory:
    """The rows of the earlier steps over one sequence."""

    positions: list[Tensor] = field(default_factory=list)
    branches: list[Tensor] = field(default_factory=list)
    stored: dict[CacheLayer, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)
    records: dict[StateLayer[StateKind], list[Tensor]] = field(default_factory=dict)


class BranchingStep(TorchStep):
    """A row of the trunk sees the trunk up to itself. A row of branch n sees the trunk before position n, and its own
    branch. Every step must store in every layer."""

    def __init__(
        self,
        memory: Memory,
        tokens: Tensor,
        positions: Tensor,
        branches: Tensor | None = None,
        picked: Tensor | None = None,
        **inputs: Tensor,
    ) -> None:
        super().__init__(tokens, positions, inputs, picked)
        self._branches = torch.full_like(positions, TRUNK) if branches is None else branches
        self._memory = memory
        memory.positions.append(positions)
        memory.branches.append(self._branches)

    def linear(self, x: Any, matrices: Sequence[Any]) -> list[Any]:
        if not _compiles(matrices[0]):
            return super().linear(x, matrices)
        return [y[: len(x)] for y in super().linear(_padded(x.bfloat16(), _ROWS), matrices)]

    def store(self, layer: CacheLayer, keys: Any, values: Any) -> None:
        # `pool` may have stored this step's rows already.
        self._memory.stored.setdefault(layer, [])[len(self._memory.positions) - 1 :] = [(keys, values)]

    def attend(self, layer: CacheLayer, queries: Any, scale: float, *, causal: bool = True, sinks: Any = None) -> Any:
        positions, branches = torch.cat(self._memory.positions), torch.cat(self._memory.branches)
        visible = _visible(self.positions, self._branches, positions, branches, causal)
        keys, values = (torch.cat(parts) for parts in zip(*self._memory.stored[layer], strict=True))
        visible, rows = within_window(layer, visible, self.positions, positions), len(queries)
        if _compiles(queries):
            queries, keys, values = _padded(queries, _ROWS), _padded(keys, _KEYS), _padded(values, _KEYS)
            visible = _padded(functional.pad(visible, (0, len(keys) - len(positions))), _ROWS, True)
        return attention(layer, queries, keys, values, visible, scale, sinks)[:rows]

    def each_sequence(self, compute: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        def read(layer: CacheLayer, slots: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = (torch.cat(parts)[slots] for parts in zip(*self._memory.stored[layer], strict=True))
            return keys, values

        places = torch.cat(self._memory.positions), torch.cat(self._memory.branches)
        visible = _visible(self.positions, self._branches, *places, causal=True)
        return compute(Sight(visible, visible.shape[1], read), *tensors)

    def recur(self, layer: StateLayer[StateKind], recurrence: Recurrence, rows: Tensor) -> Tensor:
        """From the start each time, as a branch may leave the trunk anywhere."""
        records = self._memory.records.setdefault(layer, [])
        records.append(rows)
        places = torch.cat(self._memory.positions), torch.cat(self._memory.branches)
        sees = _visible(*places, *places, causal=True).tril()
        return recurrence(rows.new_zeros(state_shape(layer.kind)), torch.cat(records), sees)[-len(rows) :]


def _compiles(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bfloat16 and x.device.type == "cpu"


def _padded(rows: Tensor, multiple: int, value: float = 0) -> Tensor:
    return functional.pad(rows, (0, 0, 0, -len(rows) % multiple), value=value)


def _visible(at: Tensor, own: Tensor, positions: Tensor, branches: Tensor, causal: bool) -> Tensor:
    """Which of the `positions` in their `branches` the rows see, given where they are `at` in their `own`."""
    along = (branches == own[:, None]) & ((positions <= at[:, None]) | (not causal))
    return along | ((branches == TRUNK) & (positions < own[:, None]))
