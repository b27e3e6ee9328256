"""The ways to name a model, and the copies that other programs have downloaded."""

import pytest
from gguf_files import CONVERTED
from mock_hub import MODEL, SMALL, USER_CACHE, WEIGHTS, put, put_in_ollama, serve_hub

from outrider.checkpoints import open_checkpoint
from outrider.checkpoints.file_names import choose_gguf, drafter_files
from outrider.checkpoints.hub import HubName
from outrider.checkpoints.names import is_same_hub_name, names_of, update_download
from outrider.errors import InputError

hub = pytest.fixture(serve_hub)

QWEN2, QWEN3 = ((CONVERTED / f"{name}.gguf").read_bytes() for name in ("qwen2", "qwen3"))
SPLIT = {f"Q8_0/M-Q8_0{path.name[5:]}": path.read_bytes() for path in sorted(CONVERTED.glob("llama-0*"))}
QUANTS = {"M-Q4_K_M.gguf": QWEN3, "M-Q6_K.gguf": QWEN2, "M-IQ2_XS.gguf": b"large", "mmproj-F16.gguf": b"large", **SPLIT}


def kind_of(name):
    return open_checkpoint(name).config.text("model_type")


def file_of(name):
    return next(iter(open_checkpoint(name).tensors.values())).file.path


def downloaded(hub):
    return sorted(name for name, _ in hub.downloads)


@pytest.mark.parametrize(
    ("name", "revision", "file"),
    [
        ("o/r", "main", ""),
        ("o/r:Q4_K_M", "main", "Q4_K_M"),
        ("o/r@v1.0", "v1.0", ""),
        ("o/r@refs/pr/3:q8_0", "refs/pr/3", "q8_0"),
        ("o/r:Q8_0@v1", "v1", "Q8_0"),
        ("o/r/sub/M.Q8_0.gguf", "main", "sub/M.Q8_0.gguf"),
        ("hf.co/o/r:UD-Q4_K_XL", "main", "UD-Q4_K_XL"),
        ("hf.co/o/r:latest", "main", ""),
        ("hf://o/r/M.gguf", "main", "M.gguf"),
        ("huggingface.co/o/r/", "main", ""),
        ("https://www.huggingface.co/o/r.git", "main", ""),
        ("https://huggingface.co/o/r?library=transformers#usage", "main", ""),
        ("https://huggingface.co/o/r?show_file_info=Q8%2FM.gguf", "main", "Q8/M.gguf"),
        ("https://huggingface.co/o/r/tree/refs%2Fpr%2F3", "refs/pr/3", ""),
        ("https://huggingface.co/o/r/tree/main/Q8_0", "main", "Q8_0"),
        ("https://huggingface.co/o/r/blob/v2/config.json", "v2", ""),
        ("https://huggingface.co/o/r/resolve/main/M%20x.gguf?download=true", "main", "M x.gguf"),
    ],
)
def test_a_hub_name_is_read_as_people_paste_it(name, revision, file):
    assert HubName.parse(name) == ("o/r", revision, file)


@pytest.mark.parametrize(
    "name", ["o/r@", "o/r:", "o/r@a@b", "o/r@../../x", "o/../r", "o/a--b", "/o/r", "hf.co/datasets/o/r", "http://x/o/r"]
)
def test_anything_else_is_no_hub_name(name):
    assert HubName.parse(name) is None


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        ("m-BF16 m-F16", "f16", 1),
        ("m-Q6_K_L m-Q6_K", "Q6_K", 1),
        ("m-UD-Q4_K_M m.q4_k_m", "Q4_K_M", 1),
        ("m-Q4_K_M m-UD-Q4_K_XL", "Q4_K_XL", 1),
        ("mmproj-F16 mtp-m-F16 eagle3-m-F16 m-longest-name-F16", "F16", 3),
        ("a/m-Q8_0-00002-of-00002 a/m-Q8_0-00001-of-00002", "m-Q8_0-00002-of-00002.gguf", 1),
        ("m-F16 m-Q8_0 m-Q4_K_M", "", 2),
        ("m-IQ2_M m-F16 m-Q5_K_M", "", 2),
        ("imatrix weights", "", 1),
        ("m-Q4_K_M", "Q4_K", None),
    ],
)
def test_the_file_that_is_meant_is_chosen(files, wanted, chosen):
    names = [f"{name}.gguf" for name in files.split()]
    assert choose_gguf("o/r", names, wanted) == (None if chosen is None else names[chosen])


