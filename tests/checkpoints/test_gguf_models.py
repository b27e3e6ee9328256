"""GGUF files give what the checkpoints that they were made from give."""

import json
import shutil

import numpy as np
import pytest
from block_matrices import TYPES
from gguf_files import (
    CONVERTED,
    GREEDY,
    Model,
    Tensor,
    Type,
    assert_golden,
    assert_golden_drafts,
    outcome,
    random_model,
)
from safetensors.numpy import save_file
from tiny_models import FIXTURES

from outrider import LLM, InputError, SamplingParams
from outrider.checkpoints.gguf import GgufCheckpoint, role_of

TARGETS = ["llama", "smollm3", "qwen2", "qwen3", "qwen3-moe", "gemma4-edge", "gemma4-moe", "laguna"]
TARGETS += ["qwen35-moe", "gpt-oss"]
FURTHER = json.loads((CONVERTED / "goldens.json").read_text())
DRAFTERS = [
    "eagle3-original",
    "eagle3-speculators",
    "dflash-zlab",
    "dspark-qwen3",
    "dspark-speculators",
    "dspark-gemma4",
    "dflash2",
]
ADAPTER = "adapter_model.safetensors"


def converted(name):
    return CONVERTED / ("llama-00001-of-00003.gguf" if name == "llama" else f"{name}.gguf")


def assert_as_transformers(path, name):
    tokens, logprobs = outcome(path, prompt=FURTHER[name]["prompt_ids"], precision="float32")
    assert tokens == FURTHER[name]["output_ids"][: GREEDY.max_tokens]
    assert logprobs == pytest.approx(FURTHER[name]["logprobs"][: GREEDY.max_tokens], abs=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", TARGETS)
def test_a_converted_target_gives_its_golden_tokens(name, backend):
    assert_golden(converted(name), name, backend=backend)


@pytest.mark.parametrize("name", FURTHER)
def test_a_converted_random_model_gives_what_transformers_gave(name):
    assert_as_transformers(converted(name), name)


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_converted_drafter_proposes_its_golden_drafts(name):
    assert_golden_drafts(name, None, converted(name))


@pytest.mark.parametrize("name", ["mtp-qwen35", "mtp-qwen4"])
def test_a_model_drafts_with_the_mtp_head_in_its_own_file(name):
    assert_golden_drafts(name, converted(name), "auto")


def test_an_assistant_drafts_as_its_original_does_with_a_dense_head(tmp_path):
    folder = FIXTURES / "drafters/assistant-gemma4"
    config = json.loads((folder / "drafter/config.json").read_text())
    dense = shutil.copytree(folder / "drafter", tmp_path / "dense")
    # With every centroid chosen, ordered embeddings score the whole vocabulary.
    (dense / "config.json").write_text(json.dumps(config | {"centroid_intermediate_top_k": config["num_centroids"]}))
    drafts = []
    for drafter in (dense, converted("assistant-gemma4")):
        llm = LLM(folder / "target", drafter, draft_tokens=3, precision="float32", threads=1)
        drafts.append([each.proposed for each in llm.generate([list(range(5, 20))], GREEDY)[0].trace])
    assert drafts[0] == drafts[1]
    assert len(drafts[0][0]) == 3


@pytest.mark.parametrize("name", ["smollm3", "qwen2", "qwen3-moe", "gemma4-edge"])
def test_an_unquantised_file_gives_the_very_bits_of_its_original(name):
    assert outcome(converted(name)) == outcome(FIXTURES / "targets" / name / "target")


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
@pytest.mark.parametrize("kind", TYPES)
def test_each_block_type_is_read_as_the_gguf_package_dequantises_it(tmp_path, kind, architecture):
    model = random_model(kind, architecture)
    plain = model.changed(tensors={name: Tensor.of(tensor.floats()) for name, tensor in model.tensors.items()})
    paths = model.write(tmp_path / "blocks.gguf"), plain.write(tmp_path / "plain.gguf")
    assert outcome(paths[0], precision="float32") == outcome(paths[1], precision="float32")


def test_any_rows_of_interleaved_queries_can_be_read_alone(tmp_path):
    model = random_model("Q4_K")
    stored = model.tensors["blk.0.attn_q.weight"].floats()
    original = stored.reshape(4, 32, 2, -1).swapaxes(1, 2).reshape(stored.shape)
    checkpoint = GgufCheckpoint("model", model.write(tmp_path / "model.gguf"))
    matrix = checkpoint.matrix("model.layers.0.self_attn.q_proj", 256, 256)
    for start, stop in [(0, 256), (0, 1), (31, 33), (63, 130), (250, 300), (7, 7)]:
        np.testing.assert_array_equal(matrix.floats(start, stop), original[start:stop])


def test_a_quantised_model_keeps_its_codes_and_no_drafter_changes_its_bits(tmp_path):
    path = random_model("Q4_K", layers=2).changed({"general.file_type": 15}).write(tmp_path / "model.gguf")
    small = random_model("Q8_0", width=64).write(tmp_path / "small.gguf")
    tokens, logprobs = outcome(path)
    assert outcome(path, "ngram", draft_tokens=3) == outcome(path, small, draft_tokens=3) == (tokens, logprobs)
    assert logprobs[0] == pytest.approx(outcome(path, precision="float32")[1][0], abs=0.1)


def test_a_lora_adapter_applies_to_a_gguf(tmp_path):
    random, module = np.random.default_rng(0), "base_model.model.model.layers.1.self_attn.q_proj"
    pair = {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (64, 4)}
    save_file({name: random.normal(size=shape).astype("f4") for name, shape in pair.items()}, tmp_path / ADAPTER)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4}))
    adapted = outcome(converted("smollm3"), lora=tmp_path)
    assert adapted == outcome(FIXTURES / "targets/smollm3/target", lora=tmp_path) != outcome(converted("smollm3"))


