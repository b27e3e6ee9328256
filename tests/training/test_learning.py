"""Learning from remembered traffic: what is kept, what is adopted, and what a failure leaves."""

import errno
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from drivers import generate, open_driver, outcome
from filelock import FileLock
from learning_in_use import PARAMS, learn, learn_briefly, prompts, shelf_of, use
from systems import is_private
from tiny_models import EAGLE_SPECULATORS, EAGLE_TARGET, FIXTURES

from outrider import InputError, SamplingParams
from outrider.backends.native.packed_cache import private_directory
from outrider.backends.torch.backend import TorchBackend
from outrider.checkpoints import open_checkpoint
from outrider.checkpoints.stores import StoredModel
from outrider.cli.main import main
from outrider.drafters import learned, records
from outrider.drafters.mtp.checkpoint import BuiltInHead
from outrider.drafters.recycle.journal import journals
from outrider.drafters.traffic import split
from outrider.engine.config import EngineConfig
from outrider.training import fitting, learning
from outrider.training.methods import unroll
from outrider.training.student import load_mtp_student
from outrider.training.teacher import Teacher, Text
from outrider.training.texts import general_texts
from outrider.training.trial import Contender

MODEL = EAGLE_TARGET
ADAPTED = FIXTURES / "targets/llama-lora"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answers(model=MODEL, drafter="auto", numbers=range(500, 516), **options):
    """To prompts that were never sent before: the drafter's name, the outcomes, and the rounds."""
    driver = open_driver(model, drafter, draft_tokens=None if drafter == "none" else 3, **options)
    results = generate(driver, prompts(numbers), PARAMS)
    return driver.drafter_name, list(map(outcome, results)), sum(result.stats.rounds for result in results)


def test_answers_are_kept_only_with_the_flag_and_for_the_owner_alone():
    answers()
    assert not private_directory().exists()
    results = use(MODEL, [1, 2, 1])
    kept = [
        (each.prompt.tolist(), each.tokens[each.prompt_length :].tolist()) for each in shelf_of(MODEL).traffic.read()
    ]
    assert sorted(kept) == sorted(zip(prompts([1, 2]), (result.token_ids for result in results[:2]), strict=True))
    [path] = journals("traffic")
    assert is_private(path.parent, path)


def test_of_a_long_exchange_the_prompts_ends_and_the_answers_start_are_kept():
    traffic = shelf_of(MODEL).traffic
    traffic.add(range(5000), range(5000, 9000), -1, 0.5)
    traffic.journal.append(b"no head", b"odd")
    [kept] = traffic.read()
    assert kept.tokens.tolist() == [*range(256), *range(5000 - 768, 5000 + 1024)]
    assert (kept.prompt_length, kept.temperature) == (1024, 0.5)


def test_a_held_out_prompt_is_never_taught_whatever_its_answer_and_however_the_traffic_grows():
    traffic, held_out = shelf_of(MODEL).traffic, set()
    for answer in range(3):
        for prompt in prompts(range(60 * answer + 60)):
            traffic.add(prompt, [answer] * 4, -1, 1)
        taught, judged = split(traffic.read())
        held_out |= {each.prompt.tobytes() for each in judged}
        assert len(held_out) == len(judged) and held_out.isdisjoint(each.prompt.tobytes() for each in taught)


@pytest.mark.parametrize("adapter", [-1, 0])
def test_reading_an_answer_gives_the_very_example_that_writing_it_did(adapter):
    config = EngineConfig(ADAPTED / "target", lora={"a": ADAPTED / "adapter"}, threads=1, chunk=16, concurrency=1)
    teacher = Teacher(config, lambda target: (1, 2))
    asked = [[*range(3, 40), last] for last in (50, 51)]  # whose start the cache supplies
    params = SamplingParams(max_tokens=30, ignore_eos=True, lora=None if adapter < 0 else "a")
    written = dict(teacher.answer(asked, [params] * 2))
    read = dict(teacher.read(Text(written[n].tokens.tolist(), len(asked[n]), adapter) for n in range(2)))
    for n in range(2):
        assert all(torch.equal(tensor, vars(read[n])[name]) for name, tensor in vars(written[n]).items())


