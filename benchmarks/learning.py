"""What an idle `outrider serve --remember` learns from its traffic, and what that costs a request that interrupts it.

Each kind of traffic gets an empty cache. `fresh` is a new server, `remembered` has had the traffic but no idle time,
and `learned` has had both. All then answer the same new prompts, one at a time, and general questions.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from clients import OUTRIDER, asking, events, serving
from traffic import GENERAL, KINDS, Messages, requests_of

from outrider.backends.native.packed_cache import directory, private_directory
from outrider.machine import physical_cores, processor_name

CLIENTS = 8  # that send the traffic
PROBES = 5
MOST_SLOWER, MOST_LATER = 1.2, 0.2  # a first token during learning, against a quiet one: a factor, and seconds


def metric(port: int, name: str) -> float:
    with asking(port, "/metrics") as response:
        return sum(map(float, re.findall(rf"^outrider:{name}{{.*}} (\S+)$", response.read().decode(), re.MULTILINE)))


def reply(port: int, given: argparse.Namespace, messages: Messages) -> object:
    body = {"messages": messages, "max_tokens": given.max_tokens, "temperature": given.temperature, "seed": 0}
    with asking(port, "/v1/chat/completions", body | {"logprobs": True}) as response:
        return json.load(response)["choices"]


def measure(port: int, given: argparse.Namespace, prompts: Sequence[Messages]) -> tuple[dict[str, float], list[object]]:
    names = "generation_tokens_total", "inter_token_latency_seconds_count", "inter_token_latency_seconds_sum"
    before = [metric(port, name) for name in names]
    replies = [reply(port, given, messages) for messages in prompts]
    tokens, rounds, seconds = (metric(port, name) - earlier for name, earlier in zip(names, before, strict=True))
    tokens -= len(prompts)  # The first of each comes from its prefill.
    return {"tokens_per_round": round(tokens / rounds, 3), "tokens_per_second": round(tokens / seconds, 1)}, replies


def first_token_seconds(port: int, number: int) -> float:
    """Of a prompt that no cache holds, and with an answer too short to be kept."""
    body = {"prompt": f"{number + 100}. {' '.join(GENERAL[:4])}", "max_tokens": 1, "stream": True}
    started = time.perf_counter()
    with asking(port, "/v1/completions", body) as response:
        next(events(response))
        return time.perf_counter() - started


def idle(port: int, seconds: float) -> dict[str, Any]:
    """Until the swap, at most. The probes fall within the idle time, and so shorten the learning."""
    end, quiet, during = time.monotonic() + seconds, [], list[float]()
    for number in range(PROBES):
        time.sleep(1)
        quiet.append(first_token_seconds(port, number))
    learned_for, next_probe, learned_after = 0, 10, None
    while time.monotonic() < end and learned_after is None:
        time.sleep(1)
        if metric(port, "learning"):
            learned_for += 1
            if learned_for >= next_probe and len(during) < PROBES:
                during.append(first_token_seconds(port, PROBES + len(during)))
                next_probe += 15  # so that they meet both reading and training
        elif metric(port, "learned_speed_up") > 1:
            learned_after = round(time.monotonic() - end + seconds)
    usual = statistics.median(quiet)
    return {
        "swapped_after_seconds": learned_after,
        "held_out_speed_up": round(metric(port, "learned_speed_up"), 3),
        "quiet_first_token_seconds": round(usual, 3),
        "first_token_seconds_while_learning": [round(each, 3) for each in during],
        "first_token_in_time": max(during) <= MOST_SLOWER * usual + MOST_LATER if during else None,
    }


@contextmanager
def server(options: Sequence[str], usual_cache: Path, remembered: Path | None = None) -> Iterator[int]:
    """With a cache of its own, on the same disk and with the same packed weights."""
    with tempfile.TemporaryDirectory(dir=usual_cache) as own:
        for packed in usual_cache.glob("*.packed"):
            Path(own, packed.name).symlink_to(packed.absolute())
        os.environ["OUTRIDER_CACHE"] = own
        if remembered:
            shutil.copytree(remembered, private_directory())
        with serving([*OUTRIDER, *options]) as (_, port):
            yield port


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=KINDS)
    parser.add_argument("--requests", default=200, type=int)
    parser.add_argument("--idle-minutes", default=10, type=float)
    parser.add_argument("--prompts", default=24, type=int, help="How many new ones, and how many general ones.")
    parser.add_argument("--max-tokens", default=128, type=int)
    parser.add_argument("--temperature", default=0, type=float)
    given, others = parser.parse_known_args()
    options, cache = ["--model", given.model, *others], directory()
    cache.mkdir(parents=True, exist_ok=True)
    general = [[{"role": "user", "content": question}] for question in GENERAL[: given.prompts]]
    print(f"{processor_name()}, {physical_cores()} threads")

    with server(options, cache) as port:
        fresh_general = measure(port, given, general)
    all_same = True
    for kind in given.kinds:
        source = requests_of(kind)
        new, traffic = list(islice(source, given.prompts)), list(islice(source, given.requests))
        with server(options, cache) as port:
            runs = {"fresh": (measure(port, given, new), fresh_general)}
        with tempfile.TemporaryDirectory(dir=cache) as copy:
            with server([*options, "--remember"], cache) as port:
                with ThreadPoolExecutor(CLIENTS) as clients:
                    list(clients.map(partial(reply, port, given), traffic))
                remembered = shutil.copytree(private_directory(), Path(copy, "remembered"))
                print(json.dumps({"kind": kind} | idle(port, 60 * given.idle_minutes)), flush=True)
                runs["learned"] = measure(port, given, new), measure(port, given, general)
            with server([*options, "--remember"], cache, remembered) as port:
                runs["remembered"] = measure(port, given, new), measure(port, given, general)
        for index, prompts in enumerate((kind, "general")):
            figures = {name: runs[name][index][0] for name in ("fresh", "remembered", "learned")}
            gain = figures["learned"]["tokens_per_round"] / figures["fresh"]["tokens_per_round"]
            all_same &= (same := all(run[index][1] == runs["fresh"][index][1] for run in runs.values()))
            line = {"kind": kind, "prompts": prompts, **figures, "times_fresh": round(gain, 3), "same_bits": same}
            print(json.dumps(line), flush=True)
    sys.exit(not all_same)


if __name__ == "__main__":
    main()
