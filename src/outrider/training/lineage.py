"""Where the drafter of a run comes from, new or given as --init, and the form in which it is saved."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outrider.backends.torch.backend import TorchBackend
from outrider.checkpoints import Checkpoint, Config, open_checkpoint
from outrider.checkpoints.mask_embedding import MASK_EMBEDDING
from outrider.checkpoints.matrices import MatrixSource, chosen_rows
from outrider.checkpoints.rotation import read_rotation
from outrider.drafters.eagle3.config import GUESSES_RARE_TOKENS
from outrider.drafters.mtp import model as mtp_model
from outrider.drafters.mtp.drafter import config_of
from outrider.drafters.registry import open_drafter
from outrider.drafters.target_view import lends_rows
from outrider.errors import InputError
from outrider.models.registry import LoadedTarget
from outrider.training.copying import add_copying_heads
from outrider.training.folder import SUMMARY, RunFolder, compacted, in_bfloat16, write_drafter
from outrider.training.learner import Ranks, working_type
from outrider.training.options import Recipe, TrainingOptions
from outrider.training.speculators import convert, converted_name, method_of, speculators_config, vllm_obstacle
from outrider.training.student import Student, load_mtp_student, load_student, read_config
from outrider.training.teacher import Example

_SAMPLE_TOKENS = 16_000  # that a new drafter's first weights are fitted to

_MOST_TOKENS = 32_000
_FEWEST_TOKENS = 4096
_MOST_BESIDE_RARE = 8192  # The head is most of a pass, and a drafter seldom guesses a rare token that the text lacks.
_MOST_KEY_HEADS = 16


class Lineage:
    def __init__(self, options: TrainingOptions, init: Checkpoint | None = None) -> None:
        """`init` stands in for that of the options."""
        self._options = options
        self.init = open_drafter(options.init) if options.init else init
        self.method = options.method or "eagle3"
        self.config: dict[str, Any] = {}
        self.earlier: Config = Config({}, "")  # the summary of the run that made --init, if it was one of ours
        if self.init and (summary := self.init.side_file(SUMMARY)):
            self.earlier = Config.read(summary)

    def choose_aux_layers(self, target: LoadedTarget) -> tuple[int, ...]:
        """Settles the config as well."""
        self._target = target
        if self.init is None:
            # Any token will do as the mask if texts hardly hold it, and the last is the rarest or mere padding.
            mask, on_host = target.model.vocab_size - 1, self._options.device == "cpu"
            self.config = blank_config(target, self.method, self._options.recipe, mask, on_host=on_host)
            return default_aux_layers(target)
        config = read_config(self.init, target)
        if self._options.method not in (None, method_of(config)):
            raise InputError(f"{self.init.name} is a drafter of the method {method_of(config)}. Leave --method out.")
        if self.init.side_file(MASK_EMBEDDING):
            raise InputError(
                f"{self.init.name} keeps its mask in mask_embedding.pt, which training cannot continue from."
            )
        self.method = method_of(config)
        own = {key: value for key, value in self.init.config.values.items() if key != "quantization_config"}
        self.config = convert(config, target) or own
        if self.method == "dflash" and vllm_obstacle(self.config) and not self._options.compact:
            self.config = own  # The other layouts can mix causal layers with others in a way that vLLM follows.
        return config.aux_layers or (len(target.model.layers) + 1,)

    def student(
        self, folder: RunFolder, own: Iterator[Example], every: Iterator[Example], backend: TorchBackend, ranks: Ranks
    ) -> Student:
        """From this rank's first answers, and every rank's in order."""
        if self.init:
            return self._load(open_drafter(self.init.name), backend)
        if ranks.agree(not (folder.start / "model.safetensors").exists()):
            mass = token_mass(own, self._target.model.vocab_size)
            ranks.add_up([mass])
            if ranks.leads:
                self._write_blank(folder.start, mass, _sample(every))
            ranks.wait()
        start = open_checkpoint(folder.start)
        self.config = dict(start.config.values)  # A run that an earlier release began has that one's shapes.
        return self._load(start, backend)

    def throwaway_student(self, backend: TorchBackend) -> Student:
        """Of the same shape, for timing a step before there is any data."""
        if self.init:
            return self._load(open_drafter(self.init.name), backend)
        with tempfile.TemporaryDirectory() as folder:
            self._write_blank(Path(folder), torch.zeros(self._target.model.vocab_size), ())
            return self._load(open_checkpoint(folder), backend)

    def check_compact(self, student: Student) -> None:
        head = self._target.head_source
        rows = student.tokens[:64].tolist()
        theirs = torch.cat([torch.from_numpy(head.floats(row, row + 1)) for row in rows])
        ours = student.tensors["lm_head.weight"][: len(rows)].float().cpu()
        if (
            "speculators_config" not in self.config
            or ours.shape != theirs.shape
            or not torch.allclose(ours, theirs, rtol=0.02)
        ):
            raise InputError(
                "--compact leaves out the head, but this drafter's is not the target's own. Leave the option out."
            )

    def save(self, student: Student, folder: Path) -> None:
        rename = converted_name if "speculators_config" in self.config else str
        tensors = {rename(name): tensor for name, tensor in student.tensors.items()}
        if "d2t" in tensors and tensors["t2d"].all() and not tensors["d2t"].any():
            del tensors["d2t"], tensors["t2d"]  # They change nothing, and vLLM has no place for them.
        write_drafter(
            folder, *(compacted(self.config, tensors) if self._options.compact else (self.config, in_bfloat16(tensors)))
        )

    def _load(self, checkpoint: Checkpoint, backend: TorchBackend) -> Student:
        return load_student(checkpoint, self._target, backend, working_type(backend.device))

    def _write_blank(self, folder: Path, mass: torch.Tensor, sample: Sequence[Example]) -> None:
        write_drafter(folder, self.config, blank_tensors(self.config, self._target, mass, sample, self._options.seed))


class MtpLineage(Lineage):
    """Goes on from a model's own head. That is saved as a copy of the model with no other tensors."""

    init: Checkpoint

    def choose_aux_layers(self, target: LoadedTarget) -> tuple[int, ...]:
        self._target, config = target, config_of(self.init)
        self.config = {key: value for key, value in config.values.items() if key != "quantization_config"}
        return tuple(mtp_model.aux_layers(config))

    def student(
        self, folder: RunFolder, own: Iterator[Example], every: Iterator[Example], backend: TorchBackend, ranks: Ranks
    ) -> Student:
        return load_mtp_student(self.init, self._target, backend, working_type(backend.device))


