"""What the copying heads do before any training."""

import torch
from torch.nn import functional

from outrider.training.copying import add_copying_heads
from outrider.training.teacher import Example

HIDDEN, DIM, HEADS, VOCABULARY = 192, 64, 3, 40
LAYERS = {"hidden_size": HIDDEN, "head_dim": DIM, "num_attention_heads": HEADS, "rope_parameters": {"rope_theta": 1e7}}


def normed(x):
    return functional.rms_norm(x, x.shape[-1:])


def test_they_draft_what_followed_the_last_two_tokens_where_one_would_be_ambiguous():
    generator = torch.Generator().manual_seed(0)

    def random(rows, cols):
        return torch.randn(rows, cols, generator=generator) / cols**0.5

    table, as_own, as_earlier = (random(VOCABULARY, HIDDEN) for _ in range(3))

    def example(tokens):
        """Like a model's, these features hold their token, less of the one before, and much else."""
        features = as_own[tokens] + 0.5 * as_earlier[tokens.roll(1)] + 0.3 * random(len(tokens), HIDDEN)
        unused = torch.zeros(len(tokens) - 1, 1)
        return Example(tokens, features[:-1], unused, unused)

    shapes = {"q": (HIDDEN, 2 * HIDDEN), "k": (HIDDEN, 2 * HIDDEN), "v": (HIDDEN, 2 * HIDDEN), "o": (HIDDEN, HIDDEN)}
    tensors = {f"layers.0.self_attn.{name}_proj.weight": 0.5 * random(*shape) for name, shape in shapes.items()}
    tensors |= {"fc.weight": 0.5 * random(HIDDEN, HIDDEN), "lm_head.weight": table, "norm.weight": torch.ones(HIDDEN)}
    sample = [example(torch.randint(VOCABULARY, (100,), generator=generator)) for _ in range(30)]
    add_copying_heads(tensors, LAYERS, sample, table.__getitem__, torch.arange(VOCABULARY), generator)

    # Each token comes about three times in the passage, with other followers.
    passage = torch.randint(VOCABULARY, (120,), generator=generator)
    text = example(passage.repeat(2))
    feature = normed(normed(text.features) @ tensors["fc.weight"].T)
    rows = torch.cat([normed(table[text.tokens[1:]]), feature], 1)
    q, k, v, o = (tensors[f"layers.0.self_attn.{name}_proj.weight"] for name in "qkvo")
    q, k, v = ((rows @ matrix.T).view(-1, HEADS, DIM).transpose(0, 1) for matrix in (q, k, v))
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)
    drafted = ((feature + attended @ o.T) * tensors["norm.weight"] @ table.T).argmax(1)
    assert (drafted[121:-1] == text.tokens[123:]).float().mean() > 0.8
