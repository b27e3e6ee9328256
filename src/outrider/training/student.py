"""A drafter's checkpoint, loaded by the serving code but into tensors that can learn."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider.backends.torch.backend import TorchBackend
from outrider.checkpoints import Checkpoint
from outrider.checkpoints.matrices import DerivedMatrix, Floats, MatrixSource, RowRange, StackedMatrix, read_floats
from outrider.drafters.block import config as block_config
from outrider.drafters.block import model as block_model
from outrider.drafters.block.heads import SlotHeads, load_heads
from outrider.drafters.eagle3 import config as eagle_config
from outrider.drafters.eagle3 import model as eagle_model
from outrider.drafters.mtp import model as mtp_model
from outrider.drafters.mtp.drafter import config_of
from outrider.drafters.overrides import Overrides
from outrider.drafters.target_view import TargetView
from outrider.drafters.vocabulary import read_tokens
from outrider.errors import InputError
from outrider.graph.ops import Matrix, Vector
from outrider.models.layers import Embedding, Linear
from outrider.models.registry import LoadedTarget
from outrider.models.weights import Grade, Weights

# They hold most of the weights and learn least, as the target's own rows already suit its hidden states.
_FROZEN = ("embed_tokens.weight", "lm_head.weight")
EXPERTS = ".experts."  # They are frozen too, since each would see few tokens.
_CHUNK_ROWS = 4096
_INIT_CHOICES = "Give an EAGLE-3, P-EAGLE, DFlash or DSpark drafter as --init."

DrafterConfig = eagle_config.Eagle3Config | block_config.BlockConfig


class _NamedWeights(Weights):
    """Keeps every tensor under the checkpoint's name for it. Matrices have the `dtype`, and the rest float32."""

    def __init__(self, checkpoint: Checkpoint, backend: TorchBackend, dtype: torch.dtype) -> None:
        super().__init__(checkpoint, backend, "float32")
        self.tensors: dict[str, Tensor] = {}
        self._device, self._dtype = backend.device, dtype

    def floats(self, name: str, *shape: int) -> Floats:
        values = super().floats(name, *shape)
        self.tensors[self.prefix + name] = torch.tensor(values, device=self._device)
        return values

    def learnable(self, name: str, *shape: int) -> Tensor:
        self.floats(name, *shape)
        return self.tensors[self.prefix + name].requires_grad_()

    def vector(self, name: str, size: int) -> Vector:
        return Vector(self.learnable(name, size))

    def matrix(self, name: str, rows: int, cols: int, grade: Grade = "coarse") -> Matrix:
        return Matrix(self._named(f"{self.prefix}{name}.weight", self.source(name, rows, cols)))

    def load(self, source: MatrixSource, grade: Grade = "coarse") -> Matrix:
        return Matrix(self._part(source))

    def _part(self, source: MatrixSource) -> Tensor:
        if isinstance(source, StackedMatrix):
            if (name := source.tensor.name) not in self.tensors:
                self.tensors[name] = torch.tensor(read_floats(source.tensor), dtype=self._dtype, device=self._device)
            return self.tensors[name][source.index]
        if not isinstance(source, RowRange):
            return self._read(source)
        if isinstance(source.whole, StackedMatrix):
            return self._part(source.whole).narrow(0, source.first, source.count)
        return self._named(self._fused, source.whole).narrow(0, source.first, source.count)

    def linears(self, name: str, *arguments: Any, **options: Any) -> list[Linear]:
        self._fused = f"{self._path(name)}.weight"
        return super().linears(name, *arguments, **options)

    def _named(self, name: str, source: MatrixSource) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = self._read(source).requires_grad_(name not in _FROZEN and EXPERTS not in name)
        return self.tensors[name]

    def _read(self, source: MatrixSource) -> Tensor:
        tensor = torch.empty(source.shape, dtype=self._dtype, device=self._device)
        for first in range(0, len(tensor), _CHUNK_ROWS):
            stop = min(first + _CHUNK_ROWS, len(tensor))
            tensor[first:stop] = torch.from_numpy(source.floats(first, stop))
        return tensor