def _sample(answers: Iterator[Example]) -> list[Example]:
    sample, tokens = [], 0
    while tokens < _SAMPLE_TOKENS and (example := next(answers, None)):
        sample.append(example)
        tokens += example.answer_length
    return sample


# A new drafter's config and first weights, in the speculators layout


def default_aux_layers(target: LoadedTarget) -> tuple[int, ...]:
    layers = len(target.model.layers)
    return tuple(sorted({min(2, layers), max(3 * layers // 4, 1), layers}))


def blank_config(
    target: LoadedTarget, method: str, recipe: Recipe, mask_token: int, *, on_host: bool = False
) -> dict[str, Any]:
    """A drafter that will run `on_host` may be lent rare tokens, and then needs fewer of its own."""
    model, eagle = target.model, method in ("eagle3", "peagle")
    heads, head_dim = _attention_heads(model.hidden_size, copying=eagle)
    layers = {
        "model_type": "llama" if eagle else "qwen3",
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": math.ceil(recipe.mlp_ratio * model.hidden_size / 64) * 64,
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads if eagle else _largest_divisor(heads, _MOST_KEY_HEADS),
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": model.max_positions,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7 if eagle else 1e5},
    }
    tokens = min(max(int(recipe.vocabulary_share * model.vocab_size) // 32 * 32, _FEWEST_TOKENS), _MOST_TOKENS)
    settings: dict[str, Any] = {"draft_vocab_size": min(tokens, model.vocab_size)}
    if method != "eagle3":
        settings["mask_token_id"] = mask_token
    if eagle:
        settings |= {"eagle_aux_hidden_state_layer_ids": default_aux_layers(target), "norm_before_residual": True}
        settings["fc_norm" if method == "eagle3" else "norm_before_fc"] = True
        if tokens < model.vocab_size and read_rotation(target.checkpoint, model.hidden_size) is None:
            settings[GUESSES_RARE_TOKENS] = True
            settings["draft_vocab_size"] = min(tokens, _MOST_BESIDE_RARE) if on_host and lends_rows(target) else tokens
    else:
        settings |= {"aux_hidden_state_layer_ids": default_aux_layers(target), "block_size": recipe.block_size}
        settings |= {"sample_from_anchor": method == "dspark", "sliding_window_non_causal": True}
    if method == "dspark":
        settings |= {"markov_rank": recipe.markov_rank, "markov_head_type": "vanilla"}
        settings |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    return speculators_config(method, target, layers, settings)


def _attention_heads(hidden: int, *, copying: bool) -> tuple[int, int]:
    """How many, and how wide."""
    dim, width = 128 if hidden >= 2048 else 64 if hidden >= 256 else 16, hidden
    if copying and hidden >= 576:  # A copying head needs a long key, to tell one place in the text from all others.
        dim, width = 256 if hidden >= 1024 else 192, max(min(hidden, 1024), hidden // 2)
    return _largest_divisor(hidden, width // dim), dim


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, max(most, 1) + 1) if number % n == 0)


def token_mass(examples: Iterable[Example], vocab_size: int) -> Tensor:
    """How much probability the target gave each token. Integers, so that the order of adding does not matter."""
    mass = torch.zeros(vocab_size, dtype=torch.long)
    for example in examples:
        mass.index_add_(0, example.top_tokens.flatten().long(), (example.top_logprobs.exp().flatten() * 1e6).long())
    return mass


def blank_tensors(
    config: dict[str, Any], target: LoadedTarget, mass: Tensor, sample: Sequence[Example], seed: int
) -> dict[str, Tensor]:
    """Without a `sample` of answers, only the shapes are of use."""
    layers, method = config["transformer_layer_config"], config["speculators_model_type"]
    hidden, inner, dim = layers["hidden_size"], layers["intermediate_size"], layers["head_dim"]
    queries, keys = dim * layers["num_attention_heads"], dim * layers["num_key_value_heads"]
    eagle, aux_count = method in ("eagle3", "peagle"), len(default_aux_layers(target))
    generator = torch.Generator().manual_seed(seed)

    def random(rows: int, cols: int, gain: float = 1.0) -> Tensor:
        return torch.randn(rows, cols, generator=generator) * gain / math.sqrt(cols)

    tokens = _likeliest_tokens(mass, config["draft_vocab_size"])
    tensors = {
        "fc.weight": random(hidden, aux_count * hidden, 0.5),
        "lm_head.weight": _rows(target, target.head_source, tokens),
    }
    # Logits of unit variance, whatever the scale of the target's head.
    tensors["norm.weight"] = torch.ones(hidden) / tensors["lm_head.weight"].norm(dim=1).mean()
    for index in range(layers["num_hidden_layers"]):
        inputs = 2 * hidden if eagle and index == 0 else hidden
        shapes = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (hidden, queries)}
        layer = {f"self_attn.{name}_proj": random(*shape, 0.5) for name, shape in shapes.items()}
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        layer |= {f"mlp.{name}_proj": random(*shape, 0.5) for name, shape in shapes.items()}
        layer |= {name: torch.ones(hidden) for name in ("input_layernorm", "post_attention_layernorm")}
        if not eagle:
            layer |= {f"self_attn.{name}_norm": torch.ones(dim) for name in "qk"}
        tensors |= {f"layers.{index}.{name}.weight": tensor for name, tensor in layer.items()}
    tensors["layers.0.hidden_norm.weight" if eagle else "hidden_norm.weight"] = torch.ones(hidden)
    if eagle and sample:
        embed = partial(_rows, target, target.model.embedding_source)
        add_copying_heads(tensors, layers, sample, embed, tokens, generator)
    # A late layer's features can be a hundred times the size of an early one's.
    sizes = _aux_sizes(sample, aux_count).repeat_interleave(hidden)
    if method == "eagle3":
        tensors |= {f"fc_norm.{index}.weight": torch.ones(hidden) for index in range(aux_count)}
    elif method == "peagle":
        tensors["input_norm.weight"] = sizes.square().mean().sqrt() / sizes
    else:
        tensors["fc.weight"] /= sizes / sizes.min()
    if method == "peagle":
        tensors["mask_hidden"] = (
            random(1, aux_count * hidden, math.sqrt(aux_count * hidden))[None] / tensors["input_norm.weight"]
        )
    if method == "dspark":
        rank = config["markov_rank"]
        tensors["markov_head.markov_w1.weight"] = random(len(mass), rank)
        tensors["markov_head.markov_w2.weight"] = torch.zeros(len(tokens), rank)
        tensors |= {
            "confidence_head.proj.weight": torch.zeros(1, hidden + rank),
            "confidence_head.proj.bias": torch.zeros(1),
        }
    if len(tokens) < len(mass):
        tensors["d2t"] = tokens - torch.arange(len(tokens))
    return tensors


def _likeliest_tokens(mass: Tensor, count: int) -> Tensor:
    """A few thousand answers miss many common words. Tokenizers number those early, which serves as a prior."""
    prior = 1 / (torch.arange(len(mass), dtype=torch.float64) + 100)
    score = mass / mass.sum().clamp(min=1) + 0.5 * prior / prior.sum()
    return score.topk(count).indices.sort().values


def _aux_sizes(sample: Sequence[Example], aux_count: int) -> Tensor:
    if not sample:
        return torch.ones(aux_count)
    rows = torch.cat([example.features[example.prompt_length - 1 :] for example in sample]).float()
    return rows.view(len(rows), aux_count, -1).square().mean(2).sqrt().median(0).values + 1e-6


def _rows(target: LoadedTarget, source: MatrixSource, tokens: Tensor) -> Tensor:
    rotation = read_rotation(target.checkpoint, target.model.hidden_size)
    distinct, places = tokens.unique(return_inverse=True)
    rows = chosen_rows(source, distinct.tolist(), source.name).floats(0, len(distinct))
    return torch.from_numpy(rotation.undo(rows) if rotation else rows)[places]
