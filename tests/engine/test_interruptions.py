"""Ctrl-C at any instruction, a fork at any moment, and a system that has no thread to give."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from drivers import answer, generate, open_driver, outcome, pages_in_use, random_prompt
from programs import VERSION_1
from systems import needs_fork, needs_limits, needs_proc
from tiny_models import EAGLE_TARGET, FIXTURES

from outrider import SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
PROMPT = random_prompt(20)


def interrupted_at(moment, work):
    """Python looks for signals as a function starts, and as a built-in one returns. Says whether it came to that."""
    moments = itertools.count()

    def watch(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.setprofile(watch)
        try:
            work()
        finally:
            sys.setprofile(None)
    return next(moments) > moment


def on_another_thread(work):
    """Which, unlike this one, would wait for a lock that was left held."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    return results


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # raised inside a finaliser
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "drafter", ["recycle", FIXTURES / "drafters/eagle3-speculators/drafter"], ids=["recycle", "eagle"]
)
def test_ctrl_c_at_any_moment_leaves_the_model_as_good_as_new(drafter, stride):
    driver = open_driver(EAGLE_TARGET, drafter)
    right = outcome(answer(open_driver(EAGLE_TARGET), PROMPT, max_tokens=3, temperature=0))
    params = SamplingParams(max_tokens=4, ignore_eos=True, temperature=0)
    for moment in itertools.count(0, stride):
        if not interrupted_at(moment, lambda: generate(driver, [PROMPT, PROMPT[:5]], params)):
            break
        assert on_another_thread(lambda: outcome(answer(driver, PROMPT, max_tokens=3, temperature=0))) == [right]
        assert pages_in_use(driver) == 0, moment
    assert moment > 300


def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # so that a deadlock fails instead of hanging
            status = int(not check())
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.heavy
@needs_proc
def test_a_child_forked_during_another_threads_passes_answers_with_threads_of_its_own():
    driver = open_driver(EAGLE_TARGET, "recycle", threads=3)
    right = outcome(answer(driver, PROMPT, temperature=0))
    going, answers = threading.Event(), []

    def keep_busy():
        while going.is_set():
            answers.append(outcome(answer(driver, PROMPT, temperature=0)))

    def check():
        same = outcome(answer(driver, random_prompt(20), temperature=0)) == right
        answer(driver, random_prompt(200))  # which has work for them
        return same and pages_in_use(driver) == 0 and len(os.listdir("/proc/self/task")) == 3  # noqa: PTH208

    going.set()
    (busy := threading.Thread(target=keep_busy)).start()
    try:
        assert all(holds_in_a_child(check) for _ in range(10))
    finally:
        going.clear()
        busy.join()
    assert answers and all(each == right for each in answers)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        (EAGLE_TARGET, {"backend": "torch"}, "True"),
        pytest.param(VERSION_1 / "eagle3.pte", {}, "threads do not survive", marks=pytest.mark.slow),
        pytest.param(EAGLE_TARGET, {"tensor_parallel": 2}, "ranks answer only to the parent", marks=pytest.mark.slow),
    ],
    ids=["torch", "program", "ranks"],
)
@needs_fork
def test_a_forked_child_works_or_says_why_not_and_its_exit_spares_the_parent(model, options, said):
    script = f"""
import os, signal, sys
from outrider import LLM, InputError, SamplingParams
llm = LLM({str(model)!r}, threads=2, **{options!r})
ask = lambda start: llm.generate([list(range(start, 80))], SamplingParams(max_tokens=3, temperature=0))[0].token_ids
right = ask(3)
if os.fork() == 0:
    signal.alarm(60)
    try:
        print(bool(ask(4)) and ask(3) == right)
    except InputError as error:
        print(error)
    sys.exit()
assert os.wait()[1] == 0 and ask(3) == right
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert said in done.stdout


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        (["generate", "--max-tokens=3", "Hi"], 0, "does not allow 4 threads, so this runs on 1"),
        (["chat"], 0, "runs on 1"),
    ],
)
@needs_limits
def test_a_system_with_no_thread_to_give_gets_advice_and_no_traceback(tiny_llama, command, status, said):
    import resource

    def exhaust():
        """A thread's stack is as large as this limit, and so cannot be had."""
        resource.setrlimit(resource.RLIMIT_STACK, (1 << 37, resource.RLIM_INFINITY))
        resource.setrlimit(resource.RLIMIT_AS, (1 << 36, resource.RLIM_INFINITY))

    done = subprocess.run(
        [sys.executable, "-m", "outrider", *command, "--model", tiny_llama, "--threads=4"],
        preexec_fn=exhaust,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        input="Hi",
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    assert said in done.stderr
