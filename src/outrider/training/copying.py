"""Wires some heads of a new EAGLE layer to copy: find where the text ended like this before, and draft what followed.

Much of what a drafter gets right is repetition, and this is the skill that gradients are slowest to find. Row j holds
the features of token j and the embedding of token j + 1. So a query is a code of the embedding and a code of the
features before it. The key of row j is the same two codes as row j - 1 had them, recovered from the features of token
j. The value raises the logit of token j + 1.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider.training.teacher import Example

_HEAD_SHARE = 2 / 3
_CODE_SHARE = 0.24  # of the hidden size, at most, for a key's length. The codes take half as many channels again.
_SLOWEST_TURN = 0.0066  # radians a position. Faster rotary pairs would spoil a match a few hundred tokens back.
_PEAK = 21.0  # the score of a perfect match
_LOUDNESS = 1.8  # of the output, beside a residual of unit size
_MUTED = 0.25  # the final gain of the channels that hold codes, beside the others'


def add_copying_heads(
    tensors: dict[str, Tensor],
    layers: Mapping[str, Any],
    sample: Sequence[Example],
    embed: Callable[[Tensor], Tensor],
    vocabulary: Tensor,
    generator: torch.Generator,
) -> None:
    """`embed` gives the embeddings of token ids, and `vocabulary` is the token of each of the head's rows."""
    hidden, dim, heads = layers["hidden_size"], layers["head_dim"], layers["num_attention_heads"]
    turns = layers["rope_parameters"]["rope_theta"] ** -(torch.arange(dim) % (dim // 2) * 2 / dim)
    slowest = turns.argsort(stable=True)[: min(int((turns < _SLOWEST_TURN).sum()), int(_CODE_SHARE * hidden))]
    if not (width := len(slowest) // 2):
        return
    slowest, count = slowest[: 2 * width], round(heads * _HEAD_SHARE)
    features = [
        _normed(e.features[e.prompt_length - 1 :].float().unflatten(1, (-1, hidden))).flatten(1) for e in sample
    ]
    embedded = [_normed(embed(example.tokens[example.prompt_length :])) for example in sample]
    token_query, token_key, context_query, context_key = _codes(features, embedded, width)

    fc = tensors["fc.weight"]
    fc[: 3 * width] = torch.cat([token_key, context_key, context_query]) * _size(features[0] @ fc.T)
    gain = torch.ones(hidden)
    gain[: 3 * width] = _MUTED
    gain /= _size(gain)
    tensors["norm.weight"] *= gain

    # A projection of embeddings under which different tokens are nearly orthogonal.
    directions = torch.linalg.qr(torch.randn(hidden, count * dim, generator=generator)).Q
    carry = directions.T @ _whitening(torch.cat(embedded))
    carried = _normed(embed(vocabulary)) @ carry.T
    writer = _regression(tensors["lm_head.weight"] * gain, carried, 0.05).T
    writer *= _LOUDNESS / _size(carried @ writer.T)

    channels = functional.one_hot(hidden + torch.arange(3 * width), 2 * hidden).float()
    sharpness = math.sqrt(_PEAK * math.sqrt(dim) / (2 * width))
    q, k, v = (tensors[f"layers.0.self_attn.{name}_proj.weight"].view(heads, dim, -1)[:count] for name in "qkv")
    q *= 0.3
    k *= 0.3
    v *= 0.2
    q[:, slowest] = sharpness * torch.cat([functional.pad(token_query, (0, hidden)), channels[2 * width :]])
    k[:, slowest] = sharpness * channels[: 2 * width]
    v[:, :, :hidden] = carry.view(count, dim, hidden)
    tensors["layers.0.self_attn.o_proj.weight"][:, : count * dim] = writer


def _codes(features: Sequence[Tensor], embedded: Sequence[Tensor], width: int) -> tuple[Tensor, ...]:
    """Canonical correlation: what the next row's features keep best of a row's embedding, and of its features.

    Each is a pair of projections with unit variance, of the row and of the next.
    """
    tokens, before, after = _varying(embedded, 0), _varying(features, 0), _varying(features, 1)
    root = _root(after, features)

    def pair(rows: Tensor, own_root: Tensor) -> tuple[Tensor, Tensor]:
        cross = torch.linalg.solve_triangular(own_root, rows.T @ after / len(after), upper=False)
        cross = torch.linalg.solve_triangular(root, cross.T, upper=False).T
        left = _leading(cross, width)
        right = functional.normalize(cross.T @ left, dim=0)
        return _unwhitened(left, own_root), _unwhitened(right, root)

    return *pair(tokens, _root(tokens, embedded)), *pair(before, root)


def _varying(answers: Sequence[Tensor], first: int) -> Tensor:
    """What a whole answer has in common cannot tell its rows apart."""
    return torch.cat([(rows - rows.mean(0))[first : len(rows) - 1 + first] for rows in answers])


def _root(rows: Tensor, answers: Sequence[Tensor]) -> Tensor:
    """The Cholesky factor of the rows' covariance, made large along their mean so that no code has a constant part."""
    mean = torch.stack([answer.mean(0) for answer in answers]).mean(0)
    moments = (rows.T @ rows / len(rows)).addr_(mean, mean, alpha=4).double()
    # The fewer the rows, the more of a correlation is chance.
    moments.diagonal().add_((0.03 + 0.5 * min(rows.shape[1] / len(rows), 1)) * _size(rows) ** 2 + 1e-4)
    root: Tensor = torch.linalg.cholesky(moments)
    return root.float()


def _leading(matrix: Tensor, count: int) -> Tensor:
    """The first left singular vectors, by subspace iteration. A full decomposition would take minutes."""
    size = min(3 * count, len(matrix))
    basis = torch.randn(len(matrix), size, generator=torch.Generator().manual_seed(0))
    for _ in range(8):
        basis = torch.linalg.qr(matrix @ (matrix.T @ basis)).Q
    leading: Tensor = basis @ torch.linalg.svd(basis.T @ matrix, full_matrices=False).U[:, :count]
    return leading


def _unwhitened(directions: Tensor, root: Tensor) -> Tensor:
    solved: Tensor = torch.linalg.solve_triangular(root.T, directions, upper=True)
    return solved.T


def _normed(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def _size(x: Tensor) -> float:
    return math.sqrt(x.square().mean()) or 1.0


def _second_moments(x: Tensor, damping: float) -> Tensor:
    moments = (x.T @ x).double() / len(x)
    return moments + damping * _size(x) ** 2 * torch.eye(len(moments))


def _whitening(x: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(_second_moments(x, 0.05))
    whitening: Tensor = ((vectors * values.rsqrt()) @ vectors.T).float()
    return whitening / _size(x @ whitening)


def _regression(x: Tensor, y: Tensor, damping: float) -> Tensor:
    """The matrix that maps rows of x nearest to those of y."""
    solved: Tensor = torch.linalg.solve(_second_moments(x, damping), (x.T @ y).double() / len(x))
    return solved.T.float()