def test_fused_queries_keys_and_values_are_split_before_their_rows_are_put_back(tmp_path):
    model = Model.converted("smollm3")
    for layer in range(5):
        parts = [model.tensors.pop(f"blk.{layer}.attn_{part}.weight").floats() for part in "qkv"]
        model.tensors[f"blk.{layer}.attn_qkv.weight"] = Tensor.of(np.concatenate(parts))
    assert_golden(model.write(tmp_path / "model.gguf"), "smollm3")


def test_an_older_smollm3_file_leaves_every_fourth_layer_without_rope_unasked(tmp_path):
    model = Model.converted("smollm3").changed({"smollm3.attention.rope_pattern": None, "general.alignment": 64})
    assert_golden(model.write(tmp_path / "model.gguf"), "smollm3")


def test_laguna_has_full_attention_in_every_fourth_layer_unless_the_file_lists_them(tmp_path):
    model = Model.converted("laguna").changed({"laguna.attention.sliding_window_pattern": None})
    kinds = GgufCheckpoint("laguna", model.write(tmp_path / "model.gguf")).config.texts("layer_types")
    assert [layer for layer, kind in enumerate(kinds) if kind == "full_attention"] == [0, 4]


def test_ollamas_laguna_has_other_names_for_its_gates_and_rope(tmp_path):
    model = Model.converted("laguna").renamed("attn_gate", "attn_g").renamed("yarn_beta", "beta")
    model = model.renamed("rope.freq_base_swa", "rope.swa.freq_base")
    model = model.renamed("rope.dimension_count_swa", "rope.swa.dimension_count")
    assert_golden(model.write(tmp_path / "model.gguf"), "laguna")


def test_ollamas_gemma_has_its_towers_skipped_and_its_experts_in_two_stacks(tmp_path):
    model = Model.converted("gemma4-moe").renamed("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    for layer in range(4):
        halves = np.split(model.tensors.pop(f"blk.{layer}.ffn_gate_up_exps.weight").floats(), 2, axis=1)
        for part, half in zip(("gate", "up"), halves, strict=True):
            model.tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = Tensor.of(half)
    tower = Tensor(Type.IQ2_XXS, (256,), bytes(66))
    model.tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "a.conv1d.0.weight", "mm.input_projection.weight"), tower)
    assert_golden(model.write(tmp_path / "model.gguf"), "gemma4-moe")


def test_ollamas_gpt_oss_has_another_architecture_and_other_names(tmp_path):
    model = Model.converted("gpt-oss").renamed("gpt-oss.", "gptoss.").renamed("attn_output", "attn_out")
    model = model.renamed("attn_sinks.weight", "attn_sinks").renamed("post_attention_norm", "ffn_norm")
    lost = ("rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length")
    model = model.changed({"general.architecture": "gptoss"} | {f"gptoss.{key}": None for key in lost})
    assert_golden(model.write(tmp_path / "model.gguf"), "gpt-oss")


def test_ollamas_gemma_3_leaves_out_its_epsilon_and_the_stretch_of_its_rope(tmp_path):
    model = Model.converted("gemma3").renamed("rope.freq_base_swa", "rope.local.freq_base")
    lost = dict.fromkeys(("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"))
    model = model.changed({f"gemma3.{key}": value for key, value in (lost | {"context_length": 2**17}).items()})
    assert_as_transformers(model.write(tmp_path / "model.gguf"), "gemma3")


