"""The prompt cache on disk: a later engine skips what an earlier one read, and nothing there can change a bit."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from drivers import generate, open_driver, outcome, pages_in_use, with_pages
from filelock import FileLock
from systems import WINDOWS, is_private
from tiny_models import EAGLE_ORIGINAL, EAGLE_SPECULATORS, EAGLE_TARGET, FIXTURES, blurred_copy, edited_copy

from outrider import InputError, SamplingParams, _core
from outrider.cache import disk, page_files, sequence
from outrider.cache.page_files import PageFolder, name_of
from outrider.engine import remembering

PARAMS = SamplingParams(max_tokens=12, temperature=0.9, seed=5, ignore_eos=True, top_logprobs=2)
LLAMA, SLIDING, HYBRID = (FIXTURES / f"targets/{name}/target" for name in ("llama", "gpt-oss", "qwen35"))
LORA = FIXTURES / "targets/llama-lora"


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(3, 250), k=length)


PROMPT = prompt_of(100)


@pytest.fixture(autouse=True)
def empty_root(monkeypatch):
    """Weights stay packed from test to test. Prompts here come milliseconds apart, so pages must age more slowly."""
    shutil.rmtree(page_files.root(), ignore_errors=True)
    monkeypatch.setattr(sequence, "_PAGE_AGE", 1000)
    monkeypatch.setattr("outrider.engine.driver.gc.collect", lambda: None)


def run(model, prompt=PROMPT, drafter="none", params=PARAMS, **options):
    """In an engine of its own: the tokens that it skipped, and its result."""
    driver = open_driver(model, drafter, **{"remember": True, "precision": "int8"} | options)
    [result] = generate(driver, [prompt], params)
    assert pages_in_use(driver) == 0
    driver.close()
    return result.stats.cached_tokens, result


def assert_skips(model, prompt, cached, **options):
    skipped, result = run(model, prompt, **options)
    assert (skipped, outcome(result)) == (cached, outcome(run(model, prompt, **options | {"remember": False})[1]))
    return result


def files():
    """In the order of their use, so a prompt's first page comes first."""
    return sorted(page_files.root().glob("*/*.page"), key=lambda path: -path.stat().st_mtime_ns)


def bytes_kept():
    return sum(page.size for _, pages in page_files.models() for page in pages)


@pytest.mark.parametrize(
    ("name", "kv_precision"),
    [
        ("llama", "float8"),
        ("gpt-oss", "auto"),
        ("gemma4-edge", "float32"),
        ("qwen35", "auto"),
        ("qwen4-moe", "auto"),
    ],
)
def test_a_prompt_and_its_next_turn_are_skipped_after_a_restart(name, kv_precision):
    model = FIXTURES / "targets" / name / "target"
    params = SamplingParams(max_tokens=30, seed=1, ignore_eos=True)
    skipped, first = run(model, kv_precision=kv_precision, chunk=40, params=params)
    assert (skipped, len(first.token_ids)) == (0, 30)
    assert_skips(model, PROMPT, 96, kv_precision=kv_precision, threads=2, kv_memory="6MiB")
    assert_skips(model, PROMPT + first.token_ids + prompt_of(9, 1), 128, kv_precision=kv_precision)


@pytest.mark.parametrize(
    "name", ["eagle3-original", "dflash-zlab", "dspark-gemma4", "mtp-qwen35", "mtp-qwen4", "assistant-gemma4", "model"]
)
def test_a_drafter_proposes_after_a_restart_what_it_did_before(name, tmp_path):
    if name == "model":
        model, drafter = EAGLE_TARGET, blurred_copy(EAGLE_TARGET, tmp_path, 0.3)
    else:
        folder = FIXTURES / "drafters" / name
        model, drafter = folder / json.loads((folder / "golden.json").read_text())["target"], folder / "drafter"
    (cold, before), (warm, after) = (run(model, drafter=drafter, draft_tokens=3) for _ in range(2))
    assert (cold, warm) == (0, 96)
    assert before.stats.drafted > 0
    assert (after.trace, outcome(after)) == (before.trace, outcome(before))