def test_prompts_are_answered_again_with_their_adapters_for_as_long_as_there_is_time_and_room():
    config = EngineConfig(ADAPTED / "target", lora={"a": ADAPTED / "adapter"}, threads=1, concurrency=1)
    teacher, recipe = Teacher(config, lambda target: (1, 2)), learning.Recipe()
    texts = [Text([*range(3, 12 + n), *[7] * 6], 9 + n, n % 2 - 1) for n in range(8)]
    examples = fitting.answer_again(teacher, texts, recipe, 1 << 20, lambda: True)
    for text, example in zip(texts, examples, strict=True):
        tokens = example.tokens.tolist()
        assert tokens[: example.prompt_length] == text.tokens[:-6] and 2 <= example.answer_length <= 6
        [(_, read)] = teacher.read([text._replace(tokens=tokens)])
        assert torch.equal(read.features, example.features)
    assert 1 <= len(fitting.answer_again(teacher, texts, recipe, 1, lambda: True)) <= 2
    assert fitting.answer_again(teacher, texts, recipe, 1 << 20, lambda: False) == []


def test_general_answers_are_mixed_into_every_step_and_a_share_of_the_change_is_kept():
    weight, batches = torch.zeros(1, requires_grad=True), []

    def step(seeded, *_):
        batches.append([example.kind for _, example in seeded])
        weight.detach().add_(1)

    own, general = ([SimpleNamespace(kind=kind, answer_length=5)] * 12 for kind in "og")
    with fitting.keeping(SimpleNamespace(parameters={"w": weight}), 0.75):
        fitting.fit(SimpleNamespace(step=step), own, general, learning.Recipe(epochs=2), lambda: 0)
    assert batches == [list("oooooogg")] * 4 and weight.item() == 3


def test_general_texts_follow_the_template_and_fit_the_context(tiny_llama):
    reader = open_driver(tiny_llama, max_context=150).prompts
    text = next(general_texts(reader, 0))
    assert "assistant" in reader.tokenizer.decode(text.tokens[: text.prompt_length])
    assert text.prompt_length < len(text.tokens) < 150
    assert text != next(general_texts(reader, 1))


@pytest.mark.heavy
def test_a_better_drafter_is_adopted_and_listed_and_forgotten(cache, capsys, monkeypatch, tmp_path):
    _, expected, _ = answers(drafter="none")
    use(MODEL)
    learn_briefly(MODEL)
    blank = shelf_of(MODEL).drafters()[0].rename(tmp_path / "blank")
    records.record_trained(blank, open_checkpoint(MODEL))
    *_, before = answers()
    monkeypatch.setattr(learning, "_CONTINUED", learning.Recipe(epochs=2, learning_rate=0.01))
    assert "From now on" in learn(MODEL)
    name, outcomes, after = answers()
    assert (name, outcomes) == ("learned", expected) and after < 0.95 * before
    [drafter] = shelf_of(MODEL).drafters()
    gain = learned.gain_of(drafter)
    assert gain.over == str(blank) and gain.speed_up == pytest.approx(
        gain.tokens_per_round / gain.tokens_per_round_before
    )

    monkeypatch.setattr("outrider.cli.list.stored_models", lambda: [StoredModel(str(MODEL), "here", [])])
    main_of("list")
    assert f"learned ({gain.speed_up:.2f}× as fast as {blank})" in capsys.readouterr().out
    main_of("cache", "list")
    assert {"traffic", "learned"} <= set(capsys.readouterr().out.split())
    ours = [path for path in cache.glob("*.packed") if str(drafter).encode() in path.read_bytes()]
    assert is_private(*ours, *drafter.iterdir()) and ours
    main_of("cache", "clear")
    assert [path for path in private_directory().rglob("*") if path.stat().st_size] == []
    assert answers() == (str(blank), expected, before)


