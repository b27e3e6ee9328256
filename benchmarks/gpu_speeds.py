"""Times the triton back end on random weights of Qwen3-8B's shapes, and prints each figure as a line of JSON.

It needs about 24 GB on the device. Random drafters are never right, so it times rounds, not gains.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from outrider import SamplingParams
from outrider.engine.config import EngineConfig
from outrider.engine.driver import Driver
from outrider.engine.loading import CheckpointInfo, load, resolve
from outrider.engine.results import Stats
from outrider.models.registry import load_target
from outrider.training.lineage import blank_config
from outrider.training.options import Recipe

QWEN3_8B = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
TINY = dict(zip(QWEN3_8B, (256, 64, 64, 4, 2, 1, 32), strict=True))
DRAFTERS = {"eagle3": Recipe(mlp_ratio=3), "dspark": Recipe(mlp_ratio=3, layers=5, block_size=7, markov_rank=256)}
SAMPLED: dict[str, Any] = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "seed": 0}


@dataclass(frozen=True)
class Workload:
    shape: dict[str, Any]
    prompt: int = 512
    long_prompt: int = 2048
    answer: int = 128
    runs: int = 3  # after one that compiles and captures


def report(name: str, value: float, *, least: float | None = None, most: float | None = None) -> None:
    line: dict[str, object] = {"figure": name, "value": float(f"{value:.4g}")}
    if least or most:
        line |= {"aim": least or most, "met": (least or value) <= value <= (most or value)}
    print(json.dumps(line), flush=True)


def seconds(work: Callable[[], torch.Tensor], runs: int) -> float:
    samples = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        work().cpu()
        samples.append(time.perf_counter() - started)
    return median(samples[1:])


def bandwidth(workload: Workload, device: str) -> float:
    """Bytes read in a second."""
    block, repeats = torch.ones(workload.shape["vocab_size"] * workload.shape["hidden_size"], device=device), 20
    return repeats * block.nbytes / seconds(lambda: torch.stack([block.sum() for _ in range(repeats)]), workload.runs)


@torch.no_grad()
def transformers_prefill(workload: Workload, device: str) -> float:
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**workload.shape), dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
        prompt = torch.randint(workload.shape["vocab_size"], (1, workload.long_prompt))
    return seconds(lambda: model(prompt, logits_to_keep=1).logits.argmax(), workload.runs)


def answers(driver: Driver, workload: Workload, prompt: int, tokens: int) -> list[Stats]:
    """Each to a new prompt, so that none is cached."""
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0)
    prompts = [random.choices(range(workload.shape["vocab_size"]), k=prompt) for _ in range(workload.runs + 1)]
    return [driver.results([driver.request(each, params)])[0].stats for each in prompts][1:]


def round_seconds(driver: Driver, workload: Workload, length: int = 0, **options: Any) -> float:
    """Of the rounds that had a draft of that length: an answer's last ones have less room."""
    params = replace(SamplingParams(max_tokens=workload.answer + length, ignore_eos=True, temperature=0), **options)
    samples = []
    for run in range(workload.runs + 1):
        driver.engine.add(request := driver.request(list(range(workload.prompt)), params))
        while not request.done:
            started = time.perf_counter()
            driver.engine.step()
            if run and request.trace and len(request.trace[-1].proposed) == length:
                samples.append(time.perf_counter() - started)
        if request.error:
            raise request.error
    return median(samples)


def time_precision(folder: Path, workload: Workload, device: str, precision: str, speed: float, theirs: float) -> None:
    options: dict[str, Any] = {"backend": "triton", "device": device, "precision": precision, "random_weights": True}
    plainly = EngineConfig(folder, "none", max_context=workload.long_prompt + 256, concurrency=1, **options)
    info = resolve(plainly)
    assert isinstance(info, CheckpointInfo)
    if info.backend.name != "triton":
        raise SystemExit("The self-check failed, so there is nothing to time.")
    target, shape = load_target(info.target.checkpoint, info.backend, info.precision), workload.shape
    with patch("outrider.engine.loading.load_target", return_value=target):  # Making the weights takes longest.
        driver = load(info)
        plain = round_seconds(driver, workload)
        read = target.weight_bytes - target.model.embed_tokens.table.nbytes  # type: ignore[attr-defined]
        report(f"{precision}: plain tokens a second", 1 / plain)
        report(f"{precision}: share of the bandwidth", read / plain / speed, least=0.6 if precision == "int4" else 0.75)
        report(f"{precision}: sampled tokens a second", 1 / round_seconds(driver, workload, **SAMPLED))
        prefill = median(each.prefill_seconds for each in answers(driver, workload, workload.long_prompt, 1))
        is_marked = precision == "bfloat16"
        report(f"{precision}: prefill against transformers", theirs / prefill, least=0.8 if is_marked else None)
        for method, recipe in DRAFTERS.items() if is_marked else ():
            config = blank_config(target, method, recipe, 0)
            config["transformer_layer_config"] |= {key: value for key, value in shape.items() if "head" in key}
            if method == "dspark":  # The published ones score every token.
                config["draft_vocab_size"] = shape["vocab_size"]
            (folder / method).mkdir()
            (folder / method / "config.json").write_text(json.dumps(config))
            del driver
            release()
            driver = load(resolve(replace(plainly, drafter=folder / method, draft_tokens=7)))
            report(f"{method}: a round of seven, in plain steps", round_seconds(driver, workload, 7) / plain, most=1.35)


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="Toy shapes, to try this script itself.")
    given = parser.parse_args()
    workload = Workload(TINY, 2, 4, 2, 1) if given.tiny else Workload(QWEN3_8B)
    report("gigabytes a second", (speed := bandwidth(workload, given.device)) / 1e9)
    theirs = transformers_prefill(workload, given.device)
    report("transformers: prompt tokens a second", workload.long_prompt / theirs)
    with tempfile.TemporaryDirectory() as folder:
        Qwen3Config(**workload.shape).save_pretrained(folder)
        for precision in ("bfloat16", "int4"):
            release()
            time_precision(Path(folder), workload, given.device, precision, speed, theirs)


if __name__ == "__main__":
    main()
