"""The speculators library opens what training saves, and computes the same logits."""

from importlib import import_module

import pytest
import torch
from drivers import random_prompt
from tiny_models import EAGLE_TARGET

from outrider import SamplingParams
from outrider.backends.torch.backend import TorchBackend
from outrider.checkpoints import open_checkpoint
from outrider.engine.config import EngineConfig
from outrider.training.methods import unroll
from outrider.training.options import METHODS
from outrider.training.student import load_student, read_config
from outrider.training.teacher import Teacher

DEPTH = 3


def their_logits(folder, method, example, monkeypatch):
    """By depth and anchor. The library shows its logits only to its loss."""
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(folder, config=config).float().eval()
    # It takes the target's embedding only if its own holds a NaN, but transformers 5 leaves that memory uninitialised.
    model.embed_tokens.weight.fill_(torch.nan)
    model.load_verifier_weights()
    seen = []

    def note(logits, *_, **named):
        seen.append((logits[0], named))
        return torch.zeros(()), {}

    monkeypatch.setattr(import_module(f"speculators.models.{method}.core"), "compute_metrics", note)
    rows, shifted = len(example.features), method in ("eagle3", "peagle")
    inputs = {
        "hidden_states": example.features[None],
        "input_ids": example.tokens[None, shifted : rows + shifted],
        "document_ids": torch.zeros(1, rows, dtype=torch.long),
        "loss_mask": torch.ones(1, rows, dtype=torch.bool),
        "verifier_last_hidden_states": torch.zeros(1, rows, config.transformer_layer_config.hidden_size),
    }
    with torch.compiler.set_stance("force_eager"):
        if method == "eagle3":
            model(**inputs, ttt_steps=DEPTH)
            return {(d, row + 1): logits for d, (step, _) in enumerate(seen) for row, logits in enumerate(step)}
        if method == "peagle":
            model(**inputs, num_depths=DEPTH, down_sample_ratio=1.0)
            [(logits, named)] = seen
            return dict(
                zip(zip(named["depth"].tolist(), (named["anchor_pos"] + 1).tolist(), strict=True), logits, strict=True)
            )
        model(**inputs, max_anchors=rows - config.block_size)
    blocks = seen[0][0].unflatten(0, (-1, config.block_size))[:, int(not config.sample_from_anchor) :]
    return {(d, anchor): logits for anchor, block in enumerate(blocks) for d, logits in enumerate(block)}


@pytest.mark.heavy
@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_the_library_computes_the_same_logits(method, train, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.lineage._FEWEST_TOKENS", 256)
    with torch.enable_grad():
        train(tmp_path / "out", method=method, tokens=600)
    saved = open_checkpoint(tmp_path / "out")
    teacher = Teacher(EngineConfig(EAGLE_TARGET, threads=1), lambda target: read_config(saved, target).aux_layers)
    [(_, example)] = teacher.answer([random_prompt(6)], [SamplingParams(max_tokens=24, ignore_eos=True)])
    example = example.to(torch.device("cpu"))
    theirs = their_logits(tmp_path / "out", method, example, monkeypatch)
    student = load_student(open_checkpoint(tmp_path / "out"), teacher.target, TorchBackend("cpu", 1))
    ours = {
        (level.depth, anchor): logits
        for level in unroll(student, example, DEPTH)
        for anchor, logits in zip(level.anchors.tolist(), level.logits, strict=True)
    }
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 15 * DEPTH
    for place in shared:
        torch.testing.assert_close(ours[place], theirs[place], atol=2e-3, rtol=0)
