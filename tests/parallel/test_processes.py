"""Ranks as real processes."""

import json
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file
from servers import serving, until
from systems import needs_signals
from tiny_models import FIXTURES, write_llama

ENDLESS = {"prompt": "Hi", "max_tokens": 900_000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("roomy"), tokenizer=True, max_position_embeddings=1 << 20)


def ranks_of(server):
    """The other ranks, and every process that the server has started."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [process for process in family if "spawn_main" in " ".join(process.cmdline())], family


def wait_until_gone(processes):
    until(lambda: not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes))


@pytest.mark.heavy
@pytest.mark.parametrize(("sent", "reason"), [("kill", b"has ended"), ("suspend", b"has been silent")])
def test_a_rank_that_is_lost_fails_the_requests_and_ends_the_rest(roomy, sent, reason):
    with serving(roomy, "--pipeline-parallel", 2) as server:
        response = server.send("/v1/completions", ENDLESS).getresponse()
        response.readline()
        [rank], family = ranks_of(server)
        listening = [c for process in (rank, rank.parent()) for c in process.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        getattr(rank, sent)()
        last = response.read().splitlines()[-2]
        assert b"rank_lost" in last and reason in last
        assert server.process.wait(60) == 1
        wait_until_gone(family)


@pytest.mark.heavy
@needs_signals
def test_signals_to_all_ranks_let_the_leader_finish(roomy):
    with serving(roomy, "--tensor-parallel", 2) as server:
        response = server.send("/v1/completions", ENDLESS | {"max_tokens": 50}).getresponse()
        [rank], family = ranks_of(server)
        for process in (rank, server.process):
            process.send_signal(signal.SIGTERM)
        assert response.read().endswith(b"[DONE]\n\n")
        assert (server.process.wait(60), "POST" in server.log.read_text().splitlines()[-1]) == (0, True)
        wait_until_gone(family)


@pytest.mark.heavy
def test_under_torchrun_only_the_first_rank_speaks(tmp_path):
    folder = FIXTURES / "drafters/eagle3-laguna"
    golden = json.loads((folder / "golden.json").read_text())
    case = golden["cases"][0]
    (tmp_path / "prompts").write_text(json.dumps({key: case[key] for key in ("prompt_ids", "max_tokens")}))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    command += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "outrider", "generate", "--json"]
    command += ["--model", folder / golden["target"], "--drafter", folder / "drafter", "--precision", "float32"]
    command += ["--prompts", tmp_path / "prompts", "--temperature", 0, "--tensor-parallel", 2, "--expert-parallel"]
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout)["token_ids"] == case["output_ids"]


SCRIPT = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from outrider import LLM, InputError, SamplingParams

def load(model):
    try:
        return LLM(model, "none", precision="float32", threads=1, tensor_parallel=2)
    except InputError as error:
        print(error)

if __name__ == "__main__":
    damaged, model, prompt = sys.argv[1:]
    load(damaged)
    llm = ThreadPoolExecutor().submit(load, model).result()
    load(model)
    print(llm.generate([json.loads(prompt)], SamplingParams(max_tokens=4, temperature=0))[0].token_ids)
"""


@pytest.mark.heavy
def test_a_script_spreads_one_model_from_any_thread_even_after_a_failed_load(tmp_path):
    folder, damaged = FIXTURES / "targets/llama", write_llama(tmp_path / "damaged")
    tensors = load_file(damaged / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][-1] = np.nan  # which only the second rank reads
    save_file(tensors, damaged / "model.safetensors")
    case = json.loads((folder / "golden.json").read_text())["cases"][0]
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", damaged, folder / "target", json.dumps(case["prompt_ids"])]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    failed, refused, tokens = ended.stdout.splitlines()
    assert "On rank 1" in failed and "not finite" in failed
    assert "can spread only one model" in refused
    assert json.loads(tokens) == case["output_ids"][:4]


@pytest.mark.slow
def test_closing_ends_the_ranks_so_that_another_model_can_be_spread(roomy):
    code = """if True:
        import multiprocessing, sys
        from outrider import LLM, SamplingParams
        for _ in range(2):
            with LLM(sys.argv[1], "none", threads=1, max_context=64, pipeline_parallel=2) as llm:
                [rank] = multiprocessing.active_children()
                assert len(llm.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids) == 3
            rank.join(30)
            assert rank.exitcode is not None
    """
    ended = subprocess.run([sys.executable, "-c", code, roomy], capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stderr) == (0, "")
