import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from outrider.checkpoints import open_checkpoint
from outrider.errors import InputError

SHARDED = Path(__file__).parents[1] / "fixtures/drafters/targets/llama"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(SHARDED, tmp_path / "model")


def make(folder, files):
    """Write weight files given as lists of tensor names, and indexes given as maps."""
    (folder / "config.json").write_text("{}")
    for name, content in files.items():
        if isinstance(content, dict):
            (folder / name).write_text(json.dumps({"weight_map": content}))
        else:
            save = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
            save({tensor: torch.ones(2, 3) for tensor in content}, folder / name)
    return open_checkpoint(folder)


def test_a_sharded_model_equals_the_safetensors_library():
    checkpoint = open_checkpoint(SHARDED)
    expected = safetensors.torch.load_file(SHARDED / FIRST) | safetensors.torch.load_file(SHARDED / SECOND)
    assert checkpoint.config.text("model_type") == "llama"
    assert checkpoint.generation_config.values
    assert checkpoint.tensors.keys() == expected.keys()
    for name, tensor in checkpoint.tensors.items():
        assert np.array_equal(tensor.read().astype(np.float32), expected[name].float().numpy())


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": "ab", "pytorch_model.bin": "x", "consolidated.safetensors": "y"},
        {"model.safetensors": "ab", INDEX: {"x": FIRST}},
        {
            "model.safetensors": "a",
            "extra.safetensors": "b",
            INDEX: {"a": "model.safetensors", "b": "extra.safetensors"},
        },
        {FIRST: "a", SECOND: "b", "consolidated.safetensors": "x", "adapter_model.safetensors": "y"},
        {"model-00000-of-00002.safetensors": "a", "model-00001-of-00002.safetensors": "b"},
        {"q.safetensors": "ab", "r.safetensors": "x", "quant.safetensors.index.json": {"a": "q.safetensors"}},
        {"one.safetensors": "a", "two.safetensors": "b", "._two.safetensors": "x", "optimizer.safetensors": "y"},
        {"pytorch_model.bin": "ab", "training_args.bin": "x", "consolidated.safetensors": "y"},
        {"p.bin": "a", "q.bin": "b", "pytorch_model.bin.index.json": {"a": "p.bin", "b": "q.bin"}},
        {"pytorch_model-00001-of-00002.bin": "a", "pytorch_model-00002-of-00002.bin": "b"},
        {"consolidated.safetensors": "ab", "model.gguf": "x"},
    ],
    ids=" ".join,
)
def test_the_weights_are_told_from_their_neighbours(tmp_path, files):
    assert set(make(tmp_path, files).tensors) == {"a", "b"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no weights"),
        ({"model.safetensors": ""}, "holds no tensors"),
        ({FIRST: "a"}, f"{SECOND} is missing"),
        ({FIRST: "a", INDEX: {"a": FIRST, "b": SECOND}}, f"{SECOND} is missing"),
        ({FIRST: "ab", SECOND: "bc"}, f"duplicated in {FIRST} and {SECOND}.*'b'"),
        ({FIRST: "a", SECOND: "a", INDEX: {"a": FIRST, "b": SECOND}}, "One shard is a duplicate of the other"),
        ({FIRST: "a", INDEX: {"a": FIRST, "b": FIRST}}, f"{FIRST} lacks .*'b'"),
        ({INDEX: {"a": "../other.safetensors"}}, "outside the model's folder"),
        ({INDEX: {"a": "/other.safetensors"}}, "outside the model's folder"),
        ({INDEX: {"a": "\0"}}, "outside the model's folder"),
        ({INDEX: {"a": 3}}, "must be a string"),
        ({INDEX: {}}, "lists no tensors"),
    ],
)
def test_a_wrong_set_of_files_is_explained_on_first_use_of_the_tensors(tmp_path, files, message):
    checkpoint = make(tmp_path, files)
    with pytest.raises(InputError, match=message):
        len(checkpoint.tensors)


def test_a_truncated_shard_is_named(sharded):
    os.truncate(sharded / SECOND, 100_000)
    with pytest.raises(InputError, match=f"{SECOND} .* truncated"):
        len(open_checkpoint(sharded).tensors)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "empty"),
        ("./nowhere", "does not exist"),
        ("a/b/c", "does not exist"),
        ("nul\0", "does not exist"),
        pytest.param("x" * 5000, "Cannot open", id="long"),
        ("model/absent.Q4_0.GGUF", "file .* does not exist"),
        ("model/deeper/absent.gguf", "file .* does not exist"),
        ("llama3:8b", "no owner.*ollama:llama3:8b"),
        ("https://hub.invalid/owner/repo/tree/main", "not the address of a model on the hub"),
        (f"model/{FIRST}", "Name the folder .*model$"),
        (".", r"no config\.json.*such as .*model"),
    ],
)
def test_a_name_that_is_no_model_is_explained(sharded, monkeypatch, name, message):
    monkeypatch.chdir(sharded.parent)
    with pytest.raises(InputError, match=message):
        open_checkpoint(name)


@pytest.mark.parametrize(("file", "message"), [("adapter_config.json", "adapter"), ("a.txt", r"no config\.json")])
def test_a_folder_without_a_config_is_explained(tmp_path, file, message):
    (tmp_path / file).touch()
    with pytest.raises(InputError, match=f"(holds|is an|has) {message}"):
        open_checkpoint(tmp_path)


def test_the_home_folder_expands_and_the_name_stays_as_written(sharded, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(sharded.parent))
    (sharded / "generation_config.json").unlink()
    checkpoint = open_checkpoint("~/model")
    assert (checkpoint.name, checkpoint.folder, checkpoint.generation_config.values) == ("~/model", sharded, {})


def test_take_names_a_missing_or_misshapen_tensor(tmp_path):
    checkpoint = make(tmp_path, {"model.safetensors": "a"})
    assert checkpoint.take("a", (None, 3)).shape == (2, 3)
    with pytest.raises(InputError, match=r"'b' of shape \(4,\) is missing .*model\.safetensors"):
        checkpoint.take("b", (4,))
    with pytest.raises(InputError, match=r"'a' in .*model\.safetensors has shape \(2, 3\).*\(any, 4\)"):
        checkpoint.take("a", (None, 4))
    with pytest.raises(InputError, match="has shape"):
        checkpoint.take("a", (2,))


def test_a_tensor_neither_taken_nor_ignored_is_named(tmp_path):
    checkpoint = make(tmp_path, {"model.safetensors": ["a", "b1", "b1.bias"]})
    checkpoint.take("a", (2, 3))
    checkpoint.ignore(r"b\d")
    with pytest.raises(InputError, match=r"unexpected .*: 'b1\.bias'\."):
        checkpoint.check_all_used()
    checkpoint.ignore(r".*\.bias")
    checkpoint.check_all_used()


def test_the_fingerprint_follows_the_config_and_the_weights_but_not_the_spelling(sharded):
    original = open_checkpoint(sharded).fingerprint
    assert open_checkpoint(sharded / "../model").fingerprint == original
    (sharded / "config.json").write_text("{}")
    reconfigured = open_checkpoint(sharded).fingerprint
    os.utime(sharded / SECOND, ns=(1, 1))
    assert len({original, reconfigured, open_checkpoint(sharded).fingerprint}) == 3