def test_ollamas_ministral_has_other_keys_for_yarn(tmp_path):
    model = Model.converted("ministral3").renamed("yarn_beta", "beta").renamed("yarn_log_multiplier", "mscale_all_dim")
    model = model.renamed("attention.temperature_scale", "rope.scaling_beta")
    assert_as_transformers(model.write(tmp_path / "model.gguf"), "ministral3")


def test_ollamas_lfm2_has_another_name_for_its_norm_and_a_wrong_width(tmp_path):
    model = Model.converted("lfm2").renamed("token_embd_norm", "output_norm").changed({"lfm2.feed_forward_length": 48})
    assert_as_transformers(model.write(tmp_path / "model.gguf"), "lfm2")


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("granite", {"granite.rope.scaling.finetuned": False}, {}, "without rope"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, {}, "sliding window"),
        ("lfm2-moe", {"lfm2moe.expert_gating_func": 1}, {}, "sigmoid"),
        ("muse-glimmer", {}, {"blk.1.attn_k_norm.weight": Tensor.of(np.arange(8))}, "QK norms"),
    ],
)
def test_what_a_family_cannot_compute_is_refused(tmp_path, name, keys, tensors, message):
    with pytest.raises(InputError, match=message):
        GgufCheckpoint(name, Model.converted(name).changed(keys, tensors).write(tmp_path / "model.gguf"))


def test_a_block_drafter_with_muse_glimmers_vocabulary_is_its_assistant(tmp_path):
    model = Model.converted("dflash-zlab").changed({"dflash.vocab_size": 202_048})
    checkpoint = GgufCheckpoint("assistant", model.write(tmp_path / "model.gguf"))
    assert checkpoint.config.text("model_type") == "muse_glimmer_assistant"
    assert checkpoint.has("encoder.fc")
    assert checkpoint.has("encoder.output_norm_enc")


def test_linear_rope_scaling_is_read_in_both_spellings(tmp_path):
    model = Model.converted("qwen2")
    newer = model.changed({"qwen2.rope.scaling.type": "linear", "qwen2.rope.scaling.factor": 4.0})
    older = model.changed({"qwen2.rope.scale_linear": 4.0})
    divided = model.changed(tensors={"rope_freqs.weight": Tensor.of(np.full(8, 4.0))})
    results = [outcome(each.write(tmp_path / f"{n}.gguf")) for n, each in enumerate((newer, older, divided, model))]
    assert results[0] == results[1] == results[2] != results[3]


def test_the_files_sampling_settings_are_the_defaults(tmp_path):
    model = Model.converted("qwen2").changed({"general.sampling.temp": 0.6, "general.sampling.top_p": 0.95})
    llm = LLM(model.write(tmp_path / "model.gguf"), "none", threads=1)
    given = [{}, {"temperature": 0.6, "top_p": 0.95}, {"temperature": 0}]
    default, sampled, greedy = (llm.generate([[5, 6]], SamplingParams(seed=1, max_tokens=20, **x))[0] for x in given)
    assert default.token_ids == sampled.token_ids != greedy.token_ids


def test_a_rewritten_file_is_not_served_from_the_packed_cache(tmp_path):
    path = random_model("Q4_0", width=64).write(tmp_path / "model.gguf")
    before = outcome(path)
    model = random_model("Q4_0", width=64)
    model.changed(tensors={"output.weight": model.tensors["token_embd.weight"]}).write(path)
    assert outcome(path) != before


def test_a_header_tells_what_a_file_is_and_where_it_came_from(tmp_path):
    keys = {
        "general.name": "Tiny Instruct",
        "general.file_type": 15,
        "general.base_model.0.repo_url": "https://huggingface.co/someone/Tiny",
        "general.source.repo_url": "https://huggingface.co/someone/Tiny-Chat",
        "general.source.url": "https://example.com/a/b",
    }
    path = random_model("Q5_0", width=64).changed(keys).write(tmp_path / "blob")
    found = GgufCheckpoint("tiny", path)
    assert (found.encoding.name, found.original_names) == ("GGUF Q4_K_M", ("someone/Tiny-Chat", "Tiny-Instruct"))
    unsupported = Model.converted("qwen2").changed({"general.architecture": "mamba"}).write(tmp_path / "other")
    paths = path, converted("llama"), unsupported, converted("dflash-zlab")
    assert [role_of(each) for each in paths] == ["model", "model", "model", "drafter"]


def test_a_drafter_named_as_the_model_is_explained():
    for name in ("eagle3-original", "dflash-zlab", "assistant-gemma4"):
        with pytest.raises(InputError, match="is a drafter"):
            LLM(converted(name), "none")
