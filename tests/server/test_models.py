"""Several models in one server, of which two fit at a time, and its log."""

import json
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import openai
import psutil
import pytest
from servers import serving, until
from tiny_models import write_llama

from outrider import LLM, InputError, SamplingParams
from outrider.engine.config import EngineConfig
from outrider.engine.loading import resolve
from outrider.server import log
from outrider.server.catalog import Catalog

TEXT = "/v1/completions"
SHORT = {"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
ENDLESS = SHORT | {"max_tokens": 90_000, "stream": True}
STORED = "owner/stored"
SETUP = """
from outrider.server import worker
from outrider.server.ollama import models
worker.LONG_WAIT_SECONDS = 0.05
models._shown = lambda named: {}["".join(reversed("etavirp"))]
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By the names that they are served under. The last is in the hub's cache."""
    root = tmp_path_factory.mktemp("models")
    repo, commit = root / "hub/models--owner--stored", "0" * 40
    (repo / "refs").mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    places = {"m": root / "first", str(root / "second"): root / "second", STORED: repo / "snapshots" / commit}
    for seed, folder in enumerate(places.values()):
        write_llama(folder, seed=seed, tokenizer=True, max_position_embeddings=512 if seed == 2 else 1 << 20)
    return places


@pytest.fixture(scope="module")
def asked_of_hub():
    """The address of a hub that has nothing, and the paths that it was asked for."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{hub.server_port}", paths
        hub.shutdown()


@pytest.fixture(scope="module")
def server(folders, asked_of_hub):
    first, second, _ = folders.values()
    home = {"HOME": first.parent, "HF_HUB_CACHE": first.parent / "hub", "OLLAMA_MODELS": first, "LLAMA_CACHE": first}
    variables = {name: str(value) for name, value in home.items()} | {"USERPROFILE": str(first.parent)}
    variables |= {"HF_ENDPOINT": asked_of_hub[0], "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    options = ["--model", second, "--all-models", "--served-model-name", "claude-*", "--api-key", "secret"]
    options += ["--kv-memory", "64MiB", "--max-memory", "150MiB", "--max-context", 100_000, "--threads", 2]
    with serving(first, *options, setup=f"import os; os.environ.update({variables})\n{SETUP}") as server:
        yield server


def answer(server, name):
    status, reply = server.ask(TEXT, SHORT | {"model": name})
    assert status == 200, reply
    return reply["choices"][0]["token_ids"]


def loaded(server, names):
    return [name for name in names if server.metric("model_loaded", model_name=name)]


def logged(server, ask):
    """The lines that a request adds. Another marks the start, since a line comes after its reply."""
    marks = server.log.read_text().count(" /detokenize ")
    server.ask("/detokenize", {"tokens": []})
    until(lambda: server.log.read_text().count(" /detokenize ") > marks)
    before = len(server.log.read_text())
    ask()
    until(lambda: " POST " in server.log.read_text()[before:])
    return server.log.read_text()[before:]


@pytest.mark.heavy
def test_listing_and_counting_load_nothing(server, folders):
    before = loaded(server, folders)
    cards = server.ask("/v1/models")[1]["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == list(
        zip(folders, (100_000, 100_000, 512), strict=True)
    )
    for card in cards:
        reply = server.ask("/tokenize", {"model": card["id"], "prompt": "Hi"})[1]
        assert reply["count"] and reply["max_model_len"] == card["max_model_len"]
    assert loaded(server, folders) == before != list(folders)


def test_only_what_the_owner_allowed_can_be_named(server, folders, asked_of_hub, tiny_llama):
    for name in (str(tiny_llama), "owner/absent", "ollama:llama3", f"{STORED}@other", "gpt-4o"):
        assert server.ask(TEXT, SHORT | {"model": name})[0] == 404
    for name, meant in (("claude-haiku-4-5", "m"), ("m:latest", "m"), ("hf.co/Owner/Stored", STORED), ("", "m")):
        assert server.ask(TEXT, SHORT | {"model": name})[1]["model"] == meant
    assert asked_of_hub[1] == []


@pytest.mark.heavy
def test_switching_under_load_fails_no_request_and_keeps_nothing(server, folders):
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
    alone = {name: LLM(folder, "none", precision="float32", threads=1) for name, folder in folders.items()}
    expected = {name: llm.generate([SHORT["prompt"]], params)[0].token_ids for name, llm in alone.items()}
    assert len(set(map(tuple, expected.values()))) == 3
    names, unloads = list(folders) * 6, server.metric("model_unloads_total")
    with ThreadPoolExecutor(2) as clients:
        assert list(clients.map(lambda name: answer(server, name), names)) == [expected[name] for name in names]
    assert server.metric("model_unloads_total") >= unloads + 3
    # Only a driver that is still alive keeps its packed weights mapped, and its cache.
    maps = psutil.Process(server.process.pid).memory_maps(grouped=True)
    assert len([each for each in maps if each.path.startswith(os.environ["OUTRIDER_CACHE"])]) == 2
    for name in folders:
        assert server.metric("generation_tokens_total", model_name=name) >= 6 * 6


def test_busy_models_take_turns_and_keep_a_third_waiting(server, folders):
    first, second, third = folders
    streams = [server.send(TEXT, ENDLESS | {"model": name}) for name in (first, second)]
    server.wait_for("num_requests_running", 2)
    counts = {name: server.metric("generation_tokens_total", model_name=name) for name in (first, second)}
    until(lambda: all(server.metric("generation_tokens_total", model_name=n) > had for n, had in counts.items()))
    waiting, leaving = (server.send(TEXT, SHORT | {"model": third}) for _ in range(2))
    server.wait_for("num_requests_waiting", 2)
    leaving.close()
    server.wait_for("num_requests_waiting", 1)
    assert loaded(server, folders) == [first, second]
    streams[1].close()
    assert waiting.getresponse().status == 200
    assert (loaded(server, folders), server.metric("num_requests_running")) == ([first, third], 1)
    streams[0].close()
    server.wait_for("num_requests_running", 0)


def test_a_stream_shows_life_while_it_waits_for_its_model(server, folders):
    first, second, third = folders
    busy = [server.send(TEXT, ENDLESS | {"model": name}) for name in (first, second)]
    server.wait_for("num_requests_running", 2)
    claude = anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="secret", max_retries=0)
    asked, texts = {"model": third, "stream": True}, ("Hi", "1" * 600)
    # Each of these returns once its stream has begun. The second of a pair does not fit the context.
    fits, long = (server.client.responses.create(**asked, input=text, max_output_tokens=2) for text in texts)
    message, too_long = (
        claude.messages.create(**asked, messages=[{"role": "user", "content": text}], max_tokens=2) for text in texts
    )
    created = next(fits)
    assert (created.type, loaded(server, folders)) == ("response.created", [first, second])
    for each in busy:
        each.close()
    events = [created, *fits]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.id == created.response.id and events[-1].response.usage.output_tokens
    kinds = [event.type for event in message]
    assert (kinds[0], kinds[-1]) == ("message_start", "message_stop")
    for stream in (long, too_long):
        with pytest.raises((openai.APIError, anthropic.APIError), match="prompt is too long"):
            list(stream)


def test_ollamas_clients_can_load_and_unload_a_model(server, folders):
    for keep_alive, reason in ((0, "unload"), ("1h", "load")):
        assert server.ask("/api/generate", {"model": STORED, "keep_alive": keep_alive})[1]["done_reason"] == reason
        if reason == "unload":
            until(lambda: STORED not in loaded(server, folders))
    assert f"{STORED}:latest" in [model["name"] for model in server.ask("/api/ps")[1]["models"]]


def test_a_model_that_has_gone_is_an_error_and_no_download(server, folders, asked_of_hub):
    first, second, _ = folders
    for name in (first, second, first, second):
        answer(server, name)
    away = folders[STORED].rename(folders[STORED].parents[3] / "away")
    try:
        status, reply = server.ask(TEXT, SHORT | {"model": STORED})
        assert (status, reply["error"]["code"]) == (500, "model_load_failed")
        assert reply["error"]["message"].startswith(f"{STORED} cannot be loaded. {STORED} is not on this machine")
        server.ask("/tokenize", {"model": STORED, "prompt": "Hi"})
        assert (loaded(server, folders), asked_of_hub[1]) == ([first, second], [])
    finally:
        away.rename(folders[STORED])
    assert answer(server, STORED)


def test_the_key_may_come_in_either_header(server):
    for bearer, key, status in (("", "secret", 200), ("Bearer old", "secret", 200), ("", "secre", 401), ("", "", 401)):
        assert server.ask("/v1/models", Authorization=bearer, x_api_key=key)[0] == status


def test_a_line_has_counts_and_timings(server):
    body = SHORT | {"prompt": list(range(5, 45))}
    server.ask(TEXT, body)
    line = logged(server, lambda: server.send(TEXT, body | {"stream": True}).getresponse().read())
    counts = r"prompt=40 cached=32 generated=6 ttft=[\d.]+s tokens/s=[\d.]+ tokens/round=[\d.]+ total=[\d.]+s"
    assert re.fullmatch(rf"[\d-]+ [\d:]+ POST /v1/completions 200 model=m {counts}\n", line)


@pytest.mark.parametrize(
    ("path", "body", "shown"),
    [
        (TEXT, SHORT | {"model": "claude-\n\x1b[31mprivate", "prompt": "private"}, f"{TEXT} 200 model=m "),
        (TEXT, SHORT | {"model": "private\n"}, f"{TEXT} 404 total"),
        (TEXT + "?private", SHORT | {"stop_token_ids": list(range(320)), "min_tokens": 3, "stream": True}, " 400 m"),
        ("/private%0A%1B[31m", {}, "POST (unknown) 404 total"),
    ],
)
def test_nothing_that_a_client_sends_reaches_the_log(server, path, body, shown):
    [line] = logged(server, lambda: server.send(path, json.dumps(body)).getresponse().read()).splitlines()
    assert shown in line and "private" not in line and line.isprintable()


def test_a_failure_is_logged_without_its_message(server):
    lines = logged(server, lambda: server.ask("/api/show", {}))
    assert "failed with KeyError" in lines and "POST /api/show 500" in lines
    logged(server, lambda: server.ask("/tokenize", {"prompt": ""}))  # by when all about the failure is written
    assert "private" not in server.log.read_text()


def test_the_address_of_the_page_is_printed(server):
    assert f"/v1\nChat with it at http://127.0.0.1:{server.port}/\n" in server.log.read_text()


def test_an_unread_stderr_blocks_no_writer(monkeypatch):
    reader, writer = os.pipe()
    monkeypatch.setattr(log, "_MOST_UNWRITTEN", 4)
    with os.fdopen(reader) as unread, os.fdopen(writer, "w") as pipe, ThreadPoolExecutor(1) as reading:
        monkeypatch.setattr(sys, "stderr", pipe)
        with log.unblocking_stderr():
            for _ in range(300):  # far more than a pipe holds
                print("x" * 4000, file=sys.stderr)
            gap = reading.submit(lambda: next(line for line in unread if "x" not in line))
            until(lambda: print("x", file=sys.stderr) or gap.done())
        assert re.fullmatch(r"\(\d+ lines were dropped, as nothing read them.\)\n", gap.result())


def test_a_named_drafter_is_for_the_first_model_alone(folders):
    first, second, third = map(str, folders.values())
    for drafter, others in ((third, ("auto", None)), ("ngram", ("ngram", 2))):
        config = EngineConfig(first, drafter, draft_tokens=2, threads=1)
        catalog = Catalog(resolve(config), config)
        catalog.add(second)
        assert [(m.config.drafter, m.config.draft_tokens) for m in catalog.models] == [(drafter, 2), others]
    with pytest.raises(InputError, match="given twice"):
        catalog.add(first)
