"""Budgets, resuming, ranks, and what goes wrong."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from drivers import answer, open_driver
from safetensors.torch import load_file
from tiny_models import EAGLE_TARGET, FIXTURES

from outrider import InputError
from outrider.training import run

SMALL_DISK = 900_000  # a few dozen answers


class Stopped(Exception):
    pass


def stop_when(condition):
    def show(share, state):
        if condition(state):
            raise Stopped

    return show


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def command(output, *more):
    options = ["--model", EAGLE_TARGET, "--output", output, "--answer-tokens", 24, "--threads", 1, *more]
    return ["-m", "outrider", "train", *map(str, options)]


@pytest.mark.slow
def test_a_run_killed_with_sigkill_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    options = "--tokens", 2500, "--max-disk", SMALL_DISK
    subprocess.run([sys.executable, *command(tmp_path / "whole", *options)], check=True, capture_output=True)
    broken = [sys.executable, *command(tmp_path / "broken", *options)]
    with subprocess.Popen(broken, stderr=subprocess.PIPE, text=True) as process:
        measurements = (line for line in process.stderr if "held out" in line)
        for _ in range(4):
            next(measurements)
        process.kill()
    assert not (tmp_path / "broken/training.json").exists()
    assert "Resuming at" in subprocess.run(broken, check=True, capture_output=True, text=True).stderr
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["peagle", pytest.param("dspark", marks=pytest.mark.slow)])
def test_a_run_may_stop_anywhere_and_lose_its_buffer(method, train, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 0)
    options = {"method": method, "tokens": 2000, "max_disk": SMALL_DISK}
    whole = train(tmp_path / "whole", **options)
    for condition in (
        lambda state: True,  # in the middle of the first answers
        lambda state: state.steps == 3,
        lambda state: state.steps > 3 and not state.cycle_full,
    ):
        with pytest.raises(Stopped):
            train(tmp_path / "broken", show=stop_when(condition), **options)
        for index, path in enumerate(sorted((tmp_path / "broken/unfinished/answers").iterdir())[::3]):
            path.unlink() if index % 2 else path.write_bytes(path.read_bytes()[:100])
    broken = train(tmp_path / "broken", **options)
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    assert [entry["loss"] for entry in broken["history"]] == [entry["loss"] for entry in whole["history"]]


@pytest.mark.slow
def test_two_ranks_match_one(tmp_path):
    options = "--tokens", 1500, "--max-disk", SMALL_DISK
    subprocess.run([sys.executable, *command(tmp_path / "one", *options)], check=True, capture_output=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *loopback, *command(tmp_path / "two", *options)], check=True, env=environment)
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    assert one.keys() == two.keys()
    for name in one:
        torch.testing.assert_close(two[name], one[name], atol=1e-3, rtol=1e-2)  # a step of bfloat16


@pytest.mark.heavy
def test_stored_answers_stay_within_the_bound(train, tmp_path):
    sizes = []

    def show(share, state):
        sizes.append(sum(path.stat().st_size for path in (tmp_path / "out/unfinished/answers").iterdir()))

    summary = train(tmp_path / "out", tokens=2000, max_disk=SMALL_DISK, show=show)
    assert SMALL_DISK / 3 < max(sizes) <= SMALL_DISK
    assert summary["total_written_tokens"] >= 2000
    with pytest.raises(InputError, match="max-disk"):
        train(tmp_path / "tiny", max_disk=1000)


@pytest.mark.heavy
@pytest.mark.parametrize("max_disk", [SMALL_DISK, 10**9])
def test_a_time_budget_is_used_up_and_kept(max_disk, train, tmp_path, monkeypatch):
    """On a clock that advances only as the run reports progress."""
    now, said = 0.0, []

    def show(share, state):
        nonlocal now
        now += 2.0 if state.cycle_full else 0.1

    monkeypatch.setattr(time, "monotonic", lambda: now)
    summary = train(tmp_path / "out", minutes=2, max_disk=max_disk, show=show, say=said.append)
    assert 110 < now <= 122
    assert summary["history"][-1]["trained_tokens"] > 0
    assert all(word in said[0] for word in ("tokens", "minutes", "memory", "disk"))


@pytest.mark.heavy
def test_a_full_disk_is_named_and_the_run_goes_on_afterwards(train, tmp_path, monkeypatch):
    train(tmp_path / "whole")
    write = Path.write_bytes

    def write_until_full(path, content):
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_disk(share, state):
        if state.steps == 5:
            patch.setattr(Path, "write_bytes", write_until_full)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="disk is full"):
        train(tmp_path / "out", show=fill_disk)
    assert answer(open_driver(EAGLE_TARGET, tmp_path / "out", draft_tokens=2), [5, 6]).stats.drafted > 0
    train(tmp_path / "out")
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


@pytest.mark.heavy
def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoint(train, tmp_path):
    with pytest.raises(Stopped):
        train(tmp_path / "out", tokens=4000, show=stop_when(lambda state: len(state.history) == 3))
    good = weights(tmp_path / "out")
    with pytest.raises(InputError, match=r"not finite.*learning-rate"):
        train(tmp_path / "out", tokens=4000, recipe={"learning_rate": 1e30})
    assert weights(tmp_path / "out") == good
    assert train(tmp_path / "out", tokens=4000)["served"]["tokens_per_round"] > 1.1


@pytest.mark.heavy
def test_a_folder_that_holds_something_else_is_left_alone(train, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("mine")
    for output in (tmp_path / "notes", tmp_path / "notes/todo.txt"):
        with pytest.raises(InputError, match="holds something else"):
            train(output)
    assert [path.name for path in (tmp_path / "notes").iterdir()] == ["todo.txt"]

    with pytest.raises(Stopped):
        train(tmp_path / "out", show=stop_when(lambda state: state.steps == 2))
    with pytest.raises(InputError, match="seed is 0, not 1"):
        train(tmp_path / "out", seed=1)
    train(tmp_path / "out")
    kept = {"README.md", "config.json", "curve.png", "model.safetensors", "training.json"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == kept
    with pytest.raises(InputError, match=r"finished drafter.*--init"):
        train(tmp_path / "out")


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with pytest.raises(InputError, match="Another run"):
        train(tmp_path / "out", show=lambda share, state: train(tmp_path / "out"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "medusa"}, "--method"),
        ({"tokens": 0}, "--tokens"),
        ({"minutes": float("nan")}, "--minutes"),
        ({"minutes": 1, "tokens": 5}, "one budget"),
        ({"init": str(EAGLE_TARGET)}, "of type llama, which cannot be trained"),
        ({"init": str(FIXTURES / "drafters/dflash2/drafter")}, "DFlash2 drafter, which cannot be trained"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(options, cause, train, tmp_path):
    with pytest.raises(InputError, match=cause):
        train(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_auto_takes_a_drafter_once_it_is_trained(train, tmp_path):
    assert open_driver(EAGLE_TARGET, "auto").config.drafter == "auto"
    first, second = [], []
    train(tmp_path / "out", tokens=200, say=first.append)
    assert open_driver(EAGLE_TARGET, "auto").drafter_name == str(tmp_path / "out")
    train(tmp_path / "newer", tokens=200, say=second.append)
    assert open_driver(EAGLE_TARGET, "auto").drafter_name == str(tmp_path / "newer")
    assert "Until now" not in first[-1] and f"Until now it took {tmp_path / 'out'}," in second[-1]