def test_a_drafter_beside_several_models_must_bear_the_name_of_its_own():
    names = ["A-8B-Q4_0.gguf", "dflash-Q8_0.gguf", "eagle3-A-8B-F16.gguf", "mmproj-A-8B.gguf"]
    assert drafter_files(names, names[0]) == [names[2], names[1]]
    names.append("A-8B-Base-Q4_0.gguf")
    assert (drafter_files(names, names[0]), drafter_files(names, names[-1])) == ([names[2]], [])


def test_an_mtp_head_beside_a_model_leads_and_a_model_that_kept_its_head_is_no_drafter():
    names = ["m-MTP-Q4_K_M.gguf", "eagle3-m-Q8_0.gguf", "mtp-m-BF16.gguf"]
    assert choose_gguf("folder", names, "") == names[0]
    assert drafter_files(names, names[0]) == [names[2], names[1]]


@pytest.mark.parametrize(
    "name",
    [
        "unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL",
        "https://huggingface.co/bartowski/Qwen_Qwen3-8B-GGUF",
        "/models/Qwen3-8B.i1-IQ4_XS-00001-of-00002.gguf",
        "~/Qwen_Qwen3-8B-bf16.gguf",
        "Qwen/Qwen3-8B-AWQ@v1",
    ],
)
def test_a_quantised_copy_is_traced_to_its_original(name):
    assert "qwen3-8b" in names_of(name)
    assert "qwen3-8b" not in names_of(name.replace("8B", "8B-Base"))


@pytest.mark.parametrize(
    ("suffix", "files", "kind"),
    [(":q6_k", ["M-Q6_K.gguf"], "qwen2"), (":Q8_0", list(SPLIT), "llama"), ("", ["M-Q4_K_M.gguf"], "qwen3")],
)
def test_only_the_files_of_one_quantisation_are_downloaded_and_only_once(hub, suffix, files, kind):
    hub.files = QUANTS | {"config.json": b"{}"}
    assert (kind_of(MODEL + suffix), downloaded(hub)) == (kind, files)
    hub.requests = 0
    assert (kind_of(f"hf.co/{MODEL.title()}{suffix or ':Q4_K_M'}"), kind_of(MODEL + suffix)) == (kind, kind)
    assert hub.requests == 0


def test_a_split_model_that_lacks_a_part_is_completed(hub):
    hub.files = QUANTS
    file_of(f"{MODEL}:Q8_0").with_name("M-Q8_0-00003-of-00003.gguf").resolve().unlink()
    hub.downloads.clear()
    assert (kind_of(f"{MODEL}:Q8_0"), downloaded(hub)) == ("llama", list(SPLIT)[2:])


def test_a_bare_name_means_the_safetensors_even_when_a_gguf_is_cached(hub):
    hub.files |= QUANTS
    assert kind_of(f"{MODEL}:Q6_K") == "qwen2"
    assert file_of(MODEL).name == "model.safetensors"


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        (QUANTS, ":Q5_0", "no GGUF file for Q5_0. Choose among 'Q4_K_M', 'Q6_K', 'Q8_0'"),
        (QUANTS, ":IQ2_XS", "IQ2_XS is not supported. Choose 'Q4_K_M'"),
        (QUANTS | {"Other-Q6_K.gguf": b""}, ":Q6_K", r"several models: 'M-Q6_K\.gguf', 'Other"),
        (SMALL, ":Q4_K_M", "no GGUF file .* MODEL-GGUF"),
        (QUANTS, "@nowhere", "no such branch"),
    ],
)
def test_a_wrong_choice_is_explained_before_any_download(hub, files, suffix, message):
    hub.files = files
    with pytest.raises(InputError, match=message):
        open_checkpoint(MODEL + suffix)
    assert not hub.downloads


def test_each_revision_is_kept_apart(hub):
    old = "b" * 40
    hub.branches["refs/pr/1"] = old
    hub.older[old] = {"config.json": b'{"a": 2}', "model.safetensors": WEIGHTS, "M-Q6_K.gguf": QWEN3}
    hub.files |= QUANTS
    for requests in ("some", 0):
        hub.requests = 0
        checkpoints = [open_checkpoint(MODEL + suffix) for suffix in ("", "@refs/pr/1", f"@{old}")]
        assert [(each.config.integer("a"), len(each.tensors)) for each in checkpoints] == [(1, 1), (2, 1), (2, 1)]
        assert [kind_of(f"{MODEL}:Q6_K"), kind_of(f"{MODEL}:Q6_K@refs/pr/1")] == ["qwen2", "qwen3"]
        assert (hub.requests and "some") == requests


def test_another_branchs_file_is_not_taken_for_the_main_one(hub):
    hub.branches["old"], hub.older["b" * 40], hub.files = "b" * 40, {"M-Q6_K.gguf": QWEN3}, QUANTS
    assert [kind_of(f"{MODEL}@old:Q6_K"), kind_of(f"{MODEL}:Q6_K")] == ["qwen3", "qwen2"]


