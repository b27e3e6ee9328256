"""Shapes that fill a GPU, where a race in a pipeline or between overlapping kernels would show."""

import json

import pytest
from drivers import generate, outcome, random_prompt
from triton_backend.coded_matrices import coded
from triton_backend.harness import DEVICE, assert_close, normal, same_bits
from triton_backend.real_shapes import QWEN3_8B, QWEN35_35B_A3B
from triton_backend.test_models import Oracle, on_triton
from triton_backend.test_quantised import floats, multiplying, plain

from outrider import SamplingParams

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")]


@pytest.mark.parametrize("name", ["bfloat16", "awq", "fp8", "nvfp4", "Q4_K", "Q6_K"])
def test_a_large_product_is_right_and_has_the_same_bits_in_every_tile(name):
    source = plain(normal(1, 2048, 4096)) if name == "bfloat16" else coded(name, 2048, 4096)
    network, x = multiplying(source, precision=name if name == "bfloat16" else "int8"), normal(0, 2000, 4096)
    found = network(x=x)
    assert_close(found[::50], x[::50] @ floats(source).T, 0.012)
    assert all(same_bits(network(x=x[:rows]), found[:rows]) for rows in (1, 20, 64, 200))


@pytest.mark.parametrize("precision", ["bfloat16", "int4"])
@pytest.mark.parametrize(
    "config", [QWEN3_8B | {"num_hidden_layers": 2}, QWEN35_35B_A3B | {"num_experts": 32}], ids=["qwen3-8b", "35b-a3b"]
)
def test_no_draft_batch_or_chunk_changes_a_bit_of_a_large_model(config, precision, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 16384}))
    options = {"precision": precision, "random_weights": True, "kv_memory": "1GiB"}
    prompt, params = random_prompt(1500), SamplingParams(max_tokens=64, ignore_eos=True, seed=3, top_k=20)
    [alone] = generate(on_triton(tmp_path, **options), [prompt], params)
    driver = on_triton(tmp_path, Oracle(prompt + alone.token_ids), draft_tokens=4, chunk=48, **options)
    drafted, *_ = generate(driver, [prompt, random_prompt(1400, 1), random_prompt(9, 2)], params)
    assert outcome(drafted) == outcome(alone)
    assert drafted.stats.accepted > 32
