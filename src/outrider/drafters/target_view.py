"""The target as a trained head sees it: what the head may borrow, and how it reads the aux layers.

Heads are trained against unrotated targets, so whatever comes from a rotated one is turned back here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from outrider.backends.deferred import Unloaded
from outrider.checkpoints import Checkpoint
from outrider.checkpoints.matrices import DenseMatrix, DerivedMatrix, Floats, chosen_rows
from outrider.checkpoints.quantized.coded import renamed
from outrider.checkpoints.rotation import read_rotation
from outrider.drafters.vocabulary import read_tokens
from outrider.errors import InputError
from outrider.graph.ops import Matrix, Step, Tensor, Vector
from outrider.models.layers import Linear, RMSNorm
from outrider.models.registry import LoadedTarget
from outrider.models.target import Outline
from outrider.models.weights import Weights

# Our own config key: the head is the rows of the target's that `d2t` names, and is not stored.
BORROWS_HEAD_ROWS = "outrider_borrows_head_rows"

_SAMPLE_ROWS = 256


def lends_rows(target: LoadedTarget) -> bool:
    """A head that is no embedding may be quantised with reordered inputs, or lie on other ranks."""
    head = target.model.lm_head.weight
    return head is target.model.embed_tokens.table or (
        isinstance(target.head_source, DenseMatrix) and not isinstance(head, Unloaded)
    )


@dataclass(frozen=True)
class Fusion:
    """Turns one position's aux layers into one feature."""

    layers: int
    width: int  # of one layer
    unrotate: Linear | None
    input_norm: RMSNorm | None
    aux_norms: Sequence[RMSNorm]
    fc: Linear | None

    def __call__(self, step: Step) -> Tensor:
        x = step.input("features", self.layers * self.width)
        if self.unrotate:
            x = step.concat([self.unrotate(aux_layer, step) for aux_layer in self._split(x, step)])
        if self.input_norm:
            x = self.input_norm(x, step)
        if self.aux_norms:
            x = step.concat(
                [norm(aux_layer, step) for norm, aux_layer in zip(self.aux_norms, self._split(x, step), strict=True)]
            )
        return self.fc(x, step) if self.fc else x

    def _split(self, x: Tensor, step: Step) -> list[Tensor]:
        return [step.columns(x, index * self.width, self.width) for index in range(self.layers)]


