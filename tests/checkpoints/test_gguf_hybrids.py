"""The GGUF files of the Qwen hybrids, whose converter reorders, joins and folds tensors, and of their MTP heads."""

import re

import numpy as np
import pytest
from gguf_files import CONVERTED, Model, Tensor, Type, assert_golden, assert_golden_drafts, outcome, quantised

from outrider import LLM, InputError
from outrider.checkpoints import open_checkpoint
from outrider.checkpoints.gguf import role_of
from outrider.checkpoints.quantized.ggml import as_blocks

HEAD = "blk.4."  # the block of the fixtures' MTP heads


@pytest.mark.parametrize(("name", "kind"), [("qwen35-moe", Type.Q4_0), ("mtp-qwen4", Type.Q8_0)])
def test_a_quantised_hybrid_computes_what_its_dequantised_copy_does(tmp_path, name, kind):
    model = quantised(name, kind)
    plain = model.changed(tensors={key: Tensor.of(tensor.floats()) for key, tensor in model.tensors.items()})
    paths = model.write(tmp_path / "blocks.gguf"), plain.write(tmp_path / "plain.gguf")
    exact = outcome(paths[1], precision="float32")
    assert outcome(paths[0], precision="float32") == exact
    assert outcome(paths[0])[1][0] == pytest.approx(exact[1][0], abs=0.1)


@pytest.mark.parametrize(
    "module",
    [*(f"model.layers.0.linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")), "mtp.fc_hidden"],
)
def test_moved_rows_and_columns_keep_their_codes(tmp_path, module):
    """A value head here is half a block wide, so moving it cuts through blocks."""
    checkpoint = open_checkpoint(quantised("mtp-qwen4", Type.Q8_0).write(tmp_path / "model.gguf"))
    original = open_checkpoint(CONVERTED / "mtp-qwen4.gguf")
    shape = checkpoint.tensors[f"{module}.weight"].shape
    blocks, expected = as_blocks(checkpoint.matrix(module, *shape)), original.matrix(module, *shape).floats(0, shape[0])
    assert blocks.read(0, 1).size == shape[1] // 32 * 34
    np.testing.assert_allclose(blocks.floats(0, shape[0]), expected, atol=np.abs(expected).max() / 200)


def test_a_head_in_a_file_of_its_own_is_found_beside_its_model(tmp_path):
    whole = Model.converted("mtp-qwen35")
    head = whole.changed(tensors={key: None for key in whole.tensors if re.match(r"blk\.[0-3]\.", key)})
    layers = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": None, "qwen35.attention.recurrent_layers": None}
    model = whole.changed(layers, {key: None for key in whole.tensors if key.startswith(HEAD)})
    paths = model.write(tmp_path / "tiny-BF16.gguf"), head.write(tmp_path / "mtp-tiny-BF16.gguf")
    assert [role_of(path) for path in paths] == ["model", "drafter"]
    assert_golden_drafts("mtp-qwen35", paths[0], "auto")
    with pytest.raises(InputError, match="is a drafter"):
        LLM(paths[1], "none")


def test_ollamas_qwen35_marks_its_layers_by_their_key_heads(tmp_path):
    keys = {"attention.head_count_kv": [0, 0, 0, 2], "attention.recurrent_layers": None, "feed_forward_length": 0}
    keys |= {"full_attention_interval": 3, "ssm.v_head_reordered": True, "norm_top_k_prob": True}
    model = Model.converted("qwen35-moe").renamed("ssm_dt.bias", "ssm_dt")
    model = model.changed({f"qwen35moe.{key}": value for key, value in keys.items()})
    assert_golden(model.write(tmp_path / "model.gguf"), "qwen35-moe")


def test_ollamas_early_mtp_head_lies_apart_with_its_norms_as_they_were(tmp_path):
    keys = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": None, "qwen35.attention.recurrent_layers": None}
    model = Model.converted("mtp-qwen35").changed(keys)
    for key in [key for key in model.tensors if key.startswith(HEAD) and "norm" in key]:
        model.tensors[key] = Tensor.of(model.tensors[key].floats() - 1)
    names = {
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head_norm": "norm",
    }
    for own, original in names.items():
        model = model.renamed(f"{HEAD}nextn.{own}", f"mtp.{original}")
    path = model.renamed(HEAD, "mtp.layers.0.").write(tmp_path / "model.gguf")
    assert_golden_drafts("mtp-qwen35", path, path)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"ssm.group_count": 3}, {}, "cannot share 3 keys"),
        ({"ssm.inner_size": 128}, {}, "cannot hold"),
        ({"expert_weights_norm": False}, {}, "not renormalised"),
        ({"attention.scale": 0.5}, {}, "'attention.scale'"),
        ({"ple.layers": [0, 1]}, {}, "more than one n-gram table"),
        ({"ple.head_offsets": [0, 1, 2, 3]}, {}, "64-bit"),
        ({}, {"per_layer_token_embd.weight": None}, "lacks the tensor 'per_layer_token_embd.weight'"),
        ({}, {"blk.0.ssm_a": Tensor.of(np.ones(4))}, "A_log.* not finite"),
    ],
)
def test_a_hybrid_that_does_not_add_up_is_refused(tmp_path, keys, tensors, message):
    model = Model.converted("mtp-qwen4").changed({f"qwen4exp.{key}": value for key, value in keys.items()}, tensors)
    with pytest.raises(InputError, match=message):
        LLM(model.write(tmp_path / "model.gguf"), "none", threads=1)
