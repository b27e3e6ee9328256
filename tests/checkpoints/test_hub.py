"""Downloads, through the real hub client, from a small hub on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants
from mock_hub import MODEL, SMALL, VALUES, WEIGHTS, serve_hub
from systems import needs_signals

from outrider.checkpoints import open_checkpoint
from outrider.checkpoints.lora import Adapter
from outrider.errors import InputError

hub = pytest.fixture(serve_hub)


def cache_root():
    return Path(constants.HF_HUB_CACHE)


def load():
    return open_checkpoint(MODEL).tensors["a"].read()


def test_weights_come_down_on_first_use_and_nothing_else_does(hub, capfd):
    for name in ("pytorch_model.bin", "onnx/model.onnx", "original/a.safetensors", "consolidated.safetensors"):
        hub.files[name] = b"unwanted"
    checkpoint = open_checkpoint(MODEL)
    assert {name for name, _ in hub.downloads} <= {path.name for path in checkpoint.folder.iterdir()} == set(SMALL)
    hub.downloads.clear()
    assert np.array_equal(checkpoint.tensors["a"].read(), VALUES)
    assert hub.downloads == [("model.safetensors", 0)]
    assert capfd.readouterr() == ("", "")


def test_the_shards_that_an_index_names_are_downloaded(hub):
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()
    hub.files = SMALL | {"model.safetensors.index.json": index, "one.safetensors": WEIGHTS}
    with pytest.raises(InputError, match=r"'two\.safetensors' is missing"):
        load()
    hub.files["two.safetensors"] = safetensors.numpy.save({"b": VALUES[:1]})
    assert set(open_checkpoint(MODEL).tensors) == {"a", "b"}


def test_side_files_come_with_the_config_and_the_rotation_with_the_weights(hub):
    description = {"optional": {"quarot": {"rotation_map": {"global_rotation": "optional/q.safetensors"}}}}
    small = {"quant_model_description.json": json.dumps(description).encode()}
    small |= {"hf_quant_config.json": b"{ }", "mask_embedding.pt": b"mask"}
    hub.files |= small | {"optional/q.safetensors": b"rotation"}
    folder = open_checkpoint(MODEL).folder
    assert {path.name for path in folder.iterdir()} == {*SMALL, *small}
    for _ in range(2):  # a cache that lacks only the rotation is completed too
        load()
        (folder / "optional/q.safetensors").unlink()


def test_an_adapter_is_downloaded_once(hub):
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": WEIGHTS, "adapter_model.bin": b"unwanted"}
    fingerprint = Adapter.open(MODEL).fingerprint
    assert [name for name, _ in hub.downloads] == ["adapter_config.json", "adapter_model.safetensors"]
    hub.requests = 0
    assert (Adapter.open(MODEL).fingerprint, hub.requests) == (fingerprint, 0)


def test_a_cached_model_opens_without_the_network_or_slow_imports(hub):
    load()
    hub.requests = 0
    script = (
        f"import sys; from outrider.checkpoints import open_checkpoint; open_checkpoint({MODEL!r}).fingerprint;"
        "assert not {'huggingface_hub.utils', 'ml_dtypes', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert hub.requests == 0


def test_a_model_that_the_hub_client_downloaded_opens_without_a_request(hub):
    huggingface_hub.snapshot_download(MODEL)
    hub.requests = 0
    assert np.array_equal(load(), VALUES)
    assert str(open_checkpoint(MODEL).folder / "config.json") == huggingface_hub.try_to_load_from_cache(
        MODEL, "config.json"
    )
    assert hub.requests == 0


def test_a_cache_with_marks_in_place_of_a_listing_opens_without_a_request(hub):
    load()
    root = open_checkpoint(MODEL).folder.parents[1]
    shutil.rmtree(root / "trees")
    (marks := root / ".no_exist" / hub.commit).mkdir(parents=True)
    for name in (
        "generation_config",
        "tokenizer_config",
        "special_tokens_map",
        "hf_quant_config",
        "quant_model_description",
    ):
        (marks / f"{name}.json").touch()
    (marks / "mask_embedding.pt").touch()
    hub.requests = 0
    assert np.array_equal(load(), VALUES)
    assert hub.requests == 0


def test_a_cache_that_lacks_the_tokenizer_is_completed_or_else_used_as_it_is(hub):
    load()
    tokenizer = open_checkpoint(MODEL).folder / "tokenizer.json"
    tokenizer.resolve().unlink()
    load()
    assert tokenizer.exists()
    tokenizer.unlink()
    hub.stop()
    assert np.array_equal(load(), VALUES)


def test_a_truncated_file_in_the_cache_is_mended_by_deleting_it_as_the_error_says(hub):
    load()
    weights = open_checkpoint(MODEL).folder / "model.safetensors"
    os.truncate(weights, 1000)
    with pytest.raises(InputError, match=r"truncated.*Delete it"):
        load()
    weights.unlink()
    assert np.array_equal(load(), VALUES)


def test_an_unknown_model_is_named(hub):
    with pytest.raises(InputError, match=r"owner/typo .*not found on the hub.*spelling"):
        open_checkpoint("owner/typo")
    with pytest.raises(InputError, match=r"not found on the hub.*OWNER/typo.*ollama:typo"):
        open_checkpoint("typo")
    assert not cache_root().exists()


def test_a_gated_model_says_how_to_get_access_and_then_uses_the_token(hub, monkeypatch):
    hub.gated = True
    with pytest.raises(InputError, match=f"gated. Request access at {hub.url}/{MODEL}.*hf auth login"):
        open_checkpoint(MODEL)
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert np.array_equal(load(), VALUES)


@pytest.mark.sweep
@pytest.mark.parametrize("stage", ["revision", "tree", "resolve"])
@pytest.mark.parametrize(
    ("status", "headers", "advice"),
    [
        (429, {"RateLimit": '"api";r=0;t=55'}, "limiting requests.* 55 seconds"),
        (429, {"Retry-After": "7"}, "limiting requests.* 7 seconds"),
        (429, {}, "limiting requests.* a few minutes"),
        (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Awaiting review."}, "no access yet.*Awaiting review"),
        (403, {"X-Error-Message": "Enable access to gated repositories."}, "Enable access.*settings/tokens"),
    ],
)
def test_a_refusal_at_any_stage_is_explained_and_spoils_nothing(hub, monkeypatch, stage, status, headers, advice):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's, between its own attempts
    hub.refusals[stage] = status, headers
    with pytest.raises(InputError, match=advice):
        load()
    hub.refusals.clear()
    assert np.array_equal(load(), VALUES)


def test_offline_mode_with_nothing_cached_is_explained(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="Unset HF_HUB_OFFLINE"):
        open_checkpoint(MODEL)
    assert hub.requests == 0


def test_no_network_with_nothing_cached_is_explained(hub):
    hub.stop()
    with pytest.raises(InputError, match=r"Cannot reach .* network"):
        open_checkpoint(MODEL)


def test_too_little_disk_stops_the_download_before_it_starts(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=1000))
    with pytest.raises(InputError, match=r"Not enough disk space.*HF_HOME"):
        load()
    assert ("model.safetensors", 0) not in hub.downloads


def test_an_unwritable_cache_is_explained(hub):
    cache_root().touch()
    with pytest.raises(InputError, match=r"Cannot save .*HF_HOME"):
        load()


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10_000)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_a_connection_that_keeps_dropping_still_delivers(hub, quick_retries):
    hub.send_weights = lambda output, content: output.write(content[:70_000])
    assert np.array_equal(load(), VALUES)


def test_a_failed_download_is_explained_and_works_on_the_next_run(hub, quick_retries):
    amounts = iter([70_000])
    hub.send_weights = lambda output, content: output.write(content[: next(amounts, 0)])
    with pytest.raises(InputError, match="run again"):
        load()
    hub.send_weights = lambda output, content: output.write(content)
    assert np.array_equal(load(), VALUES)


def test_simultaneous_loads_download_the_weights_once(hub):
    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(values, VALUES) for values in pool.map(lambda _: load(), range(3)))
    assert hub.downloads.count(("model.safetensors", 0)) == 1


@needs_signals
def test_ctrl_c_stops_a_stalled_download(hub):
    release = threading.Event()
    hub.send_weights = lambda output, content: (output.write(content[:200_000]), release.wait(60))
    script = f"from outrider.checkpoints import open_checkpoint; open_checkpoint({MODEL!r}).tensors"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as process:
        try:
            while ("model.safetensors", 0) not in hub.downloads:
                assert process.poll() is None
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == -signal.SIGINT
        finally:
            process.kill()
            release.set()
    hub.send_weights = lambda output, content: output.write(content)
    assert np.array_equal(load(), VALUES)


@pytest.mark.hub
def test_a_real_model_opens_by_name():
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (checkpoint.folder / "tokenizer.json").exists()
    assert checkpoint.take("model.norm.weight", (576,)).read().dtype.name == "bfloat16"