def test_a_draft_model_does_not_read_the_prompt_again():
    run(EAGLE_TARGET, drafter=EAGLE_TARGET, draft_tokens=3)
    driver = open_driver(EAGLE_TARGET, EAGLE_TARGET, draft_tokens=3, precision="int8", remember=True)
    context = driver.request(PROMPT, PARAMS).context
    driver.engine.drafter.start(context, [0])
    assert driver.engine.drafter.backlog(context) == 0


def test_the_targets_pages_serve_any_drafter_but_a_head_needs_its_own():
    options = {"draft_tokens": 3, "drafter": EAGLE_ORIGINAL}
    run(EAGLE_TARGET, **options)
    assert run(EAGLE_TARGET, drafter="ngram")[0] == 96
    changes = {"drafter": EAGLE_SPECULATORS}, {"drafter_options": {"rope_theta": 99.0}}, {"drafter_precision": "int4"}
    assert [run(EAGLE_TARGET, **options | change)[0] for change in (*changes, {})] == [0, 0, 0, 96]


def test_nothing_is_found_under_anything_else_that_decides_the_bits(tmp_path, monkeypatch):
    model = edited_copy(LORA / "target", tmp_path / "model")
    adapter = shutil.copytree(LORA / "adapter", tmp_path / "adapter")

    def edit(path, **changes):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    for options in ({}, {"precision": "int4"}, {"kv_precision": "float8"}, {"lora": adapter}):
        assert [run(model, **options)[0] for _ in range(2)] == [0, 96]
    edit(adapter / "adapter_config.json", lora_alpha=3)
    assert run(model, lora=adapter)[0] == 0
    edit(model / "config.json", rope_theta=500.0, rope_parameters=None, rope_scaling=None)
    assert run(model)[0] == 0
    edited_copy(LORA / "target", model, tensors=lambda tensors: tensors["model.embed_tokens.weight"].fill(1))
    assert [run(model)[0] for _ in range(2)] == [0, 96]
    for name in _core.instruction_sets()[1:]:
        monkeypatch.setenv("OUTRIDER_ISA", name)
        assert run(model)[0] == 0


def test_the_key_follows_the_build_of_the_kernels_and_of_the_python(tmp_path, monkeypatch, caplog):
    core, source = tmp_path / "core.so", tmp_path / "models/rope.py"
    source.parent.mkdir()
    monkeypatch.setattr(_core, "__file__", str(core))
    monkeypatch.setattr(remembering, "__file__", str(tmp_path / "engine/remembering.py"))

    def build(kernels, python, imported_at=2**62):
        core.write_text(kernels), source.write_text(python)
        monkeypatch.setattr(remembering, "_IMPORTED_AT", imported_at)
        return remembering._build.__wrapped__()

    assert build("a", "b") == build("a", "b") not in (build("A", "b"), build("a", "B"))
    assert not caplog.text
    assert build("a", "b", imported_at=0) != build("a", "b")
    assert "has changed since this process began" in caplog.text


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a bit": flip,
    "not numbers": lambda path: path.write_bytes(b"\xff" * path.stat().st_size),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "another page": lambda path: shutil.copyfile(files()[0], path),
}
if not WINDOWS:
    DAMAGE["a pipe"] = lambda path: (path.unlink(), os.mkfifo(path))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_costs_what_follows_it_once(damage):
    run(LLAMA)
    DAMAGE[damage](files()[3])
    assert_skips(LLAMA, PROMPT, 48)
    assert run(LLAMA)[0] == 96