def test_an_update_takes_effect_only_once_it_is_whole(hub):
    file_of(MODEL)
    hub.commit, hub.files = "c" * 40, {"config.json": b'{"a": 3}', "model.safetensors": WEIGHTS[:-1] + b"!"}
    hub.gated = True
    with pytest.raises(InputError):
        update_download(MODEL)
    assert open_checkpoint(MODEL).config.integer("a") == 1
    hub.gated = False
    update_download(MODEL)
    hub.requests = 0
    assert (open_checkpoint(MODEL).config.integer("a"), file_of(MODEL).parent.name, hub.requests) == (3, hub.commit, 0)


@pytest.mark.parametrize(
    "place",
    [
        ".lmstudio/models/Owner/M-GGUF/M-Q4_K_M.gguf",
        f"{USER_CACHE}/llama.cpp/Owner_M-GGUF_M-Q4_K_M.gguf",
        f"hub/models--Owner--M-GGUF/snapshots/{'d' * 40}/M-Q4_K_M.gguf",
        f"own/models--Owner--M-GGUF/snapshots/{'d' * 40}/M-Q4_K_M.gguf",
        "ollama",
    ],
)
def test_another_programs_download_is_used_in_place(hub, tmp_path, monkeypatch, place):
    if place.startswith("own"):
        monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "own"))
    if place == "ollama":
        path = put_in_ollama(tmp_path / "ollama", "hf.co/Owner/M-GGUF/Q4_K_M", QWEN3)
    else:
        path = put(tmp_path / place, QWEN3)
    assert (file_of("owner/m-gguf:q4_k_m"), file_of("Owner/M-GGUF"), hub.requests) == (path, path, 0)


def test_the_hub_is_asked_once_whether_a_bare_name_means_the_local_gguf(hub, tmp_path):
    path = put(tmp_path / ".lmstudio/models" / MODEL / "M-Q6_K.gguf", QWEN2)
    hub.files = QUANTS | {".gitattributes": b"*"}
    assert (file_of(MODEL), downloaded(hub)) == (path, [".gitattributes"])
    hub.requests = 0
    assert (file_of(MODEL), hub.requests) == (path, 0)


def test_ollamas_names_work(hub, tmp_path):
    latest = put_in_ollama(tmp_path / "ollama", "registry.ollama.ai/library/qwen3/latest", QWEN3)
    other = put_in_ollama(tmp_path / "ollama", "registry.ollama.ai/Ann/tuned/0.5b-q8_0", QWEN2)
    names = ("qwen3", "qwen3:latest", "library/Qwen3", "ann/tuned:0.5b-Q8_0")
    assert [file_of(f"ollama:{name}") for name in names] == [latest, latest, latest, other]
    assert file_of(latest) == latest
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("qwen3", "It has 'qwen3:8b'.*ollama pull qwen3:latest"),
        ("../../x", "has not downloaded"),
        ("tuned", "adapter"),
        ("cloud", "names no GGUF weights"),
        ("torn", "not valid JSON"),
    ],
)
def test_what_ollama_lacks_is_explained(hub, tmp_path, name, message):
    root, library = tmp_path / "ollama", "registry.ollama.ai/library"
    put_in_ollama(root, f"{library}/qwen3/8b", QWEN3)
    put_in_ollama(root, f"{library}/tuned/latest", QWEN3, ["adapter"])
    put(root / f"manifests/{library}/cloud/latest", b'{"layers": null}')
    put(root / f"manifests/{library}/torn/latest", b'{"lay')
    with pytest.raises(InputError, match=message):
        open_checkpoint(f"ollama:{name}")


def test_a_folder_of_one_models_ggufs_stands_for_it(tmp_path):
    for name in ("M-Q6_K.gguf", "M-Q4_K_M.gguf", "mmproj-F16.gguf"):
        put(tmp_path / name, QUANTS[name])
    assert file_of(tmp_path).name == "M-Q4_K_M.gguf"
    put(tmp_path / "Other-Q8_0.gguf", QWEN2)
    with pytest.raises(InputError, match="several models"):
        open_checkpoint(tmp_path)


def test_spellings_of_one_hub_name_are_the_same_and_other_files_of_it_are_not():
    others = ("https://hf.co/Owner/Repo:q8_0", "owner/repo@main:Q8_0", "owner/repo", "owner/repo:Q8_0@v1", "")
    assert [is_same_hub_name("owner/repo:Q8_0", other) for other in others] == [True, True, False, False, False]
