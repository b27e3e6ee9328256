"""Each method learns, and what it learns is what the serving path computes."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from drivers import answer, open_driver, random_prompt
from programs import write_compact_eagle
from random_targets import OTHERS, write_random
from tiny_models import EAGLE_TARGET, FIXTURES, edited_copy

from outrider import InputError, SamplingParams
from outrider.backends.torch.backend import TorchBackend
from outrider.checkpoints import open_checkpoint
from outrider.drafters.eagle3.config import GUESSES_RARE_TOKENS
from outrider.training import learner, teacher
from outrider.training.lineage import blank_config
from outrider.training.methods import unroll
from outrider.training.objective import RareTokens, loss_of
from outrider.training.options import METHODS, Recipe
from outrider.training.student import load_student, read_config

DEPTH = 4
PUBLISHED = [
    path.parent
    for path in sorted(FIXTURES.glob("drafters/*/golden.json"))
    if not path.parent.name.startswith(("dflash2", "assistant", "mtp"))  # which are refused
]


@pytest.fixture(scope="module", params=METHODS)
def trained(request, train, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param) / "drafter"
    return folder, train(folder, method=request.param, tokens=5000, recipe={"held_out": 16})


class Spy:
    """Stands in for a request's sampler, and notes the logits of every draft token by anchor and path."""

    def __init__(self, context):
        self._tokens, self._sampler, self.logits = context.tokens, context.sampler, {}
        self.choose = self._sampler.choose

    def propose(self, logits, path, vocabulary, *options):
        tokens = vocabulary.tokens if vocabulary else range(len(logits))
        self.logits[len(self._tokens) - 1, tuple(path)] = dict(zip(tokens, logits.tolist(), strict=True))
        return self._sampler.propose(logits, path, vocabulary, *options)


def assert_training_computes_what_is_served(target, drafter, prompt, monkeypatch):
    monkeypatch.setattr(teacher, "FEATURE_TYPE", torch.float32)
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    driver = open_driver(target, drafter, draft_tokens=DEPTH)
    request = driver.request(prompt, params)
    request.context.sampler = spy = Spy(request.context)
    driver.results([request])

    writer = teacher.Teacher(driver.config, lambda _: driver.engine.drafter.aux_layers)
    [(_, example)] = writer.answer([prompt], [params])
    student = load_student(open_checkpoint(drafter), driver.target, TorchBackend("cpu", 1))
    example, depths = example.to(torch.device("cpu")), set()
    rare = RareTokens(student, example)
    tokens = [*student.tokens.tolist(), *rare.tokens.tolist()]
    with torch.no_grad():
        for level in unroll(student, example, DEPTH):
            for anchor, logits in zip(level.anchors.tolist(), rare.widened(level).tolist(), strict=True):
                path = tuple(request.tokens[anchor + 1 : anchor + 1 + level.depth])
                if (served := spy.logits.get((anchor, path))) is not None:
                    np.testing.assert_allclose(logits, [served.get(token, -np.inf) for token in tokens], atol=2e-3)
                    depths.add(level.depth)
    assert len(depths) >= 2


@pytest.mark.sweep(most=2)
@pytest.mark.heavy
def test_acceptance_rises_and_the_serving_path_confirms_it(trained):
    _, summary = trained
    rounds = [entry["tokens_per_round"] for entry in summary["history"]]
    assert max(rounds) > rounds[0] + 0.25
    assert summary["served"]["tokens_per_round"] == pytest.approx(max(rounds), rel=0.1)


