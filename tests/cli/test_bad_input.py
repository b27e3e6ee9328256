"""Each mistake gives status 2, nothing on standard output, and a message that names the cause."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

FIRST_SHARD, SECOND_SHARD = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def refusal_with_hub_at(port, name, home):
    """In a new process, since the hub's client reads its address on import."""
    env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING", "TRANSFORMERS"))}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "outrider", "generate", "--model", name, "Hi"]
    done = subprocess.run(command, env=env | {"no_proxy": "127.0.0.1"}, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "cause"), [("owner/typo", "was not found on the hub"), ("owner/gated", "is gated")])
def test_a_model_that_the_hub_refuses(tmp_path, name, cause):
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert cause in refusal_with_hub_at(hub.server_port, name, tmp_path)
        finally:
            hub.shutdown()


def test_no_network(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "Cannot reach" in refusal_with_hub_at(deaf.getsockname()[1], "owner/model", tmp_path)


@pytest.mark.parametrize(
    ("line", "stray", "mend"),
    [("generate Write a poem", "'a'", "quotes"), ("serve a/b", "'a/b'", "--model"), ("pull a/b c", "'c'", "--help")],
)
def test_a_stray_argument(outrider, line, stray, mend):
    outrider(*line.split()).assert_refused(stray, mend)


def test_a_truncated_gguf(outrider, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    outrider("generate", "--model", tmp_path / "model.gguf", "Hi").assert_refused("truncated")


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, ["MambaForCausalLM", "not supported"]),
        ({"hidden_size": 2**20, "intermediate_size": 2**20}, ["too large for memory", "int4"]),
        ({"num_hidden_layers": 9}, ["model.layers.8."]),
        ({"num_hidden_layers": 7}, ["model.layers.7."]),
        ({"intermediate_size": 128}, ["gate_proj", "96", "128"]),
    ],
    ids=["unknown architecture", "too large", "missing tensor", "unexpected tensor", "misshapen tensor"],
)
def test_a_model_that_cannot_be_loaded(generate, model, edit_json, changes, phrases):
    edit_json(model / "config.json", **changes)
    generate("Hi").assert_refused(*phrases)


def test_a_truncated_shard(generate, model):
    os.truncate(model / SECOND_SHARD, 100_000)
    generate("Hi").assert_refused(SECOND_SHARD, "truncated")


def test_a_duplicated_shard(generate, model):
    shutil.copy(model / FIRST_SHARD, model / SECOND_SHARD)
    generate("Hi").assert_refused(SECOND_SHARD)


def test_a_drafter_for_another_target(outrider, fixtures, prompts):
    pair = ["--model", fixtures / "targets/llama/target", "--drafter", fixtures / "drafters/eagle3-speculators/drafter"]
    outrider("generate", *pair, "--prompts", prompts({"prompt_ids": [5]})).assert_refused(
        "eagle3-speculators", "Choose"
    )


def test_a_prompt_past_the_context(generate):
    generate("!" * 40, "--raw", "--max-context", 32).assert_refused("40 tokens", "--max-context")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--temperature -1", "temperature"),
        ("--temperature nan", "temperature"),
        ("--temperature warm", "--temperature"),
        ("--top-p 0", "top_p"),
        ("--min-p 2", "min_p"),
        ("--top-k -2", "top_k"),
        ("--max-tokens 0", "max_tokens"),
        ("--min-tokens 9", "min_tokens"),
        ("--repetition-penalty 0", "repetition_penalty"),
        ("--logit-bias 5", "504=-100"),
        ("--logit-bias 320=1", "0 to 319"),
        ("--stop-token 320", "0 to 319"),
        ("--precision int3", "int4"),
        ("--threads 0", "threads"),
        ("--concurrency 0", "concurrency"),
        ("--kv-memory lots", "2GiB"),
        ("--trace", "--json"),
        ("--json --show-drafts", "--trace"),
        ("--drafter none --draft-tokens 4", "needs a drafter"),
        ("--raw --system x", "--raw"),
        ("--prompts file", "both"),
    ],
)
def test_an_impossible_option(generate, options, phrase):
    generate("Hi", *options.split()).assert_refused(phrase)


@pytest.mark.parametrize(("stdin", "phrase"), [(b"", "empty"), (b"caf\xe9", "UTF-8")])
def test_a_bad_piped_prompt(generate, stdin, phrase):
    generate(stdin=stdin).assert_refused(phrase)


def test_a_malformed_line_is_found_before_the_model_is_opened(generate, model, tmp_path):
    shutil.rmtree(model)
    (tmp_path / "file").write_text('{"prompt": "Hi"}\n\n{"prompt": Hi}\n')
    generate("--prompts", tmp_path / "file").assert_refused("line 3", "not valid JSON")


@pytest.mark.parametrize(
    ("line", "phrase"),
    [({"prompt_ids": [320]}, "0 to 319"), ({"prompt": "!" * 600}, "512"), ({"prompt": "x", "max_tokens": 1}, "min_")],
)
def test_a_line_that_does_not_suit_the_model_is_found_before_any_answer(generate, prompts, line, phrase):
    generate("--prompts", prompts({"prompt": "Hi"}, line), "--min-tokens", 2).assert_refused("line 2", phrase)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--drafter drafters/dspark-gemma4/drafter --drafter-option taps=99", "Choose a drafter trained for"),
        ("--drafter drafters/eagle3-original/drafter --drafter-option taps=1,2,99", "Choose a drafter trained for"),
        ("--drafter targets/llama/target", "cannot draft for"),
        ("--drafter-option rope_theta=3", "does not apply"),
        ("--max-context 9999", "512 positions"),
        ("--max-context 2", "the context holds 2"),
        ("--logit-bias 320=1", "0 to 319"),
    ],
)
def test_what_the_configs_rule_out_is_refused_before_the_weights_are_opened(
    generate, model, fixtures, edit_json, monkeypatch, options, phrase
):
    monkeypatch.chdir(fixtures)
    if phrase == "cannot draft for":
        edit_json(model / "config.json", vocab_size=321)
    (model / FIRST_SHARD).unlink()
    generate("Hi", *options.split()).assert_refused(phrase)


def test_a_line_too_long_for_the_kv_cache_is_found_before_any_answer(generate, prompts):
    lines = prompts({"prompt": "Hi"}, {"prompt_ids": [5] * 500})
    generate("--prompts", lines, "--kv-memory", "100KB").assert_refused("line 2", "--kv-memory")


@pytest.mark.heavy
def test_running_out_of_memory(generate, monkeypatch):
    def exhausted(engine):
        raise MemoryError

    monkeypatch.setattr("outrider.engine.engine.Engine.step", exhausted)
    generate("Hi").assert_refused("Out of memory")


@pytest.mark.parametrize("before", [["--prompts"], ["Hi", "--precision"], ["Hi"]])
@pytest.mark.parametrize("text", ["\x1b]0;[bold]x", "--\x1b]0;[bold]x"])
def test_messages_interpret_neither_markup_nor_escapes(generate, before, text):
    outcome = generate(*before, text)
    outcome.assert_refused("[bold]x")
    assert "\x1b" not in outcome.err


def test_a_huge_piped_prompt_is_not_read_to_its_end(generate):
    generate(stdin=b"a" * (17 << 20)).assert_refused("standard input", "16 MiB")
