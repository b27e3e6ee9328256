"""The released environment variables, each by its effect."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from public_surface import run
from servers import serving
from systems import needs_unix_files

from outrider import LLM, InputError, SamplingParams


def generate(model, *options, stdout=subprocess.PIPE, **variables):
    """In a new process, since libraries read their variables as they are imported."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING", "NO_CO"))}
    command = [sys.executable, "-m", "outrider", "generate", "--model", model, "--threads", 1, "--max-tokens", 6]
    environment = inherited | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        list(map(str, [*command, *options, "one"])), env=environment, stdout=stdout, stderr=subprocess.PIPE, timeout=120
    )


def test_packed_weights_go_to_outrider_cache_or_else_under_xdg_cache_home(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "own"))
    LLM(tiny_llama, "none", threads=1)
    assert any((tmp_path / "own").iterdir()) and not (tmp_path / "xdg/outrider").exists()
    monkeypatch.delenv("OUTRIDER_CACHE")
    LLM(tiny_llama, "none", threads=1)
    assert any((tmp_path / "xdg/outrider").iterdir())


def test_outrider_isa_chooses_the_kernels(tiny_llama, monkeypatch):
    monkeypatch.setenv("OUTRIDER_ISA", "portable")
    report = run("bench", "--model", tiny_llama, "--random-weights", "--runs", 1, "--threads", 1, "--json")[0]
    assert json.loads(report)["setup"]["kernels"] == "portable"
    monkeypatch.setenv("OUTRIDER_ISA", "abacus")
    with pytest.raises(InputError, match=r"OUTRIDER_ISA.*portable"):
        LLM(tiny_llama, "none", threads=1)


@pytest.mark.heavy
def test_outrider_static_gives_the_torch_back_end_its_gpu_defaults_on_a_cpu(tiny_llama, monkeypatch):
    def logprobs(**options):
        llm = LLM(tiny_llama, "none", backend="torch", threads=1, kv_memory="1MiB", **options)
        return llm.generate([[5, 6, 7]], SamplingParams(max_tokens=2, temperature=1, top_p=0.9, seed=0))[0].logprobs

    monkeypatch.delenv("OUTRIDER_STATIC", raising=False)
    usual, halved = logprobs(), logprobs(precision="bfloat16")
    monkeypatch.setenv("OUTRIDER_STATIC", "1")
    assert logprobs() == halved != usual


@pytest.mark.heavy
def test_outrider_api_key_guards_the_server(tiny_llama, monkeypatch):
    monkeypatch.setenv("OUTRIDER_API_KEY", "opens")
    with serving(tiny_llama, "--drafter", "none") as server:
        assert [server.ask("/v1/models", Authorization=f"Bearer {key}")[0] for key in ("opens", "other")] == [200, 401]


@pytest.mark.heavy
@pytest.mark.parametrize("variables", [{}, {"NO_COLOR": 1}])
@needs_unix_files
def test_no_color_keeps_colours_off_a_terminal(tiny_llama, variables):
    reader, terminal = os.openpty()
    options = "--drafter", tiny_llama, "--draft-tokens", 2, "--ignore-eos", "--show-drafts"
    with os.fdopen(reader, "rb", buffering=0) as screen, os.fdopen(terminal, "wb") as output:
        assert generate(tiny_llama, *options, stdout=output, TERM="xterm", **variables).returncode == 0
        assert (b"\x1b[32m" in screen.read(4096)) == (not variables)


@pytest.fixture
def empty_hub():
    """Its address, and the credentials that came with each request."""
    credentials = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            credentials.append(self.headers["Authorization"])
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{server.server_port}", credentials
        server.shutdown()


@pytest.mark.heavy
def test_the_hubs_variables_mean_what_they_do_elsewhere(tiny_llama, tmp_path, empty_hub):
    address, credentials = empty_hub
    cached, commit = tmp_path / "hub/models--owner--cached", "0" * 40
    shutil.copytree(tiny_llama, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    hub = {"HF_HOME": tmp_path, "HF_ENDPOINT": address, "HF_TOKEN": "hf_test", "no_proxy": "127.0.0.1"}

    assert generate("owner/cached", **hub, HF_HUB_OFFLINE=1).returncode == 0
    assert (generate("owner/absent", **hub, HF_HUB_OFFLINE=1).returncode, credentials) == (2, [])
    assert generate("owner/absent", **hub).returncode == 2
    assert "Bearer hf_test" in credentials
