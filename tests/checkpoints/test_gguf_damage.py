"""Whatever a GGUF file holds, it either runs or raises InputError, and costs little memory to refuse."""

import random
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
from gguf_files import CONVERTED, Model, Tensor, Type, random_model, string
from tiny_models import EAGLE_TARGET, FIXTURES

from outrider import LLM, InputError, SamplingParams
from outrider.checkpoints.gguf import GgufCheckpoint, role_of

ODD = [
    None,
    True,
    False,
    0,
    1,
    -1,
    2,
    3,
    0.5,
    70_000,
    2**31 - 1,
    2**62,
    1e-40,
    3e38,
    float("nan"),
    float("inf"),
    "",
    "x",
]
ODD += [[], ["x"], [0], [-1] * 6, [2**31 - 1] * 4, [0.5] * 4, [True], [float("nan")] * 320]
ODD_WORDS = [0, 1, 9, 31, 2**16, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
BLOCK_TARGET = FIXTURES / "drafters/targets/qwen3"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def model():
    return random_model("Q8_0", width=32)


def run(path, target=None, prompt=(5, 6, 7)):
    models = (target, path) if target else (path, "none")
    llm = LLM(*models, precision="float32", threads=1, kv_memory="1MiB", draft_tokens=2)
    llm.generate([prompt if isinstance(prompt, str) else list(prompt)], SamplingParams(max_tokens=3))


def escapes(attempts, target=None, prompt=(5, 6, 7)):
    found = []
    for name, path in attempts:
        for use in (role_of, lambda path: run(path, target, prompt)):
            try:
                use(path)
            except InputError:
                pass
            except Exception as error:
                found.append(f"{name}: {error!r}")
    return found


def test_a_file_cut_anywhere_is_called_truncated(model, tmp_path):
    path, header = tmp_path / "model.gguf", len(model.header())
    whole = model.write(path).read_bytes()
    for size in [*range(40), *range(40, header, 97), header, len(whole) // 2, len(whole) - 32]:
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match="truncated"):
            GgufCheckpoint("model", path)


@pytest.mark.heavy
def test_a_header_with_random_bytes_changed_works_or_is_refused(model, tmp_path):
    path, header, generator = tmp_path / "model.gguf", model.header(), random.Random(0)
    whole = model.write(path).read_bytes()
    # Most of a header is the vocabulary, which would draw nearly all the changes.
    places = [*range(header.index(b"<|endoftext|>")), *range(header.index(b"tokenizer.ggml.bos"), len(header))]

    def attempts():
        for _ in range(400):
            at = generator.choice(places if generator.random() < 0.8 else range(len(header)))
            new = generator.choice([generator.randbytes(1), struct.pack("<Q", generator.choice(ODD_WORDS))])
            path.write_bytes(whole[:at] + new + whole[at + len(new) :])
            yield f"{new} at {at}", path

    assert escapes(attempts(), prompt="one two") == []


@pytest.mark.sweep(most=5)
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(
            (name, None)
            for name in ("tokenizer", "smollm3", "qwen2", "qwen3-moe", "gemma4-edge", "gemma4-moe", "laguna")
        ),
        *((name, None) for name in ("mtp-qwen4", "gpt-oss", "phi3", "lfm3", "muse-glimmer")),
        ("eagle3-speculators", EAGLE_TARGET),
        ("dspark-speculators", BLOCK_TARGET),
    ],
)
def test_a_file_with_an_odd_key_or_tensor_works_or_is_refused(model, tmp_path, name, target):
    model, generator = model if name == "tokenizer" else Model.converted(name), random.Random(0)
    changes = [({key: odd}, {}) for key in model.keys for odd in ODD]
    for key, tensor in model.tensors.items():
        count, last = int(np.prod(tensor.shape)), tensor.shape[-1]
        shapes = [(count,), (1, count), tensor.shape[::-1], (1, *tensor.shape), (1, last), (count // last, 1, last)]
        reshaped = [Tensor(tensor.type, shape, tensor.data) for shape in shapes]
        changes += [({}, {key: odd}) for odd in (None, Tensor(Type.I64, (1,), bytes(8)), *reshaped)]
    attempts = (
        (
            f"{keys} {[(key, odd and odd.shape) for key, odd in tensors.items()]}",
            model.changed(keys, tensors).write(path),
        )
        for keys, tensors in generator.sample(changes, 60)
        for path in [tmp_path / "model.gguf"]
    )
    assert escapes(attempts, target, "one two" if name == "tokenizer" else (5, 6, 7)) == []


def start(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def one_tensor(*shape, type=0, offset=0):
    return string("t") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (start(0, 0, version=1), "version 1"),
        (start(0, 0, version=3 << 24), "big-endian"),
        (start(2**60, 0), "claims .* tensors"),
        (start(0, 2**60), "claims .* keys"),
        (start(0, 2**16), "duplicated"),
        (start(0, 1) + struct.pack("<Q", 2**40), "bytes for a string"),
        (start(0, 1) + string("k") + struct.pack("<IQ", 8, 2**29), "bytes for a string"),
        (start(0, 1) + string("k") + struct.pack("<I", 13), "unknown type 13"),
        (start(0, 1) + string("k") + struct.pack("<IIQ", 9, 10, 2**26), "items for 'k'"),
        (start(0, 1) + string("k") + struct.pack("<IIQ", 9, 8, 2**26), "items for 'k'"),
        (start(0, 1) + string("k") + struct.pack("<IIQQ", 9, 8, 2, 2**29), "header is over"),
        (start(0, 1) + string("k") + struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1), "a length is wrong"),
        (start(0, 1) + string("k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 100, "nests arrays"),
        (start(0, 1) + string("general.alignment") + struct.pack("<II", 4, 48), "power of two"),
        (start(1, 0) + string("t") + struct.pack("<I", 2**31), "axes"),
        (start(1, 0) + one_tensor(2**40, 2**40), "claims the shape"),
        (start(1, 0) + one_tensor(4, 0), "claims the shape"),
        (start(1, 0) + one_tensor(2**20, 2**20), "truncated"),
        (start(1, 0) + one_tensor(4, offset=2**63), "truncated"),
        (start(1, 0) + one_tensor(4, offset=4), "misaligned"),
        (start(1, 0) + one_tensor(100, 2, type=Type.Q4_K), "not whole blocks of Q4_K"),
        (start(2, 0) + one_tensor(4) + one_tensor(4, offset=32), "duplicated"),
        (start(2, 0) + one_tensor(64) + one_tensor(4, offset=32).replace(b"t", b"u"), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lie_in_a_large_file_is_refused_in_little_memory(tmp_path, content, message):
    path = tmp_path / "model.gguf"
    with path.open("wb") as file:
        file.write(content)
        file.truncate(2**30)  # a hole, which takes no space
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            GgufCheckpoint("model", path)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"general.architecture": "clip"}, {}, "vision"),
        ({"general.type": "adapter"}, {}, "is an adapter"),
        ({"llama.expert_count": 8}, {}, "Mixtral"),
        ({"prism.hadamard.block_size": 32}, {}, "rotated weights"),
        ({"llama.attention.causal": False}, {}, "bidirectional"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope'"),
        ({"llama.attn_logit_softcapping": 50.0}, {}, "'attn_logit_softcapping'"),
        ({"llama.attention.scale": 1.0}, {}, "'attention.scale'"),
        ({"llama.attention.rope_pattern": [False]}, {}, "'attention.rope_pattern'"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.pre": None}, {}, "pre-tokenizer 'default'"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "kind 'rwkv'"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "damaged"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "1 items for 320 tokens"),
        ({"llama.block_count": 2**30}, {}, "'block_count' is"),
        ({"llama.block_count": 2}, {}, "is missing"),
        ({"llama.feed_forward_length": 64}, {}, "has shape"),
        ({"llama.attention.head_count": [4, 4]}, {}, "2 entries for 1 layers"),
        ({}, {"output.weight": Tensor(Type.IQ3_S, (1, 256), bytes(110))}, "'output.weight'.* type IQ3_S"),
        ({}, {"output.weight": Tensor(99, (1,), bytes(1))}, "type number 99"),
        ({}, {"token_embd.weight": None}, "lacks the tensor 'token_embd.weight'"),
        ({}, {"blk.0.ssm_a": Tensor.of(np.ones(4))}, "unexpected tensors.*blk.0.ssm_a"),
        ({}, {"blk.0.attn_qkv.weight": Tensor.of(np.ones((64, 32)))}, "another tensor holds too"),
        ({}, {"rope_freqs.weight": Tensor.of(np.zeros(4))}, "divisors"),
        ({}, {"rope_freqs.weight": Tensor.of(np.ones(3))}, "divisors"),
        ({}, {"output.weight": Tensor(Type.Q8_0, (320, 32), b"\xff" * 34 * 320)}, "not finite"),
    ],
)
def test_what_is_not_supported_or_does_not_fit_is_refused_by_name(model, tmp_path, keys, tensors, message):
    with pytest.raises(InputError, match=message):
        LLM(model.changed(keys, tensors).write(tmp_path / "model.gguf"), "none", threads=1)


def test_the_faults_of_a_split_model_name_the_file(tmp_path):
    first, second, third = (shutil.copy(path, tmp_path / path.name) for path in sorted(CONVERTED.glob("llama-0*")))
    with pytest.raises(InputError, match=f"part 2 .* first file, .*{first.name}"):
        run(second)
    with pytest.raises(InputError, match="first of 3 files"):
        run(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(second, third)
    with pytest.raises(InputError, match=f"{third.name} is damaged: it is not part 3"):
        run(first)
    Model({"split.no": 2, "split.count": 3}).write(third)
    with pytest.raises(InputError, match="promises 57 tensors"):
        run(first)
    third.unlink()
    with pytest.raises(InputError, match=f"{third.name} is missing"):
        run(first)