class TargetView:
    def __init__(self, drafter: Checkpoint, target: LoadedTarget) -> None:
        self.drafter = drafter
        self.target = target
        self.model = target.model
        self.rotation = read_rotation(target.checkpoint, target.model.hidden_size)
        self.borrowed: list[str] = []
        self._copies: dict[Unloaded, Matrix] = {}
        self._unrotated_table: Matrix | None = None

    def check_fit(self, hidden_size: int, vocab_size: int, aux_layers: Sequence[int]) -> None:
        check_fit(self.drafter, self.target.outline, hidden_size, vocab_size, aux_layers)

    def fusion(
        self, weights: Weights, layers: int, outputs: int, input_norm: RMSNorm | None, aux_norms: Sequence[RMSNorm]
    ) -> Fusion:
        width, unrotate = self.model.hidden_size, None
        if self.rotation and not (input_norm or aux_norms):
            fc = Linear(weights.load(self.rotation.folded_into(weights.source("fc", outputs, layers * width)), "fine"))
        else:
            fc = weights.linear("fc", outputs, layers * width, grade="fine")
            if self.rotation:  # A norm's gain does not commute with the rotation, so it cannot be folded past one.
                unrotate = Linear(weights.load(self.rotation.as_linear(), "fine"))
        return Fusion(layers, width, unrotate, input_norm, aux_norms, fc)

    def embedding(self, weights: Weights, width: int) -> Matrix:
        """The drafter's own table or, failing that, the target's raw one."""
        if weights.has("embed_tokens") or width != self.model.hidden_size:
            return weights.matrix("embed_tokens", self.model.vocab_size, width, "fine")
        self.borrowed.append("embedding")
        return self.raw_table(weights)

    def head(self, weights: Weights, tokens: int, width: int) -> Linear:
        if self.drafter.config.flag(BORROWS_HEAD_ROWS, False) and self._head_fits(width):
            rows = read_tokens(self.drafter, tokens, self.model.vocab_size, None)
            if rows is not None:
                self.borrowed.append("head rows")
                name = f"head rows of {self.target.checkpoint.fingerprint}"
                # Not `load`, which beside stored codes would keep these at 16 bits.
                return Linear(weights.keep(chosen_rows(self.target.head_source, rows, name), weights.precision))
        if weights.has("lm_head") or (tokens, width) != (self.model.vocab_size, self.model.hidden_size):
            return weights.linear("lm_head", tokens, width)
        self.borrowed.append("head")
        if self.rotation is None:
            return Linear(self.whole_head(weights))
        if not self._was_tied():
            raise InputError(
                f"{self.drafter.name} borrows its target's head, but rotating {self.target.checkpoint.name} folded the "
                "final norm's gain into that head, and the gain is lost. Choose a drafter with a head of its own, or "
                "add the unrotated model's lm_head.weight to this one."
            )
        return Linear(self.raw_table(weights))

    def can_look_up_rows(self, width: int) -> bool:
        """Whether single rows of the target's head can be had cheaply, and fit a drafter as they are."""
        return self._head_fits(width) and lends_rows(self.target)

    def _head_fits(self, width: int) -> bool:
        """Rotating folds the final norm's gain into the head."""
        return self.rotation is None and width == self.model.hidden_size

    def whole_head(self, weights: Weights) -> Matrix:
        """Without the target's adapters."""
        return self._lent(self.model.lm_head.weight, weights)

    def raw_table(self, weights: Weights) -> Matrix:
        if self.rotation is None:
            return self._lent(self.model.embed_tokens.table, weights)
        if self._unrotated_table is None:
            name = f"embedding of {self.target.checkpoint.fingerprint} / rotation {self.rotation.digest}"
            source = DerivedMatrix(name, self.model.embedding_source.shape, self._unrotated_rows)
            self._unrotated_table = weights.load(source, "fine")
        return self._unrotated_table

    def linear(self, layer: Linear, weights: Weights) -> Linear:
        """One of the target's, without its adapters."""
        return Linear(self._lent(layer.weight, weights), _lent_vector(layer.bias, weights))

    def norm(self, norm: RMSNorm, weights: Weights) -> RMSNorm:
        return replace(norm, weight=_lent_vector(norm.weight, weights), bias=_lent_vector(norm.bias, weights))

    def require_final_norm(self) -> None:
        if self.rotation:
            raise InputError(
                f"{self.drafter.name} reads its target's final norm, whose gain was lost when "
                f"{self.target.checkpoint.name} was rotated. Choose a drafter that reads auxiliary hidden states."
            )

    def _lent(self, matrix: Matrix, weights: Weights) -> Matrix:
        """Of a target that is spread over several ranks, the drafter needs a copy."""
        if not isinstance(matrix, Unloaded):
            return matrix
        if matrix not in self._copies:
            name = f"{matrix.source.name} of {self.target.checkpoint.fingerprint}"
            self._copies[matrix] = weights.keep(renamed(matrix.source, name), matrix.precision)
        return self._copies[matrix]

    def _unrotated_rows(self, start: int, stop: int) -> Floats:
        rows = self.model.embedding_source.floats(start, stop)
        return self.rotation.undo(rows) if self.rotation else rows

    def _was_tied(self) -> bool:
        """If the head was the embedding, it is now the embedding with each channel scaled by the lost gain."""
        checkpoint, shape = self.target.checkpoint, self.model.embedding_source.shape
        if self.rotation is None or not checkpoint.has(name := checkpoint.text_modules.head):
            return True
        count = min(_SAMPLE_ROWS, shape[0])
        head = self.rotation.undo(checkpoint.matrix(name, *shape).floats(0, count))
        table = self._unrotated_rows(0, count)
        gain = (head * table).sum(0) / np.maximum((table * table).sum(0), 1e-30)
        return bool(np.linalg.norm(head - table * gain) < 0.2 * np.linalg.norm(head))

    def details(self) -> dict[str, str]:
        rotation = f"undone, from {self.rotation.path}" if self.rotation else "none"
        return {"borrowed": " and ".join(self.borrowed) or "nothing", "rotation": rotation}


def _lent_vector(vector: Vector | None, weights: Weights) -> Vector | None:
    """Those of a target that is spread over several ranks are still arrays."""
    return weights.constant(vector) if isinstance(vector, np.ndarray) else vector


def check_fit(
    drafter: Checkpoint, target: Outline, hidden_size: int, vocab_size: int, aux_layers: Sequence[int]
) -> None:
    if hidden_size != target.hidden_size:
        needs, has = f"hidden size {hidden_size}", target.hidden_size
    elif vocab_size != target.vocab_size:
        needs, has = f"a vocabulary of {vocab_size}", target.vocab_size
    elif not all(0 <= aux_layer <= target.layers for aux_layer in aux_layers):
        needs, has = f"the output of layers {list(aux_layers)}", target.layers
    else:
        return
    name, intended = target.checkpoint.name, named_target(drafter)
    raise InputError(
        f"{drafter.name} expects {needs}, but {name} has {has}. "
        f"Choose a drafter trained for {name}{f'; this one is for {intended}' if intended else ''}."
    )


def named_target(drafter: Checkpoint) -> str:
    """The target that a drafter's config names, if any."""
    return drafter.config.section("speculators_config").section("verifier").text("name_or_path", "")
