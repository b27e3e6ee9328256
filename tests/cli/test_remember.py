"""`--remember`: what is kept on disk, and that nothing in it can change an answer."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from drivers import generate as generate_with
from drivers import open_driver
from systems import is_private

from outrider import LLM, SamplingParams
from outrider.backends.native.packed_cache import private_directory
from outrider.cache import page_files
from outrider.drafters.recycle import journal
from outrider.drafters.recycle.journal import Journal, journals

ANSWER = "--max-tokens", 60, "--ignore-eos", "--temperature", 1, "--seed", 1, "--threads", 1


@pytest.fixture
def answer(model):
    """A fresh engine's tokens and log-probabilities, and its rounds."""

    def run(drafter="recycle", **options):
        llm = LLM(model, drafter, draft_tokens=None if drafter == "none" else 4, threads=1, **options)
        [result] = llm.generate("Hi", SamplingParams(max_tokens=60, ignore_eos=True, temperature=1, seed=1))
        return (result.token_ids, result.logprobs), result.stats.rounds

    return run


def test_a_later_engine_gains_from_what_was_kept_only_if_it_asks(answer):
    expected, _ = answer("none")
    (first, cold), (second, warm), (third, unasked) = answer(remember=True), answer(remember=True), answer()
    assert first == second == third == expected
    assert warm < 0.6 * cold
    assert unasked == cold


def test_what_was_kept_outlives_a_touch_of_the_models_files(answer, model):
    _, cold = answer(remember=True)
    for path in model.iterdir():
        path.touch()
    assert answer(remember=True)[1] < 0.6 * cold


def test_without_the_flag_only_packed_weights_are_written(generate, packed_weights):
    assert generate("Hi", *ANSWER).status == 0
    assert {path.suffix for path in packed_weights.rglob("*") if path.is_file() and path.stat().st_size} == {".packed"}
    assert not private_directory().exists() and not page_files.root().exists()


def test_it_is_private_and_listed_and_cleared(outrider, generate, model):
    assert generate("Hi", "--remember").status == 0
    [path] = journals()
    assert is_private(path.parent, path)
    assert any("remembered" in line and str(model) in line for line in outrider("cache", "list").out.splitlines())
    outrider("cache", "clear")
    assert not any(entry.stat().st_size for entry in path.parent.iterdir())


@pytest.mark.heavy
def test_bench_neither_uses_nor_keeps_what_was_learned(outrider, generate, model, prompts):
    def tokens_per_round(*more):
        options = "--model", model, "--prompts", prompts({"prompt": "Hi"}), "--draft-tokens", 4, *ANSWER
        return outrider("bench", *options, "--json", *more).objects[0]["overall"]["contenders"]["speculative"][
            "tokens_per_round"
        ]

    generate("Hi", "--remember", *ANSWER)
    [path] = journals()
    kept, pages = path.read_bytes(), list(page_files.models())
    assert tokens_per_round("--runs", 2, "--remember") == tokens_per_round("--runs", 1) < 2
    assert (path.read_bytes(), list(page_files.models())) == (kept, pages)


def test_no_damage_and_no_forged_record_changes_an_answer(answer):
    expected, _ = answer(remember=True)
    [path] = journals()
    sound, rng = path.read_bytes(), np.random.default_rng(0)
    [(lessons, tokens)] = journal._records(sound)

    def spoilt(data, values):
        words = np.frombuffer(data, np.int32).copy()
        words[rng.integers(len(words), size=len(words) // 30)] = rng.choice(values, len(words) // 30)
        return words.tobytes()

    extremes = [-1, -(2**31), 2**31 - 1, 320, 0x7F800000, 1]
    forged = [journal._record(spoilt(lessons, values), spoilt(tokens, values)) for values in (extremes, range(320))]
    for data in (b"", sound[:-7], rng.bytes(5000), journal._record(b"odd", b"sizes"), *forged):
        path.write_bytes(data)
        assert answer(remember=True)[0] == expected
        assert list(journals()) == [path]


def test_a_record_cut_short_by_a_kill_costs_only_itself():
    kept = Journal("model", "key")
    kept.append(b"first", b"1")
    [path] = journals()
    before = path.read_bytes()
    record = journal._record(b"second", b"2")
    for size in range(len(record)):
        path.write_bytes(before + record[:size])
        kept.append(b"third", b"3")
        assert kept.read() == [(b"first", b"1"), (b"third", b"3")]


def test_two_processes_at_once_lose_nothing():
    script = (
        "import sys; from outrider.drafters.recycle.journal import Journal; journal = Journal('model', 'key'); print();"
        "sys.stdout.flush(); input(); [journal.append(bytes(20000), f'{sys.argv[1]} {n}'.encode()) for n in range(50)]"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    writers = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
    for writer in writers:
        writer.communicate()
    answers = sorted(answer.decode() for _, answer in Journal("model", "key").read())
    assert answers == sorted(f"{name} {n}" for name in "ab" for n in range(50))


def test_a_full_file_keeps_its_newer_half(monkeypatch):
    monkeypatch.setattr(journal, "_MOST_BYTES", 4000)
    kept = Journal("model", "key")
    for number in range(100):
        kept.append(bytes(100), bytes([number]))
    [(path, name)] = journals().items()
    numbers = [answer[0] for _, answer in kept.read()]
    assert (name, is_private(path), numbers) == ("model", True, list(range(numbers[0], 100)))
    assert 1800 < path.stat().st_size <= 4000


@pytest.mark.heavy
def test_a_folder_that_cannot_be_written_costs_one_warning(generate, prompts, packed_weights):
    packed_weights.mkdir()
    private_directory().write_text("in the way")
    outcome = generate("--prompts", prompts({"prompt": "Hi"}, {"prompt": "Ho"}), "--remember")
    assert (outcome.status, outcome.err.count("--remember cannot write")) == (0, 1)


@pytest.mark.heavy
def test_prompts_are_counted_listed_and_cleared(outrider, model):
    def cached():
        with closing(open_driver(model, remember=True)) as driver:
            return generate_with(driver, ["Hi there, " * 10], SamplingParams(max_tokens=1))[0].stats.cached_tokens

    assert cached() == 0 < cached()
    assert any("prompts" in line and str(model) in line for line in outrider("cache", "list").out.splitlines())
    outrider("cache", "clear")
    assert not any(entry.stat().st_size for entry in page_files.root().iterdir())
    assert cached() == 0


def test_a_file_in_the_way_of_the_prompts_costs_one_warning(outrider, generate, packed_weights):
    packed_weights.mkdir()
    page_files.root().write_text("in the way")
    outcome = generate("Hi", "--remember", *ANSWER)
    assert (outcome.status, outcome.err.count("--remember cannot keep prompts")) == (0, 1)
    assert outrider("cache", "list").status == outrider("cache", "clear").status == 0


@pytest.mark.heavy
@pytest.mark.parametrize(("backend", "warnings"), [("torch", 1), ("native", 0)])
def test_the_flag_says_when_it_has_nothing_to_keep(generate, backend, warnings):
    outcome = generate("Hi", "--remember", "--drafter", "ngram", "--backend", backend)
    assert (outcome.status, outcome.err.count("--remember has no effect")) == (0, warnings)


def test_clearing_takes_our_seeds_and_leaves_other_programs_files(outrider, packed_weights):
    packed_weights.mkdir()
    for name in ("0a" * 16 + "-v1.seed", "random.seed"):
        (packed_weights / name).write_bytes(b"1234")
    outrider("cache", "clear")
    assert [path.name for path in packed_weights.iterdir()] == ["random.seed"]