@pytest.mark.parametrize(
    ("model", "drafter"), [(SLIDING, "none"), (HYBRID, "none"), (EAGLE_TARGET, EAGLE_ORIGINAL)], ids=str
)
def test_any_one_group_may_be_wholly_damaged(model, drafter):
    options = {"prompt": prompt_of(200), "drafter": drafter, "draft_tokens": 3}
    _, expected = run(model, **options)
    groups = {(path.parent, path.stem.split("-")[1]) for path in files()}
    assert len(groups) == 2
    for folder, group in groups:
        for path in folder.glob(f"*-{group}.page"):
            DAMAGE["not numbers"](path)
        for cached in (0, 192):
            skipped, result = run(model, **options)
            assert (skipped, outcome(result), result.trace) == (cached, outcome(expected), expected.trace)


def test_another_models_pages_under_our_names_are_removed():
    run(LLAMA)
    ours = files()
    run(LLAMA, precision="int4")
    for path in set(files()) - set(ours):
        shutil.copyfile(path, ours[0].with_name(path.name))
    assert_skips(LLAMA, PROMPT[:10] + prompt_of(30, 1), 0)
    assert run(LLAMA, PROMPT[:70], params=SamplingParams(max_tokens=1))[0] == 0
    assert_skips(LLAMA, PROMPT, 64)


@pytest.mark.parametrize("model", [LLAMA, SLIDING, HYBRID], ids=lambda path: path.parent.name)
def test_what_memory_has_evicted_comes_back_within_its_pages(model):
    prompts = [prompt_of(100, seed) for seed in range(4)]
    expected = list(map(outcome, generate(open_driver(model), prompts, PARAMS)))
    driver = with_pages(open_driver(model, remember=True), 9)
    if model == HYBRID:
        driver.engine.cache.groups[-1].snapshots.size = 3
    for cached in (0, 96):
        results = generate(driver, prompts, PARAMS)
        assert [result.stats.cached_tokens for result in results] == [cached] * 4
        assert list(map(outcome, results)) == expected
    assert pages_in_use(driver) == 0
    driver.close()