def main_of(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


def test_a_drafter_that_is_no_faster_is_not_adopted_nor_tried_again_on_the_same_traffic(monkeypatch):
    monkeypatch.setattr(learned, "_LEAST_NEWS", 100)
    monkeypatch.setattr(learning.fitting, "fit", lambda *_: None)
    records.record_trained(EAGLE_SPECULATORS, open_checkpoint(MODEL))
    shelf = shelf_of(MODEL)
    use(MODEL, range(10))
    assert not shelf.has_news()  # too few to judge by
    use(MODEL)
    assert shelf.has_news()
    assert "nothing changes" in learn(MODEL)
    assert shelf.drafters() == [] and not shelf.work.exists()
    news = []
    for more in (range(48), range(48, 66), range(66, 78)):  # A quarter more would do, had the attempt not been in vain.
        use(MODEL, more)
        news.append(shelf.has_news())
    assert news == [False, False, True]


@pytest.mark.parametrize(
    ("seconds", "prefill", "wins"),
    [
        ([0.9, 0.91, 0.89, 0.9], 0, True),
        ([0.99, 0.99, 0.99, 0.99], 0, False),  # too little
        ([0.5, 1.2, 0.7, 1.2], 0, False),  # too unsure
        ([0.9, 0.91, 0.89, 0.9], 0.5, False),  # lost again in the prefill
    ],
)
def test_a_gain_must_be_large_sure_and_net(seconds, prefill, wins):
    assert Contender(None, seconds, prefill).beats(Contender(None, [1.0] * 4)) == wins


@pytest.mark.heavy
def test_each_drafter_goes_on_from_the_last_and_gives_way_to_a_later_training(tmp_path):
    trained = shutil.copytree(EAGLE_SPECULATORS, tmp_path / "trained")
    records.record_trained(trained, open_checkpoint(MODEL))
    use(MODEL)
    said, shelf = [], shelf_of(MODEL)
    for _ in range(3):
        learn_briefly(MODEL, say=said.append)
    assert sum("Training the drafter in use" in line for line in said) == 3
    newest, earlier = shelf.drafters()
    assert learned.gain_of(newest).over == str(trained)
    assert open_driver(MODEL, "auto").config.drafter == str(newest)
    (newest / "model.safetensors").write_bytes(b"damaged")
    assert open_driver(MODEL, "auto").config.drafter == str(earlier)
    records.record_trained(trained, open_checkpoint(MODEL))
    assert open_driver(MODEL, "auto").config.drafter == str(trained)


def test_a_drafter_that_cannot_be_trained_is_the_rival_of_a_new_one():
    records.record_trained(MODEL, open_checkpoint(MODEL))  # As its own drafter, a model is always right.
    use(MODEL)
    said = []
    assert "nothing changes" in learn_briefly(MODEL, say=said.append, verdict=None)
    assert any("Training a new drafter" in line for line in said)


@pytest.mark.parametrize("name", ["mtp-qwen35", pytest.param("mtp-qwen4", marks=pytest.mark.slow)])
def test_an_mtp_head_learns_and_is_saved_without_its_model(name):
    model = FIXTURES / "drafters" / name / "drafter"
    _, expected, _ = answers(model, "none", range(500, 502))
    use(model)
    assert "(mtp)" in learn_briefly(model)
    assert answers(model, "auto", range(500, 502))[:2] == ("learned", expected)
    before, after = (BuiltInHead(open_checkpoint(each)) for each in (model, *shelf_of(model).drafters()))
    assert before.tensors.keys() == after.model.tensors.keys()
    changed = {key for key, old in before.tensors.items() if not np.array_equal(old.read(), after.tensors[key].read())}
    assert "mtp.layers.0.self_attn.o_proj.weight" in changed and not any(".experts." in key for key in changed)


@pytest.mark.parametrize("name", ["mtp-qwen35", "mtp-qwen4"])
def test_an_mtp_head_is_trained_on_the_drafts_that_it_serves(name):
    model = FIXTURES / "drafters" / name / "drafter"
    served = open_driver(model, "mtp", draft_tokens=1)
    [result] = generate(served, prompts([0]), PARAMS)
    teacher = Teacher(served.config, lambda target: served.engine.drafter.aux_layers)
    [(_, example)] = teacher.read([Text(prompts([0])[0] + result.token_ids, 4)])
    student = load_mtp_student(BuiltInHead(open_checkpoint(model)), teacher.target, TorchBackend("cpu", 1))
    [level] = unroll(student, example.to("cpu"), 1)
    anchors = np.cumsum([0, *(each.accepted + 1 for each in result.trace)])
    same = [each.proposed == [level.logits[at].argmax()] for at, each in zip(anchors, result.trace) if each.proposed]  # noqa: B905
    assert len(same) > 10 and sum(same) >= len(same) - 1  # The features are rounded.


@pytest.fixture
def with_a_learned_drafter():
    use(MODEL)
    learn_briefly(MODEL)
    return shelf_of(MODEL).drafters()


@pytest.mark.heavy
def test_a_full_disk_or_a_kill_at_any_write_leaves_a_working_drafter(with_a_learned_drafter, monkeypatch):
    """A kill leaves what is on the disk at that moment, so each write first tries out what `auto` would find."""
    shelf, (_, expected, _) = shelf_of(MODEL), answers(numbers=[500])
    writes, full_at = [], None

    def watched(write):
        def run(path, *arguments):
            if shelf.path in path.parents:
                writes.append(path.name)
                if full_at is None:
                    assert answers(numbers=[500])[:2] == ("learned", expected)
                elif path.name.startswith(full_at):
                    write(path, arguments[0][:10])
                    raise OSError(errno.ENOSPC, "No space left on device")
            return write(path, *arguments)

        return run

    for name in ("write_bytes", "write_text", "rename", "replace"):
        monkeypatch.setattr(Path, name, watched(getattr(Path, name)))
    learn_briefly(MODEL)
    assert {"model.safetensors.partial", "gain.json", "drafter", "attempt.json"} <= set(writes)
    drafters = shelf.drafters()
    for full_at in ("model.safetensors", "gain.json"):  # noqa: B007
        with pytest.raises(InputError, match=r"No space left.*intact"):
            learn_briefly(MODEL)
        assert shelf.drafters() == drafters and not shelf.work.exists()


def test_clearing_the_cache_meanwhile_drops_what_is_being_learned():
    use(MODEL)
    with pytest.raises(InputError, match="cleared"):
        learn_briefly(MODEL, say=lambda text: "Training" in text and main_of("cache", "clear"))
    assert not any(path.is_file() and path.stat().st_size for path in private_directory().rglob("*"))


def test_what_rules_learning_out_is_said(monkeypatch, capsys):
    assert main_of("learn", "--model", MODEL, "--minutes", 0) == 2
    assert main_of("learn", "--model", MODEL) == 2
    assert "has kept 0 different answers" in capsys.readouterr().err and not private_directory().exists()
    use(MODEL)
    with FileLock(shelf_of(MODEL).lock), pytest.raises(InputError, match="Another process"):
        learn(MODEL)
    monkeypatch.setattr(learning, "available_memory", lambda: 50_000_000)
    with pytest.raises(InputError, match="of free memory"):
        learn(MODEL)


def test_out_of_time_it_reads_and_judges_the_least_that_it_can():
    use(MODEL, range(100))
    said = []
    assert learn(MODEL, minutes=1e-9, say=said.append).startswith("On 4 held-out prompts")
    assert 8 <= int(said[1].split(" on ")[1].split()[0]) <= 12  # with those that were in flight


def test_the_background_clock_leaves_out_a_suspension(monkeypatch):
    from outrider.training import background

    now = [time.monotonic()]
    monkeypatch.setattr(background.RunningClock, "_tick", lambda self: None)
    monkeypatch.setattr(background, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    clock = background.RunningClock()
    for step in (0.1, 60, 0.2):
        now[0] += step
        seconds = clock()
    assert seconds == pytest.approx(0.3)