@pytest.mark.heavy
def test_training_time_logits_equal_the_serving_paths(trained, monkeypatch):
    assert_training_computes_what_is_served(EAGLE_TARGET, trained[0], random_prompt(9), monkeypatch)


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["eagle3", "peagle"])
def test_a_reduced_vocabulary_is_trained_with_the_rare_tokens_it_is_served_with(method, train, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.lineage._FEWEST_TOKENS", 32)
    recipe = {"held_out": 16, "vocabulary_share": 0.1}
    summary = train(tmp_path / "out", method=method, tokens=2000, recipe=recipe)
    best = max(entry["tokens_per_round"] for entry in summary["history"])
    assert summary["served"]["tokens_per_round"] == pytest.approx(best, rel=0.05)
    assert_training_computes_what_is_served(EAGLE_TARGET, tmp_path / "out", random_prompt(9), monkeypatch)
    assert json.loads((tmp_path / "out" / "config.json").read_text())[GUESSES_RARE_TOKENS]


def test_the_loss_counts_a_rare_token_from_where_the_text_first_holds_it(tmp_path):
    reduced = write_compact_eagle(tmp_path / "reduced", layers=8)
    rare = write_compact_eagle(tmp_path / "rare", layers=8, rare=True)
    whole = edited_copy(reduced, tmp_path / "whole", config={"draft_vocab_size": 320}, tensors={"d2t": None})
    writer = teacher.Teacher(open_driver(EAGLE_TARGET).config, lambda _: (0, 8))
    [(_, example)] = writer.answer([random_prompt(60)], [SamplingParams(max_tokens=40, ignore_eos=True)])
    example, backend = example.to(torch.device("cpu")), TorchBackend("cpu", 1)
    ours, full, plain = (load_student(open_checkpoint(f), writer.target, backend) for f in (rare, whole, reduced))

    [level], expected = unroll(full, example, 1), 0
    for row, (anchor, logits) in enumerate(zip(level.anchors, level.logits, strict=True), 1):
        allowed = (torch.arange(320) % 3 == 0).index_fill(0, example.tokens[: anchor + 1], True)
        logprobs, top = logits - logits[allowed].logsumexp(0), example.top_tokens[row]
        expected -= (example.top_logprobs[row].softmax(0) * logprobs[top])[allowed[top]].sum().item()

    recipe = Recipe(depth=1, least_chance=0, negatives=5000)  # enough to draw every token
    found, without = (loss_of(each, example, recipe, torch.Generator().manual_seed(0)) for each in (ours, plain))
    assert found.item() == pytest.approx(expected, rel=1e-3)
    assert without.item() < 0.9 * expected


@pytest.mark.parametrize("name", ["eagle3", "dspark"])
def test_padded_bfloat16_gives_the_logits_and_gradients_of_float32(name, monkeypatch):
    drafter = open_checkpoint(FIXTURES / "release-0.1.0" / name)
    target = open_driver(EAGLE_TARGET).config
    writer = teacher.Teacher(target, lambda loaded: read_config(drafter, loaded).aux_layers)
    [(_, example)] = writer.answer([random_prompt(9)], [SamplingParams(max_tokens=37, ignore_eos=True, seed=0)])

    def computed(dtype):
        student = load_student(open_checkpoint(drafter.name), writer.target, TorchBackend("cpu", 1), dtype)
        logits = torch.cat([level.logits.float() for level in unroll(student, example.to("cpu"), DEPTH)])
        keys = student.tensors["layers.0.self_attn.k_proj.weight"]
        return logits.detach(), torch.autograd.grad(logits.logsumexp(1).sum(), keys)[0].float()

    rounded = computed(torch.bfloat16)
    monkeypatch.setattr("outrider.backends.torch.ops._MOST_SCORES", 0)  # so that the reference is the fused kernel's
    for found, expected in zip(rounded, computed(torch.float32), strict=True):
        assert 0 < (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("hidden", [64, 576, 896, 960, 1152, 2048, 2880, 5120])
def test_a_new_drafters_heads_divide_its_width_and_leave_one_that_does_not_copy(hidden):
    real = open_driver(EAGLE_TARGET).target
    model = SimpleNamespace(hidden_size=hidden, vocab_size=320, max_positions=64, layers=real.model.layers)
    config = blank_config(SimpleNamespace(model=model, checkpoint=real.checkpoint), "eagle3", Recipe(), 0)
    heads, dim = (config["transformer_layer_config"][key] for key in ("num_attention_heads", "head_dim"))
    assert (hidden % heads, heads >= 3, heads * dim <= hidden) == (0, True, True)


def test_a_new_drafters_vocabulary_is_small_only_where_it_is_lent_rare_tokens(monkeypatch):
    monkeypatch.setattr("outrider.training.lineage._FEWEST_TOKENS", 256)
    monkeypatch.setattr("outrider.training.lineage._MOST_BESIDE_RARE", 64)
    dense = open_driver(EAGLE_TARGET).target
    quantised = SimpleNamespace(model=dense.model, checkpoint=dense.checkpoint, head_source=object())
    cases = (dense, "eagle3", True), (dense, "eagle3", False), (dense, "dspark", True), (quantised, "eagle3", True)
    configs = [blank_config(target, method, Recipe(), 0, on_host=on_host) for target, method, on_host in cases]
    assert [config["draft_vocab_size"] for config in configs] == [64, 256, 256, 256]


@pytest.mark.heavy
def test_the_folder_holds_a_speculators_checkpoint_that_names_its_target(trained):
    folder, summary = trained
    names = {"README.md", "config.json", "curve.png", "model.safetensors", "training.json"}
    assert {path.name for path in folder.iterdir()} == names
    assert json.loads((folder / "config.json").read_text())["speculators_model_type"] == summary["method"]
    assert answer(open_driver(None, folder, draft_tokens=2), [5, 6]).stats.accepted > 0


@pytest.mark.heavy
@pytest.mark.sweep(most=5)
@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_any_published_drafter_can_be_continued(folder, train, tmp_path, monkeypatch):
    golden = json.loads((folder / "golden.json").read_text())
    target, case = folder / golden["target"], golden["cases"][0]
    assert_training_computes_what_is_served(target, folder / "drafter", case["prompt_ids"], monkeypatch)

    # Steps too small to change a weight: the saved copy, in whatever layout, must draft as the original does.
    train(tmp_path / "same", model=target, init=str(folder / "drafter"), tokens=40, recipe={"learning_rate": 1e-12})
    driver = open_driver(target, tmp_path / "same", draft_tokens=case["draft_tokens"])
    rounds = answer(driver, case["prompt_ids"], temperature=0, max_tokens=case["max_tokens"]).trace
    assert rounds[0].proposed[:2] == case["rounds"][0]["proposed"][:2]


@pytest.mark.slow
def test_a_continued_run_starts_where_the_last_ended_and_sees_new_prompts(train, tmp_path):
    first = train(tmp_path / "first", tokens=2500)
    second = train(tmp_path / "second", tokens=2500, init=str(tmp_path / "first"))
    best = max(entry["tokens_per_round"] for entry in first["history"])
    assert second["history"][0]["tokens_per_round"] == pytest.approx(best, rel=0.05)
    assert second["next_prompt"] > 1.5 * first["next_prompt"]
    assert second["total_written_tokens"] >= 5000
    with pytest.raises(InputError, match="method eagle3"):
        train(tmp_path / "third", init=str(tmp_path / "first"), method="dspark")


@pytest.mark.slow
def test_a_compact_drafter_is_small_and_as_good_and_can_be_continued(train, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.lineage._FEWEST_TOKENS", 256)
    full, compact = (train(tmp_path / str(flag), tokens=2500, compact=flag) for flag in (False, True))
    sizes = [(tmp_path / str(flag) / "model.safetensors").stat().st_size for flag in (False, True)]
    assert sizes[1] < 0.5 * sizes[0]
    assert compact["served"]["tokens_per_round"] == pytest.approx(full["served"]["tokens_per_round"], rel=0.05)
    continued = train(tmp_path / "continued", init=str(tmp_path / "True"), compact=True)
    assert continued["history"][0]["tokens_per_round"] == pytest.approx(full["served"]["tokens_per_round"], rel=0.05)
    assert json.loads((tmp_path / "continued" / "config.json").read_text())[GUESSES_RARE_TOKENS]


RARER_TARGETS = ["llama-w4a16", "laguna", "qwen3-modelslim"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", ["llama-lora", "gemma4-edge", *(pytest.param(name, marks=pytest.mark.slow) for name in RARER_TARGETS)]
)
def test_any_kind_of_target_can_be_trained_for(name, train, tmp_path):
    folder = FIXTURES / "targets" / name
    lora = folder / "adapter" if (folder / "adapter").exists() else None
    history = train(tmp_path / "out", model=folder / "target", target={"lora": lora}, tokens=1500)["history"]
    assert history[-1]["loss"] < history[1]["loss"]


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_mixed_precision_learns_too(method, train, tmp_path, monkeypatch):
    monkeypatch.setattr(learner, "has_fast_bfloat16", lambda device: True)
    history = train(tmp_path / "out", method=method, tokens=1500)["history"]
    assert history[-1]["loss"] < 0.9 * history[1]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
def test_a_drafter_is_trained_for_any_family_and_changes_no_token(train, tmp_path, family):
    write_random(tmp_path / "target", family, 0)
    train(tmp_path / "drafter", model=tmp_path / "target", tokens=400)
    drafted = answer(open_driver(tmp_path / "target", tmp_path / "drafter", draft_tokens=3), [5, 6, 7] * 18)
    assert drafted.logprobs == answer(open_driver(tmp_path / "target"), [5, 6, 7] * 18).logprobs
    assert drafted.stats.drafted > 0