def test_the_least_recently_used_prompt_goes_first_and_from_its_end(monkeypatch):
    first, second, third = (prompt_of(100, seed) for seed in range(3))
    run(LLAMA, first), run(LLAMA, second), run(LLAMA, first)
    monkeypatch.setenv("OUTRIDER_PROMPT_CACHE_SIZE", str(limit := bytes_kept() * 4 // 3))
    run(LLAMA, third)
    assert bytes_kept() <= limit
    assert [run(LLAMA, prompt)[0] for prompt in (first, third)] == [96, 96]
    assert 0 < run(LLAMA, second)[0] < 96


@pytest.mark.parametrize("scarce", ["limit", "disk"])
def test_of_a_prompt_that_does_not_fit_the_start_is_kept(scarce, monkeypatch, caplog):
    run(LLAMA, prompt_of(20, 1), params=SamplingParams(max_tokens=1))
    room, usage = 4 * bytes_kept(), shutil.disk_usage("/")
    if scarce == "limit":
        monkeypatch.setenv("OUTRIDER_PROMPT_CACHE_SIZE", str(room))
    else:
        spare = 10**8
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: usage._replace(total=10 * spare, free=spare + room - bytes_kept())
        )
    assert run(LLAMA)[0] == 0
    assert caplog.text.count("no room") == 1
    assert_skips(LLAMA, PROMPT, 64)
    assert bytes_kept() == room


def test_a_disk_that_fills_amid_a_file_costs_one_warning_and_leaves_nothing(monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(PageFolder, "_trailer", full)
    assert_skips(LLAMA, PROMPT, 0)
    assert caplog.text.count("No space left") == 1
    assert not files() and not (page_files.root() / "partial").exists()


def test_a_stuck_writer_holds_up_no_answer_and_little_memory(monkeypatch, caplog):
    monkeypatch.setattr(disk, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(disk, "_MOST_WAITING", 1)
    driver = open_driver(LLAMA, remember=True)
    with FileLock(page_files.root() / "lock"):
        generate(driver, [PROMPT], PARAMS)
        assert len(driver.engine.cache.groups[0].pool.disk._writer.waiting) == 1
    assert "does not keep up" in caplog.text
    driver.close()


def test_pages_that_memory_still_holds_are_written_again_when_they_are_used():
    driver = open_driver(LLAMA, remember=True, precision="int8")
    generate(driver, [PROMPT], PARAMS)
    while driver.engine.cache.groups[0].pool.disk._writer.waiting:
        time.sleep(0.001)
    page_files.clear()
    assert not files()
    generate(driver, [PROMPT], PARAMS)
    driver.close()
    assert run(LLAMA)[0] == 96


def test_closing_leaves_no_thread_and_files_for_the_owner_alone(monkeypatch):
    monkeypatch.setattr(disk, "_READER_BYTES", 1)
    threads, umask = set(threading.enumerate()), os.umask(0)
    try:
        run(LLAMA)
        assert_skips(LLAMA, PROMPT, 96)
    finally:
        os.umask(umask)
    assert set(threading.enumerate()) <= threads
    assert files() and is_private(page_files.root(), *page_files.root().rglob("*"))


def test_nothing_is_kept_without_the_flag_or_with_no_room_and_a_bad_size_is_refused(monkeypatch):
    run(LLAMA, remember=False)
    monkeypatch.setenv("OUTRIDER_PROMPT_CACHE_SIZE", "0")
    run(LLAMA)
    assert not page_files.root().exists()
    monkeypatch.setenv("OUTRIDER_PROMPT_CACHE_SIZE", "plenty")
    with pytest.raises(InputError, match=r"OUTRIDER_PROMPT_CACHE_SIZE.*plenty"):
        run(LLAMA)


def test_the_torch_back_end_says_that_it_keeps_no_prompts(caplog):
    open_driver(LLAMA, backend="torch", remember=True)
    assert "keeps no prompts on the torch back end" in caplog.text
    assert not page_files.root().exists()


def test_two_writers_share_one_limit_and_leave_other_files():
    limit, page = 20 * 4096, np.arange(100, dtype=np.uint8)
    folders = [PageFolder(name, name.encode(), limit) for name in "ab"]
    (page_files.root() / "notes.txt").write_text("mine")
    (page_files.root() / "used").write_bytes(bytes(16))
    (page_files.root() / "partial").write_text("a killed writer's")
    largest = []

    def write(folder):
        for number in range(60):
            folder.write(name_of(bytes([number]) * 16, 0), page, time.time_ns())
            with FileLock(page_files.root() / "lock", poll_interval=0.001):
                largest.append(bytes_kept())

    writers = [threading.Thread(target=write, args=(folder,)) for folder in folders]
    [writer.start() for writer in writers], [writer.join() for writer in writers]
    assert (len(largest), max(largest)) == (120, limit)
    by_name = {folder._name: folder for folder in folders}
    assert all(by_name[path.parent.name].read(path.name, np.empty_like(page)) for path in files())
    page_files.clear()
    assert {path.name for path in page_files.root().iterdir()} <= {"lock", "notes.txt"} and files() == []
    assert (page_files.root() / "notes.txt").exists()


def test_a_prompt_outlives_a_kill_in_the_middle_of_its_answer_and_of_a_file():
    """The process stops for good inside the first file that follows the prompt's."""
    script = f"""
import os, threading
from outrider import LLM, SamplingParams
from outrider.cache.page_files import PageFolder
trailer, written = PageFolder._trailer, []
def stop(*arguments):
    if len(written) == 6:
        print(flush=True)
        threading.Event().wait()
    written.append(None)
    return trailer(*arguments)
PageFolder._trailer = stop
llm = LLM({str(LLAMA)!r}, "none", threads=1, remember=True)
llm.generate([{PROMPT}], SamplingParams(max_tokens=1500, ignore_eos=True))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert process.returncode == (1 if WINDOWS else -signal.SIGKILL) and (page_files.root() / "partial").exists()
    assert_skips(LLAMA, PROMPT, 96)
    run(LLAMA, prompt_of(20, 1))
    assert not (page_files.root() / "partial").exists()
