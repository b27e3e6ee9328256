"""What an idle `outrider serve --remember` learns from its traffic, and what that costs a request that interrupts it.

Each kind of traffic gets an empty cache. `fresh` is a new server, `remembered` has had the traffic but no idle time,
and `learned` has had both. All then answer the same new prompts, and general questions. They take turns at each,
since the planner sizes its trees by the machine's pace.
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


def measure(ports: dict[str, int], given: argparse.Namespace, prompts: Sequence[Messages]) -> dict[str, Any]:
    names = "generation_tokens_total", "inter_token_latency_seconds_count", "inter_token_latency_seconds_sum"
    before = {server: [metric(port, name) for name in names] for server, port in ports.items()}
    replies = [[reply(port, given, messages) for port in ports.values()] for messages in prompts]
    found: dict[str, Any] = {}
    for server, port in ports.items():
        tokens, rounds, seconds = (metric(port, name) - then for name, then in zip(names, before[server], strict=True))
        tokens -= len(prompts)  # The first of each comes from its prefill.
        found[server] = {"tokens_per_round": round(tokens / rounds, 3), "tokens_per_second": round(tokens / seconds, 1)}
    found["times_fresh"] = round(found["learned"]["tokens_per_round"] / found["fresh"]["tokens_per_round"], 3)
    return found | {"same_bits": all(each == same[0] for same in replies for each in same)}


def first_token_seconds(port: int, number: int) -> float:
    """Of a prompt that no cache holds, and with an answer too short to be kept."""
    body = {"prompt": f"{number + 100}. {' '.join(GENERAL[:4])}", "max_tokens": 1, "stream": True}
    started = time.perf_counter()
    with asking(port, "/v1/completions", body) as response:
        next(events(response))
        return time.perf_counter() - started


def idle(port: int, log: Path, seconds: float) -> dict[str, Any]:
    """Until the swap, or a verdict against it. The probes fall within the idle time, and so shorten the learning."""
    end, quiet, during = time.monotonic() + seconds, [], list[float]()
    for number in range(PROBES):
        time.sleep(1)
        quiet.append(first_token_seconds(port, number))
    learned_for, next_probe, learned_after = 0, 10, None
    while time.monotonic() < end and learned_after is None and "nothing changes" not in log.read_text("utf-8"):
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
        "verdict": re.findall(r"Learning for .* has (?:ended|failed)\. (.*)", log.read_text("utf-8")),
        "swapped_after_seconds": learned_after,
        "held_out_speed_up": round(metric(port, "learned_speed_up"), 3),
        "quiet_first_token_seconds": round(usual, 3),
        "first_token_seconds_while_learning": [round(each, 3) for each in during],
        "first_token_in_time": max(during) <= MOST_SLOWER * usual + MOST_LATER if during else None,
    }


@contextmanager
def server(options: Sequence[str], usual_cache: Path, remembered: Path | None = None) -> Iterator[tuple[int, Path]]:
    """Its port and log. It has a cache of its own, on the same disk and with the same packed weights."""
    with tempfile.TemporaryDirectory(dir=usual_cache) as own:
        for packed in usual_cache.glob("*.packed"):
            Path(own, packed.name).symlink_to(packed.absolute())
        os.environ["OUTRIDER_CACHE"] = own
        if remembered:
            shutil.copytree(remembered, private_directory())
        with serving([*OUTRIDER, *options], log_path=(log := Path(own, "log"))) as (_, port):
            yield port, log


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

    all_same, remembering = True, [*options, "--remember"]
    for kind in given.kinds:
        source = requests_of(kind)
        new, traffic = list(islice(source, given.prompts)), list(islice(source, given.requests))
        with tempfile.TemporaryDirectory(dir=cache) as copy, server(remembering, cache) as (learner, log):
            with ThreadPoolExecutor(CLIENTS) as clients:
                list(clients.map(partial(reply, learner, given), traffic))
            kept = shutil.copytree(private_directory(), Path(copy, "remembered"))
            print(json.dumps({"kind": kind} | idle(learner, log, 60 * given.idle_minutes)), flush=True)
            with server(remembering, cache, kept) as (remembered, _):
                for name, prompts in ((kind, new), ("general", general)):
                    with server(options, cache) as (fresh, _):
                        found = measure({"fresh": fresh, "remembered": remembered, "learned": learner}, given, prompts)
                    all_same &= found["same_bits"]
                    print(json.dumps({"kind": kind, "prompts": name} | found), flush=True)
    sys.exit(not all_same)


if __name__ == "__main__":
    main()
