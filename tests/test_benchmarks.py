"""Each script in benchmarks/ runs to its end, and those that judge something can pass and fail. No speed is judged."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from servers import END, write_reciter
from tiny_models import write_llama

import outrider
from outrider import _core
from outrider.bench.hardware import bytes_read_per_pass
from outrider.engine.config import EngineConfig
from outrider.engine.loading import load, resolve

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list.", "How do I boil an egg?"]


def run(script, *options, status=0):
    command = [sys.executable, ROOT / "benchmarks" / script, *options]
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1800)
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended.stdout


def objects(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    sizes = {"vocab_size": 30_000, "max_position_embeddings": 32_768, "hidden_size": 32, "num_hidden_layers": 1}
    return write_llama(tmp_path_factory.mktemp("roomy"), tokenizer=True, **sizes)


def test_sparse_attention_is_timed_beside_dense():
    [line] = objects(run("sparse_attention.py", "--contexts", 2304, "--rows", 2))
    assert line["dense_ms"] > 0 < line["sparse_ms"]


def test_more_rows_wake_more_experts():
    one, four = objects(run("experts.py", ROOT / "tests/fixtures/targets/qwen3-moe/target", "--runs", 1))
    assert 0 < one["expert_bytes"] < four["expert_bytes"] and one["share_of_bandwidth"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="Its coroutines are glibc's.")
def test_the_pools_steps_grow_in_proportion_to_the_threads(tmp_path):
    source, program = ROOT / "benchmarks/pool_steps.cpp", tmp_path / "steps"
    subprocess.run(["c++", "-std=c++20", "-O1", "-I", ROOT / "csrc", source, "-o", program], check=True)
    rows = [list(map(int, line.split())) for line in subprocess.check_output(program).splitlines()[2:]]
    assert all(many < 2.2 * half for half, many in zip(rows[-2][1::2], rows[-1][1::2], strict=True))


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "mixed.jsonl").write_text("\n".join(json.dumps({"turns": [text]}) for text in QUESTIONS))
    return tmp_path / "mixed.jsonl"


@pytest.mark.hub
def test_the_bundled_drafter_gains_most_of_a_token_a_round(prompts):
    assert float(run("acceptance.py", prompts).removeprefix("mixed, 3 prompts:")) > 1.7


@pytest.mark.hub
def test_a_real_model_loses_little_to_rounding(prompts):
    settings = "int8/int8", "int8/float8", "int4/k16v8"
    output = run("accuracy.py", "--model", SMALL, "--prompts", prompts, "--settings", *settings)
    errors = {name: float(error) for name, error in (line.split(": ") for line in output.splitlines())}
    limits = {"int8, int8 cache": 0.05, "int8, float8 cache": 0.09, "int4, k16v8 cache": 0.3}
    assert all(0 < errors[name] < limit for name, limit in limits.items()), errors


def test_growth_measures_every_job(roomy):
    jobs = objects(run("growth.py", "--model", roomy))
    assert [job["job"] for job in jobs] == ["start", "prompt", "prompt x10", "requests", "requests x10"]


def test_hard_cases_give_ratios(roomy):
    cases = ["rewrite", "twelve_sampled", "long_context"]
    assert [
        name for line in objects(run("hard_cases.py", "--model", roomy, "--cases", *cases)) for name in line
    ] == cases


@pytest.mark.parametrize("shape", ["qwen3.5-4b", "qwen3.5-35b-a3b-8-layers"])
def test_a_hybrid_is_timed_and_its_random_gguf_has_the_same_weights_to_read(tmp_path, shape):
    config = json.loads((ROOT / "benchmarks/shapes" / shape / "config.json").read_text())
    small = {key: 64 for key in config if key.endswith(("_size", "_dim")) and key != "linear_conv_kernel_dim"}
    (tmp_path / "config.json").write_text(json.dumps(config | small | {"num_hidden_layers": 4, "vocab_size": 512}))
    [report] = objects(run("hybrids.py", tmp_path, "--prompt-tokens", 20, "--runs", 1))
    assert [entry["draft_tokens"] for entry in report["rounds"]] == [0, 1, 2, 3]
    run("random_gguf.py", tmp_path, "Q8_0", tmp_path / "model.gguf")
    driver = load(resolve(EngineConfig(tmp_path / "model.gguf", "none")))
    assert bytes_read_per_pass(driver) == pytest.approx(report["bytes_per_pass"], rel=0.1)


def test_a_restarted_server_reports_the_tokens_that_it_found_on_disk(roomy):
    *runs, verdict = objects(run("restart.py", "--model", roomy, "--prompt-tokens", 500, "--without", "--pause", 1))
    assert ([line["cached_tokens"] for line in runs], verdict["same_bits"]) == ([0, 0, 496, 496], True)


def test_serving_measures_the_server_and_the_library(roomy, prompts):
    [line] = objects(run("serving.py", "--model", roomy, "--prompts", prompts, "--max-tokens", 4, "--clients", 1))
    assert line["tokens_per_second"].keys() == {"outrider", "generate"}


@pytest.mark.parametrize(("arguments", "delivered"), [("{}", True), ("{oops}", False)])
def test_the_calls_that_a_model_writes_are_counted_beside_those_delivered(tmp_path, arguments, delivered):
    call = f'<tool_call>{{"name": "get_time", "arguments": {arguments}}}</tool_call>'
    template = "{# tools <tool_call> #}{{ 'CUE' if messages | length == 2 else 'Hi' }}"
    model = write_reciter(tmp_path, [["CUE", call, END]], ["CUE", call], template)
    totals = objects(run("tool_calls.py", "--model", model, "--max-tokens", 64))
    totals = [line for line in totals if "conversations" in line]
    assert sum(total["written"] for total in totals) >= 36
    assert (sum(total["delivered"] for total in totals) >= 36) == delivered


@pytest.mark.hub
def test_a_soak_finds_no_fault():
    options = "--requests", 120, "--clients", 16, "--max-tokens", 16, "--threads", 1, "--kv-memory", "8MiB"
    options += "--stall-seconds", 3
    assert objects(run("soak.py", "--model", SMALL, *options))[-1] == {"compared": 108, "differing": []}


def test_a_server_that_remembers_is_compared_with_a_fresh_one(roomy):
    options = "--kinds", "sql", "--requests", 4, "--prompts", 2, "--max-tokens", 8, "--idle-minutes", 0, "--threads", 1
    idle, own, general = objects(run("learning.py", "--model", roomy, *options))
    assert idle["quiet_first_token_seconds"] > 0 and idle["first_token_in_time"] is None
    assert own["same_bits"] and general["same_bits"] and own["learned"]["tokens_per_round"] >= 1


def test_a_copy_has_the_same_bits_and_an_altered_one_does_not(tiny_llama, tmp_path):
    copy = shutil.copytree(Path(outrider.__file__).parent, tmp_path / "outrider", ignore=lambda *_: ["bundled"])
    shutil.copy(_core.__file__, copy)
    options = tmp_path, "--models", tiny_llama, "--precisions", "int8", "--threads", 1, "--seconds", 0
    assert "identical" in run("against_release.py", *options)
    with (copy / "llm.py").open("a") as file:
        file.write("\nLLM.__init__.__kwdefaults__['kv_precision'] = 'float32'\n")
    assert "DIFFER" in run("against_release.py", *options, status=1)


@pytest.mark.hub
def test_the_manuals_python_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/usage.md").read_text(), re.DOTALL)[1]
    exec(example, names := {})
    assert "Paris" in names["result"].text
    assert capsys.readouterr().out.strip()


def test_the_check_for_gpus_can_be_rehearsed(tmp_path):
    run("gpu.py", "--rehearse", "--out", tmp_path, "--skip", "wheels", "install")
    assert (tmp_path / "summary.txt").read_text().count(": passed") == 3
    aimed = [line for line in objects((tmp_path / "speeds.txt").read_text()) if "aim" in line]
    assert [line["aim"] for line in aimed if line["value"] > 0] == [0.75, 0.8, 1.35, 1.35, 0.6]
