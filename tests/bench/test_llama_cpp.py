import json
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from outrider.bench.llama_cpp import serving

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The fake server is a shell script.")


class Fake:
    def __init__(self, folder: Path) -> None:
        self._log, self.model, self.program = folder / "log.jsonl", folder / "model.gguf", folder / "llama-server"
        command = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("fake_llama_server.py"))])
        self.ik = folder / "ik-server"
        for program, first in ((self.program, ""), (self.ik, "ik")):
            program.write_text(f'#!/bin/sh\nexec {command} {first} "$@"\n')
            program.chmod(0o755)
        self._log.touch()

    def options(self, behaviour: str, *settings: str) -> list[str]:
        self.model.write_text(json.dumps(behaviour))
        files = [f"--llama-server={self.program}", f"--llama-model={self.model}", f"--llama-drafter={self.model}"]
        return files + [f"--llama-setting={setting}" for setting in settings]

    def logged(self, key: str) -> list:
        return [entry[key] for entry in map(json.loads, self._log.read_text().split("\n")[:-1]) if key in entry]

    def states(self) -> list[str]:
        """One for each server that was started."""
        return [state(pid) for pid in self.logged("pid")]


def state(pid: int) -> str:
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return "gone"
    return "gone" if status == psutil.STATUS_ZOMBIE else status


def eventually(condition) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def fake(tmp_path):
    return Fake(tmp_path)


def test_every_setting_does_the_same_job_and_the_best_is_the_mark(bench, fake):
    status, out, _ = bench("--json", *fake.options("answer"))
    overall = json.loads(out)["overall"]
    figures = overall["contenders"]
    assert (status, len(figures), overall["best_rival"]) == (0, 7, "llama.cpp draft model")
    assert figures["llama.cpp plain"]["tokens_per_second"] == 10
    assert figures["llama.cpp plain"]["first_token_seconds"] == 0.25
    assert figures["llama.cpp draft model"]["tokens_per_round"] == 2
    assert overall["against_best_rival"] == pytest.approx(figures["speculative"]["tokens_per_second"] / 20)

    assert {own[own.index("-t") + 1] for own in fake.logged("arguments")} == {"1"}
    requests = fake.logged("request")
    assert {tuple(own["prompt"]) for own in requests} == {tuple(range(n, n + 70)) for n in range(3)}
    assert {(own["temperature"], own["cache_prompt"], own["n_predict"]) for own in requests} == {(0, False, 21)}
    assert fake.states() == ["gone"] * 5


def test_the_table_gives_the_ratio_to_the_best_setting(bench, fake):
    assert "the best rival, llama.cpp draft model." in bench(*fake.options("answer", "plain", "draft"))[1]


def test_both_peers_run_in_one_race_and_the_best_of_either_is_the_mark(bench, fake):
    status, out, _ = bench("--json", "--runs=1", f"--ik-server={fake.ik}", *fake.options("answer", "plain", "draft"))
    overall = json.loads(out)["overall"]
    speeds = {name: own["tokens_per_second"] for name, own in overall["contenders"].items() if "llama" in name}
    assert (status, overall["best_rival"]) == (0, "ik_llama.cpp draft model")
    assert list(speeds.values()) == pytest.approx([10, 20, 12.5, 25])
    assert [" ".join(own).count("-fa on -ngl 0 -rtr") for own in fake.logged("arguments")] == [0, 0, 1, 1]


def test_a_peer_that_drafts_from_earlier_answers_never_sees_a_prompt_twice(bench, fake):
    assert bench(f"--ik-server={fake.ik}", *fake.options("answer", "suffix")[1:])[0] == 0
    asked = [(pid, tuple(prompt)) for pid, prompt in fake.logged("asked")]
    assert len(set(asked)) == len(asked) == 7
    assert fake.states() == ["gone"] * 3  # for the warm-up and each run


def test_an_answer_that_ends_inside_a_character_is_asked_for_again_with_more_tokens(bench, fake):
    status, out, _ = bench("--json", "--runs=1", f"--ik-server={fake.ik}", *fake.options("cut", "suffix")[1:])
    assert (status, json.loads(out)["overall"]["contenders"]["ik_llama.cpp suffix"]["tokens"]) == (0, 23)
    asked = [(pid, tuple(prompt)) for pid, prompt in fake.logged("asked")]
    assert len(set(asked)) == len(asked)


@pytest.mark.parametrize(
    ("with_ik", "setting", "phrase"), [(False, "suffix", "ngram-short"), (True, "ngram", "ik_llama.cpp has none")]
)
def test_a_peer_without_any_of_the_chosen_settings_is_refused(bench, fake, with_ik, setting, phrase):
    status, _, err = bench(*fake.options("answer", setting), *[f"--ik-server={fake.ik}"] * with_ik)
    assert (status, phrase in err, fake.states()) == (2, True, [])


def test_a_server_is_stopped_while_it_is_not_being_timed(fake):
    fake.options("answer")
    with serving("fake", [str(fake.program), "-m", str(fake.model)]) as server:
        eventually(lambda: fake.states() == ["stopped"])
        assert server.post("/completion", {"n_predict": 2})["tokens"] == [1, 1]
        eventually(lambda: fake.states() == ["stopped"])


@pytest.mark.parametrize(
    ("behaviour", "phrase"),
    [("crash", "failed to load the draft"), ("refuse", "invalid tokens"), ("cut always", "incomplete UTF-8")],
)
def test_a_failing_server_is_quoted_and_the_others_are_ended(bench, fake, behaviour, phrase):
    status, _, err = bench(*fake.options(behaviour, "plain", "draft"))
    assert (status, fake.states()) == (2, ["gone"] * 2)
    assert phrase in err


@pytest.mark.heavy
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (9, -9)])
def test_no_server_outlives_the_command(arguments, fake, number, status):
    with subprocess.Popen(
        [sys.executable, "-m", "outrider", *arguments, *fake.options("hang", "plain", "draft")]
    ) as run:
        try:
            eventually(lambda: fake.logged("request"))
        finally:
            run.send_signal(number)
            with suppress(subprocess.TimeoutExpired):
                run.wait(60)
            run.terminate()
    assert run.returncode == status
    eventually(lambda: fake.states() == ["gone"] * 2)
