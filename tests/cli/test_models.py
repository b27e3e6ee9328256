"""`outrider pull` and `outrider list`."""

import json
import re

import pytest
from gguf_files import CONVERTED, Model, random_model
from mock_hub import MODEL, USER_CACHE, WEIGHTS, files_of, put, put_in_ollama, serve_hub
from systems import needs_unix_files
from tiny_models import EAGLE_SPECULATORS, FIXTURES

from outrider.checkpoints import open_checkpoint
from outrider.checkpoints.stores import StoredModel
from outrider.drafters.learned import Gain, Shelf
from outrider.machine import format_size

hub = pytest.fixture(serve_hub)

TARGET, PUBLISHED = "Qwen/Qwen3-32B", "RedHatAI/Qwen3-32B-speculator.eagle3"
QWEN3 = (CONVERTED / "qwen3.gguf").read_bytes()


def listed(outrider):
    outcome = outrider("list")
    assert (outcome.status, outcome.err) == (0, "")
    return {name: rest for name, *rest in (re.split(r"  +", line) for line in outcome.out.splitlines()[1:])}


@pytest.mark.heavy
def test_after_a_pull_nothing_is_left_to_download_or_pack(hub, outrider, model, packed_weights):
    hub.others = {TARGET: files_of(model)}
    assert "Going on without" in outrider("pull", TARGET, "--threads", 1).err
    hub.others[PUBLISHED] = files_of(EAGLE_SPECULATORS)
    outcome = outrider("pull", TARGET, "--threads", 1)
    assert (outcome.status, outcome.out) == (0, f"{TARGET} is ready: int8, drafter {PUBLISHED}.\n")
    assert outcome.err.startswith(f"Downloading the drafter {PUBLISHED}")
    hub.requests, packed = 0, set(packed_weights.glob("*.packed"))
    assert PUBLISHED in outrider("generate", "-m", TARGET, "--max-tokens", 2, "--threads", 1, "Hi").err
    assert {name: rest[1:] for name, rest in listed(outrider).items()} == {TARGET: ["hub", PUBLISHED]}
    assert (hub.requests, set(packed_weights.glob("*.packed")), len(packed)) == (0, packed, 2)


def test_the_list_names_a_models_own_head_and_hides_an_assistant(hub, outrider):
    drafters = FIXTURES / "drafters"
    hub.others = {
        "a/qwen": files_of(drafters / "mtp-qwen35/drafter"),
        "a/b": files_of(drafters / "assistant-gemma4/drafter"),
    }
    assert outrider("pull", "a/qwen", "--threads", 1).out.endswith("drafter mtp.\n")
    assert open_checkpoint("a/b").tensors
    assert {name: rest[1:] for name, rest in listed(outrider).items()} == {"a/qwen": ["hub", "mtp"]}


def test_the_list_shows_the_newest_drafter_that_was_learned_with_adapters(outrider, model, fixtures, monkeypatch):
    monkeypatch.setattr("outrider.cli.list.stored_models", lambda: [StoredModel(str(model), "here", [])])
    own, other = open_checkpoint(model), open_checkpoint(fixtures / "drafters/targets/llama")
    for target, speed_up in ((own, 1.1), (own, 1.2), (other, 1.3)):
        shelf = Shelf(target, ["an/adapter"])
        shelf.work.mkdir(parents=True)
        shelf.adopt(shelf.work, Gain(target.name, "recycle", speed_up, 2.0, 1.5))
    assert listed(outrider)[str(model)][-1] == "recycle; with --lora, learned (1.20× as fast as recycle)"


def test_a_pull_without_a_network_keeps_what_is_cached(hub, outrider):
    hub.files = {"M-F32.gguf": QWEN3}
    assert outrider("pull", MODEL, "--threads", 1).status == 0
    hub.stop()
    outcome = outrider("pull", MODEL, "--threads", 1)
    assert (outcome.status, "cannot look for a newer version" in outcome.err) == (0, True)


def test_a_pull_of_nothing_is_refused(hub, outrider):
    outrider("pull", "owner/typo").assert_refused("not found on the hub")


def test_an_empty_list_says_how_to_get_a_model(hub, outrider):
    outcome = outrider("list")
    assert (outcome.status, outcome.out, "outrider pull" in outcome.err) == (0, "", True)


@needs_unix_files
def test_the_list_covers_every_store_and_survives_what_is_in_them(hub, outrider, tmp_path):
    studio, ollama, library = tmp_path / ".lmstudio/models/ann", tmp_path / "ollama", "registry.ollama.ai/library"
    parts = [put(studio / f"A/A-F32{path.name[5:]}", path.read_bytes()) for path in CONVERTED.glob("llama-0*")]
    random_model("Q8_0", width=64, layers=8).write(put(studio / "F/F-Q8_0.gguf", b""))
    put(studio / "F/eagle3-F-F32.gguf", (CONVERTED / "eagle3-speculators.gguf").read_bytes())
    put(studio / "A/mmproj-F16.gguf", b"")
    put(studio / "B/B-Q8_0.gguf", QWEN3[:5000])
    Model.converted("qwen3").changed({"general.architecture": "mamba"}).write(put(studio / "C/C-Q4_0.gguf", b""))
    put(studio / "D/\x1b[2J\nD.gguf", QWEN3)
    older = put(tmp_path / USER_CACHE / "llama.cpp/ann_E_E-Q8_0.gguf", QWEN3)
    put_in_ollama(ollama, f"{library}/qwen3/8b", QWEN3)
    put(ollama / f"manifests/{library}/torn/latest", b"{")
    for name, config in (("bert", {"model_type": "bert"}), ("gpt", {"architectures": ["GPT2LMHeadModel"]})):
        hub.others[f"ann/{name}"] = {"config.json": json.dumps(config).encode(), "model.safetensors": WEIGHTS}
        len(open_checkpoint(f"ann/{name}").tensors)
    put(tmp_path / "hub/models--ann--odd/refs/main", b"\xff")
    hub.requests = 0

    rows = listed(outrider)
    assert {name: rest[1:] for name, rest in rows.items()} == {
        "ann/A:F32": ["LM Studio", "recycle"],
        "ann/F:Q8_0": ["LM Studio", "ann/F:eagle3-F-F32.gguf"],
        "ann/B:Q8_0": ["LM Studio", "(damaged or incomplete)"],
        "ann/C:Q4_0": ["LM Studio", "(not supported)"],
        r"ann/D:\x1b[2J\nD.gguf": ["LM Studio", "recycle"],
        str(older): ["llama.cpp", "recycle"],
        "ollama:qwen3:8b": ["Ollama", "recycle"],
        "ollama:torn:latest": ["Ollama", "(damaged or incomplete)"],
        "ann/gpt": ["hub", "(not supported)"],
    }
    assert (rows["ann/A:F32"][0], hub.requests) == (format_size(sum(path.stat().st_size for path in parts)), 0)
