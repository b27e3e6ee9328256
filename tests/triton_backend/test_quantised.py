"""Products with quantised matrices, and the store that loads them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from drivers import open_driver
from quantised_models import QUANTISED_FIXTURES
from rounding import assert_near, first_token_errors
from triton_backend.coded_matrices import FORMATS, coded, stored_bits, unread
from triton_backend.harness import DEVICE, ORIGIN, Network, assert_close, normal, same_bits

from outrider.backends.triton import products, weights
from outrider.backends.triton.launch import A100, H100, chip_of, recording
from outrider.backends.triton.weights import TritonStore
from outrider.checkpoints.matrices import ColumnRange, DerivedMatrix
from outrider.errors import InputError

_QUICK = "awq", "fp8", "nvfp4", "Q4_K", "Q6_K", "IQ4_NL"
_ROUNDING = 2.0**-8  # of bfloat16, at most


def each_format(quick=_QUICK):
    marked = [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS]
    return pytest.mark.parametrize("name", marked)


def loaded(*sources, precision="int8", device=DEVICE):
    store = TritonStore(ORIGIN, torch.device(device), shown=False)
    matrices = [store.matrix(source, precision) for source in sources]
    store.finish()
    return matrices


def plain(values):
    return DerivedMatrix("plain", values.shape, lambda start, stop: values[start:stop])


def floats(source):
    return source.floats(0, source.shape[0])


def looked_up(table, tokens):
    return products.embed(table, torch.tensor(tokens, dtype=torch.int32, device=DEVICE)).cpu().numpy()


def multiplying(*sources, precision="int8", gated=False):
    def build(parts):
        matrices = [parts.store.matrix(source, precision) for source in sources]
        if gated:
            return lambda step, x: step.gate("silu", *step.linear(x, matrices))
        return lambda step, x: step.linear(x, matrices)

    return Network(build)


@each_format()
@pytest.mark.parametrize(("precision", "tolerance", "chip"), [("float32", 2e-6, A100), ("int8", 3 * _ROUNDING, H100)])
def test_a_product_is_that_of_the_checkpoints_weights(name, precision, tolerance, chip):
    """Neither the channels nor, where the format allows, the inputs fill their last tile."""
    source = coded(name, 21, 512 if name.endswith(("_K", "_XS")) else 288)
    x = normal(0, 3, source.shape[1])
    with recording(chip) as launches:
        found = multiplying(source, precision=precision)(x=x)
    assert launches[-1].keywords["FORMAT"] is not None
    assert_close(found, x.astype(np.float64) @ floats(source).T, tolerance)


@each_format(["MXFP4", "Q3_K", "Q5_1", "w8a16"])
def test_an_embedding_decodes_each_weight_exactly_at_float32_and_within_three_roundings_otherwise(name):
    source, tokens = coded(name, 21, 256), [20, 9]
    expected = floats(source)[tokens]
    np.testing.assert_allclose(looked_up(*loaded(source, precision="float32"), tokens), expected, rtol=3e-7)
    found = looked_up(*loaded(source), [*tokens, 21])
    # An offset's error is relative to itself, not to what it leaves of a weight.
    slack = 3 * _ROUNDING * np.abs(expected).max() * (name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K"))
    np.testing.assert_allclose(found[:2], expected, rtol=3 * _ROUNDING, atol=slack)
    assert not found[2].any()


@each_format(["nvfp4"])
def test_a_row_has_the_same_bits_in_any_batch(name, monkeypatch):
    """Its two parts are summed apart in the first three, and by one program in the last."""
    network, x = multiplying(coded(name, 16, 1024)), normal(0, 70, 1024)
    alone, few, many = network(x=x[:1]), network(x=x[:20]), network.program(x=x)
    monkeypatch.setattr(products, "chip_of", lambda device: chip_of(device)._replace(processors=1))
    with recording() as launches:
        many = many.run([network.span(35), network.span(35, sequence=1)], x=x)["0"]
    assert [(each.keywords["PARTS"], each.keywords["APART"]) for each in launches if "APART" in each.keywords] == [
        (2, 1)
    ]
    assert same_bits(alone, few[:1]) and same_bits(few, many[:20])


@pytest.mark.parametrize(
    ("first", "second", "launches"),
    [
        (coded("w8a8", 20, 96), coded("w8a8", 20, 96, 1), 1),
        (coded("Q4_0", 20, 96), coded("Q8_0", 20, 96), 2),
        (coded("awq-32", 20, 96, shuffle=1), coded("awq-32", 20, 96, 1, shuffle=1), 1),
        (coded("awq-32", 20, 96, shuffle=1), coded("awq-32", 20, 96, 1, shuffle=2), 2),
        (coded("w4a16", 20, 96, group=48, hadamard=32), coded("w4a16", 20, 96, 1, hadamard=4), 2),
        (ColumnRange(coded("Q4_0", 20, 128), 7, 96), coded("Q4_0", 20, 96, shuffle=1), 2),
    ],
    ids=["alike", "two formats", "one order", "two orders", "rotated", "cut through blocks"],
)
def test_gate_and_up_share_a_kernel_only_if_they_read_their_rows_alike(first, second, launches):
    x = normal(0, 2, 96) / 8
    gate, up = (x @ floats(each).T for each in (first, second))
    with recording() as launched:
        found = multiplying(first, second, precision="float32", gated=True)(x=x)
    assert sum("FORMAT" in each.keywords for each in launched) == launches
    assert_close(found, gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize(("precision", "bits", "group", "slack"), [("int8", 8, 128, 1.1), ("int4", 4, 32, 0.97)])
def test_floats_are_rounded_as_well_as_by_each_groups_largest(precision, bits, group, slack):
    """At eight bits, decoding to bfloat16 adds a little to the error."""
    values, tokens = normal(0, 16, 256), [0, 1, 7, 15]
    values[1] = 0
    [matrix] = loaded(plain(values), precision=precision)
    found, groups = looked_up(matrix, tokens), values[tokens].reshape(-1, group)
    assert 8 * matrix.nbytes == (bits + 16 / group) * values.size and not found[1].any()
    scales = np.abs(groups).max(1, keepdims=True) / (2 ** (bits - 1) - 1) + 1e-9
    assert np.linalg.norm(found - values[tokens]) < slack * np.linalg.norm((groups / scales).round() * scales - groups)


def test_codes_that_cannot_be_kept_are_rounded_to_eight_bits():
    source = coded("awq", 16, 128, irregular=True)
    assert_close(looked_up(*loaded(source, precision="int4"), [3]), floats(source)[[3]], 0.01)


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_takes_at_most_a_tenth_more_than_in_its_checkpoint(name):
    for shape in (4096, 12288), (2048, 512):
        [matrix] = loaded(unread(name, *shape), device="meta")
        assert 0.99 < 8 * matrix.values.nbytes / (shape[0] * shape[1] * stored_bits(name)) <= 1.1


@pytest.mark.parametrize("precision", ["bfloat16", "int4"])
def test_a_matrix_is_read_a_few_rows_at_a_time(monkeypatch, precision):
    values, asked = normal(0, 40, 64), []
    [whole] = loaded(plain(values), precision=precision)
    monkeypatch.setattr(weights, "_CHUNK_VALUES", 16 * 64)
    source = DerivedMatrix("watched", values.shape, lambda a, b: asked.append((a, b)) or values[a:b])
    assert torch.equal(loaded(source, precision=precision)[0].values, whole.values)
    assert asked == [(0, 16), (16, 32), (32, 40)]


def test_weights_must_fit_the_device_and_not_the_host(monkeypatch):
    monkeypatch.setattr("outrider.backends.memory.memory_for_models", lambda: 1)
    monkeypatch.setattr(weights, "device_memory", lambda device: 1 << 20)
    loaded(coded("Q4_0", 16, 64))
    with pytest.raises(InputError, match="too large for memory"):
        loaded(unread("Q4_0", 4096, 4096))


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_named(precision, value):
    values = normal(0, 16, 64)
    values[3, 5] = value
    with pytest.raises(InputError, match=r"'plain'.*not finite"):
        loaded(plain(values), precision=precision)


def test_an_8_bit_float_that_is_no_number_is_named():
    source = coded("fp8", 16, 64)
    source.read(0, 16).codes[3, 5] = 0xFF
    with pytest.raises(InputError, match=r"'damaged'.*not finite"):
        loaded(replace(source, name="damaged"))


@pytest.mark.slow
@pytest.mark.parametrize("fixture", QUANTISED_FIXTURES, ids=lambda path: path.name)
def test_a_fixture_as_stored_stays_near_its_dequantised_weights(fixture, monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    ours = open_driver(fixture / "target", backend="triton", device=str(DEVICE), precision="auto")
    assert_near(first_token_errors(ours, open_driver(fixture / "target"), count=8, length=4), 0.05)
