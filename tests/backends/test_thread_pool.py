import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from backends.harness import INT8, normal, same_bits
from systems import needs_fork

from outrider import LLM, SamplingParams, _core
from outrider.backends.backend import Span
from outrider.backends.native.backend import NativeBackend, NativeProgram
from outrider.machine import NumaNode

RNG = np.random.default_rng(0)
# Threads take the tasks of the tall matrix in runs, and those of the short one singly.
MATRICES, X = [INT8.random(RNG, rows, 32) for rows in (130, 130, 2050)], normal(RNG, 8, 32)


def job(threads):
    """A function that makes many short parallel jobs of several sizes, and returns their result."""

    def forward(step):
        x = step.input("x", 32)
        for matrix in MATRICES * 3:
            [y] = step.linear(x, [matrix])
            x = step.rms_norm(step.columns(y, 98, 32), None, 32, 1e-6)
        return {"out": y}

    program = NativeProgram(_core.Runtime(threads, ""), forward, [])
    return lambda: program.run([Span([0] * len(X), 0, [], 0)], x=X)["out"]


@pytest.fixture(scope="module")
def wanted():
    return job(1)()


@pytest.mark.parametrize("threads", [2, 3, 17])
def test_no_task_is_lost_whether_workers_spin_or_sleep(threads, wanted):
    run = job(threads)
    for index in range(150):
        assert same_bits(run(), wanted)
        if index % 10 == 0:
            time.sleep(0.003)


def test_a_pool_can_be_dropped_at_any_moment(wanted):
    for index in range(60):
        run = job(4)
        assert index % 2 or same_bits(run(), wanted)


def test_several_python_threads_can_share_one_runtime(wanted):
    run = job(2)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda _: same_bits(run(), wanted), range(100)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@needs_fork
def test_a_forked_child_can_use_and_drop_its_parents_runtime(wanted):
    run = job(3)
    run()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # so that a deadlock fails instead of hanging
            right = same_bits(run(), wanted)
            del run
            status = int(not right)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert same_bits(run(), wanted)


@pytest.mark.parametrize("nodes", [[(0, 2, [])], [(0, 1, []), (2, 3, [])], [(0, 0, []), (0, 3, [])], [(0, 4, [])]])
def test_nodes_must_list_every_thread_once(nodes):
    with pytest.raises(ValueError, match="nodes"):
        _core.Runtime(3, "", nodes)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Only Linux has its threads confined.")
def test_on_made_up_nodes_workers_are_confined_and_weights_copied_but_no_bit_changes(tiny_llama, tmp_path, monkeypatch):
    allowed = os.sched_getaffinity(0)
    nodes = [NumaNode(0, 1, [min(allowed)]), NumaNode(1, 3, [max(allowed)])]
    monkeypatch.setattr("outrider.backends.native.backend.spread_over_nodes", lambda threads: nodes)
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))
    process = psutil.Process()

    def outcome(numa):
        monkeypatch.setenv("OUTRIDER_NUMA", numa)
        before = {thread.id for thread in process.threads()}
        llm = LLM(tiny_llama, "none", threads=3)
        [result] = llm.generate("one", SamplingParams(max_tokens=8, temperature=0))
        workers, deadline = {thread.id for thread in process.threads()} - before, time.monotonic() + 60
        while not numa and [os.sched_getaffinity(worker) for worker in workers].count({max(allowed)}) < 2:
            assert time.monotonic() < deadline  # A worker may not have run yet.
        mapped = any(str(tmp_path) in region.path for region in process.memory_maps())
        return (result.token_ids, result.logprobs), mapped

    placed, mapped = outcome("")
    assert not mapped and os.sched_getaffinity(0) == allowed
    assert outcome("0") == (placed, True)


@pytest.mark.parametrize(("nodes", "room"), [([], 200), ([NumaNode(0, 1, [0])], 800)], ids=["mapped", "copied"])
def test_weights_that_were_copied_are_not_taken_from_the_caches_room_a_second_time(monkeypatch, nodes, room):
    monkeypatch.setattr("outrider.backends.native.backend.spread_over_nodes", lambda threads: nodes)
    monkeypatch.setattr("outrider.backends.memory.memory_for_models", lambda: 800)
    assert NativeBackend(1).cache_room(600) == room
