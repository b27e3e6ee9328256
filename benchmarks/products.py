"""What the matrix products achieve in a whole model: plain steps against the read bandwidth, 16 rows, and prefill.

Each model is loaded in a process of its own, for each checkout and number of threads, and all take turns. A figure is
the median over the turns. `OUTRIDER_ISA` chooses the instruction set.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median
from typing import cast

import numpy as np

from outrider.backends.backend import Span
from outrider.backends.native.backend import NativeBackend
from outrider.bench.hardware import bytes_read_per_pass
from outrider.cache.sequence import SequenceCache
from outrider.engine.config import EngineConfig
from outrider.engine.loading import load, resolve
from outrider.machine import physical_cores

CONTEXT, ROWS, PROMPT, REPEATS = 128, 16, 512, 3
BUFFER = 512 << 20


def seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def take_turns(model: str, threads: int, random_weights: bool) -> None:
    """Measures once for each line of standard input."""
    name, _, precision = model.partition("@")
    config = EngineConfig(name, "none", precision=precision or "auto", threads=threads, random_weights=random_weights)
    driver = load(resolve(config))
    runtime, chunk = cast(NativeBackend, driver.backend).runtime, driver.config.chunk
    tokens = np.random.default_rng(0).integers(driver.prompts.vocab_size, size=PROMPT).tolist()
    sequence = SequenceCache(driver.engine.cache, tokens)
    sequence.reserve(PROMPT)
    buffer = np.ones(BUFFER, np.uint8)

    def run(start: int, rows: int, wanted: int) -> None:
        driver.engine.runner.program.run([Span(tokens[start : start + rows], start, sequence.tables, wanted)])

    def prefill() -> None:
        for start in range(0, PROMPT, chunk):
            run(start, chunk, start + chunk >= PROMPT)

    run(0, chunk, 1)
    print(flush=True)
    for _ in sys.stdin:
        speed = PROMPT / seconds(prefill, 1)
        many, step = seconds(lambda: run(CONTEXT, ROWS, ROWS)), seconds(lambda: run(CONTEXT, 1, 1))
        bandwidth = BUFFER / seconds(lambda: runtime.read(buffer))
        share = bytes_read_per_pass(driver) / step / bandwidth
        time.sleep(0.005)  # until the threads have stopped spinning
        print(json.dumps([1000 * step, bandwidth / 1e9, 100 * share, 1000 * many, many / step, speed]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL[@PRECISION]")
    parser.add_argument("--against", type=Path, metavar="SRC", help="The src folder of another, built checkout.")
    parser.add_argument("--cache", type=Path, help="Keeps each checkout's packed weights between runs.")
    parser.add_argument("--threads", type=int, nargs="+", default=[physical_cores()])
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        take_turns(given.models[0], given.threads[0], given.random_weights)
        return

    trees = {"this": Path(__file__).parents[1] / "src"} | ({"other": given.against} if given.against else {})
    with ExitStack() as stack:
        cache = given.cache or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {}
        for model in given.models:
            for threads, (tree, src) in product(given.threads, trees.items()):
                environment = os.environ | {"PYTHONPATH": str(src), "OUTRIDER_CACHE": str(cache / tree)}
                command, pipe = [sys.executable, __file__, "--worker", model, f"--threads={threads}"], subprocess.PIPE
                command += ["--random-weights"] * given.random_weights
                worker = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment))
                assert worker.stdin and worker.stdout
                if not worker.stdout.readline():
                    sys.exit(f"{src} could not load {model}.")
                workers[f"{Path(model).name} | {threads} | {tree}"] = worker.stdin, worker.stdout
        turns: dict[str, list[list[float]]] = {name: [] for name in workers}
        for _ in range(given.turns):
            for name, (requests, replies) in workers.items():
                os.write(requests.fileno(), b"\n")
                turns[name].append(json.loads(replies.readline()))
    print(f"| Model | Threads | Tree | Step, ms | GB/s | Share, % | {ROWS} rows, ms | In steps | Prefill, tokens/s |")
    print("|---" * 9 + "|")
    for name, figures in turns.items():
        print(f"| {name} | {' | '.join(f'{figure:.4g}' for figure in np.median(figures, axis=0))} |")


if __name__ == "__main__":
    main()