class _TrainingView(TargetView):
    """Lends copies, since the target itself is on another back end; and the features arrive already unrotated."""

    def __init__(self, drafter: Checkpoint, target: LoadedTarget) -> None:
        super().__init__(drafter, target)
        self._turn, self.rotation = self.rotation, None

    def head(self, weights: Weights, tokens: int, width: int) -> Linear:
        if weights.has("lm_head") or width != self.model.hidden_size:
            return weights.linear("lm_head", tokens, width)
        rows = read_tokens(self.drafter, tokens, self.model.vocab_size, None)
        head = weights.load(self._unrotated(self.target.head_source))
        assert isinstance(head, Tensor) and isinstance(weights, _NamedWeights)
        weights.tensors["lm_head.weight"] = head if rows is None else head[rows]
        return Linear(Matrix(weights.tensors["lm_head.weight"]))

    def raw_table(self, weights: Weights) -> Matrix:
        return weights.load(self._unrotated(self.model.embedding_source))

    def _unrotated(self, source: MatrixSource) -> MatrixSource:
        turn = self._turn
        return DerivedMatrix(source.name, source.shape, lambda a, b: turn.undo(source.floats(a, b))) if turn else source


@dataclass(frozen=True)
class Student:
    network: eagle_model.Eagle3 | block_model.BlockNetwork | mtp_model.Mtp
    heads: SlotHeads | None
    tensors: dict[str, Tensor]  # all that is saved, by name
    tokens: Tensor  # the target's id for each logit
    columns: Tensor  # the reverse, with -1 for tokens that the drafter cannot propose
    target_head: MatrixSource | None  # if the drafter proposes a text's rare tokens with its rows

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}


def read_config(checkpoint: Checkpoint, target: LoadedTarget) -> DrafterConfig:
    layers = len(target.model.layers)
    if eagle_config.is_eagle3(checkpoint.config):
        config: DrafterConfig = eagle_config.read_config(checkpoint.config, layers, Overrides())
    elif block_config.is_block_drafter(checkpoint.config):
        config = block_config.read_config(checkpoint.config, target.outline, Overrides())
        if config.dflash2:
            raise InputError(f"{checkpoint.name} is a DFlash2 drafter, which cannot be trained. {_INIT_CHOICES}")
    else:
        kind = checkpoint.config.text("model_type", "unknown")
        raise InputError(f"{checkpoint.name} is of type {kind}, which cannot be trained as a drafter. {_INIT_CHOICES}")
    TargetView(checkpoint, target).check_fit(config.target_hidden_size, config.vocab_size, config.aux_layers)
    return config


def load_mtp_student(
    head: Checkpoint, target: LoadedTarget, backend: TorchBackend, dtype: torch.dtype = torch.float32
) -> Student:
    """It scores the whole vocabulary, with the target's embedding and head."""
    weights, model = _NamedWeights(head, backend, dtype), target.model
    table = weights.load(model.embedding_source)
    lm_head = table if target.head_source is model.embedding_source else weights.load(target.head_source)
    network = mtp_model.load_network(weights, config_of(head), Embedding(table, model.hidden_size))
    tokens = torch.arange(model.vocab_size, device=backend.device)
    return Student(replace(network, lm_head=Linear(lm_head)), None, weights.tensors, tokens, tokens, None)


def load_student(
    checkpoint: Checkpoint, target: LoadedTarget, backend: TorchBackend, dtype: torch.dtype = torch.float32
) -> Student:
    config, target_view = read_config(checkpoint, target), _TrainingView(checkpoint, target)
    weights = _NamedWeights(checkpoint, backend, dtype)
    network: eagle_model.Eagle3 | block_model.BlockNetwork
    target_head = None
    if isinstance(config, eagle_config.Eagle3Config):
        network, heads = eagle_model.load_network(weights, config, target_view, None), None
        if config.proposes_rare_tokens and TargetView(checkpoint, target).can_look_up_rows(network.embed_tokens.width):
            target_head = target.head_source
        if config.mask_token is not None:
            weights.learnable("mask_hidden", 1, 1, network.fuse.layers * network.fuse.width)
    else:
        network, heads = block_model.load_network(weights, config, target_view), load_heads(weights, config)
    listed = read_tokens(checkpoint, config.draft_vocab_size, config.vocab_size, None)
    checkpoint.ignore(r"verifier_.*|.*rotary_emb\.inv_freq")
    checkpoint.check_all_used()

    tokens = torch.tensor(np.arange(config.vocab_size) if listed is None else listed, device=backend.device)
    columns = torch.full((config.vocab_size,), -1, device=backend.device)
    columns[tokens] = torch.arange(len(tokens), device=backend.device)
    if listed is not None:
        weights.tensors |= {"d2t": tokens - torch.arange(len(tokens), device=backend.device), "t2d": columns >= 0}
    return Student(network, heads, weights.tensors, tokens, columns, target_head)
