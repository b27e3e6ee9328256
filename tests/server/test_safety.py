import json
import signal
import socket
import subprocess
import sys

import openai
import pytest
from servers import serving, until
from systems import needs_signals
from tiny_models import write_llama

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
ENDLESS = {"prompt": "Hi", "max_tokens": 900_000, "ignore_eos": True}


def nested(depth, wrap=lambda inner: {"items": inner}):
    return wrap(nested(depth - 1, wrap)) if depth else {}


def with_schema(schema):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """It has room for answers that never end."""
    return write_llama(tmp_path_factory.mktemp("roomy"), tokenizer=True, max_position_embeddings=1 << 20)


@pytest.fixture(scope="module")
def guarded(roomy):
    options = ["--api-key", "secret", "--allow-origin", "http://app.example", "--concurrency", 2, "--max-queue", 1]
    with serving(roomy, *options) as server:
        yield server


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("path", "body", "status", "phrase"),
    [
        (CHAT, b"{", 400, "not valid JSON"),
        (CHAT, b"\xff\xfe\xff", 400, "not valid JSON"),
        (CHAT, b"[]", 400, "The body"),
        (CHAT, b"[" * 100_000, 400, "nested"),
        (CHAT, b'{"temperature": NaN}', 400, "finite"),
        (CHAT, HELLO | {"user": nested(70)}, 400, "nested more than 64"),
        (CHAT, with_schema(nested(45)), 400, "nested more than 40"),
        (CHAT, with_schema({"properties": {str(n): {} for n in range(1001)}}), 400, "1,000 keys"),
        (CHAT, HELLO | {"logit_bias": dict.fromkeys(range(10_001), 0)}, 400, "10,000 keys"),
        (TEXT, {"prompt": [[]] * 50_000}, 400, "50,000 objects"),
        (CHAT, with_schema({"title": "x" * 300_000}), 400, "256 KiB"),
        (CHAT, with_schema({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
        (CHAT, with_schema({"$ref": "#/nowhere"}), 400, "nowhere"),
        (CHAT, HELLO | {"response_format": {"type": "json_schema"}}, 400, "needs"),
        (CHAT, HELLO | {"n": 129}, 400, "n: Input should be less"),
        (CHAT, HELLO | {"stop": ["x"] * 65}, 400, "stop"),
        (CHAT, HELLO | {"stop": "x" * 2000}, 400, "1024 characters"),
        (CHAT, HELLO | {"temperature": -1}, 400, "temperature"),
        (CHAT, HELLO | {"max_tokens": 0}, 400, "max_tokens"),
        (CHAT, HELLO | {"max_tokens": 600}, 400, "context_length_exceeded"),
        (CHAT, HELLO | {"top_logprobs": 2}, 400, "top_logprobs"),
        (CHAT, HELLO | {"logit_bias": {"9999": 1}}, 400, "logit_bias"),
        (CHAT, HELLO | {"tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, HELLO | {"bad_words": ["a"]}, 400, "bad_words is not supported"),
        (CHAT, HELLO | {"model": "other"}, 404, "model_not_found"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "surrogate"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages.0.content.0.type: Only text",
        ),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "no content"),
        (TEXT, {"prompt": "x" * 1_000_000}, 400, "context_length_exceeded"),
        (TEXT, {"prompt": []}, 400, "empty"),
        (TEXT, {"prompt": [999]}, 400, "token id"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, 400, "128"),
        ("/detokenize", {"tokens": [999]}, 400, "token id"),
        ("/v1/embeddings", {}, 404, "Not Found"),
        (CHAT, None, 405, "Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_named(plain, path, body, status, phrase):
    found, reply = plain.ask(path, body)
    assert (found, set(reply["error"])) == (status, {"message", "type", "param", "code"})
    assert phrase in json.dumps(reply)


def test_the_longest_chain_of_references_does_not_exhaust_the_stack(plain):
    links = [{"$ref": f"#/$defs/{n // 999}/$defs/{n % 999}"} for n in range(4981)]
    groups = [[*links[1:], {"const": 1}][first : first + 999] for first in range(0, len(links), 999)]
    schema = links[0] | {"$defs": {n: {"$defs": dict(enumerate(group))} for n, group in enumerate(groups)}}
    assert plain.ask(CHAT, with_schema(schema) | {"max_tokens": 1})[1]["choices"][0]["message"]["content"] == "1"


def test_a_large_body_is_refused_before_it_is_read(plain):
    assert plain.ask(CHAT, b"", Content_Length=str(1 << 30))[0] == 413
    assert plain.ask(CHAT, iter([b" " * (1 << 20)] * 9))[0] == 413


def test_a_web_page_cannot_use_a_server_without_a_key(plain):
    assert plain.ask("/v1/models", Host="site.example")[0] == 403
    assert plain.ask(CHAT, HELLO, Origin="http://site.example", Content_Type="text/plain")[0] == 403
    response = plain.send("/v1/models", Origin="http://site.example", Host="localhost:8000").getresponse()
    assert (response.status, response.getheader("access-control-allow-origin")) == (200, None)


def test_the_key(guarded):
    for path in ("/v1/models", "/metrics", "/openapi.json"):
        for header in ("", "Bearer secre", "Bearer é", "Basic secret"):
            assert guarded.ask(path, Authorization=header)[0] == 401
    assert guarded.ask("/health", Authorization="") == (200, {"status": "ok"})
    assert guarded.ask("/health", {}, Authorization="")[0] == 401
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="wrong").models.list()


def test_only_the_named_origin_is_allowed(guarded):
    for origin, allowed in (("http://app.example", "http://app.example"), ("http://site.example", None)):
        assert (
            guarded.send("/v1/models", Origin=origin).getresponse().getheader("access-control-allow-origin") == allowed
        )


def test_a_full_queue_says_when_to_retry_and_leaving_frees_it(guarded):
    clients = [guarded.send(TEXT, ENDLESS | {"stream": stream}) for stream in (True, False, False)]
    guarded.wait_for("num_requests_running", 2)
    guarded.wait_for("num_requests_waiting", 1)
    response = guarded.send(CHAT, HELLO).getresponse()
    assert (response.status, response.getheader("retry-after")) == (429, "1")
    assert guarded.metric("kv_cache_usage_perc") > 0
    for client in clients:
        client.close()
    until(lambda: guarded.metric("request_success_total", finished_reason="abort") >= 3)
    guarded.wait_for("kv_cache_usage_perc", 0)
    assert guarded.ask(TEXT, ENDLESS | {"max_tokens": 2})[0] == 200


@pytest.mark.heavy
def test_a_fault_fails_one_request_and_a_client_that_never_reads_stalls_none(guarded):
    guarded.wait_for("num_requests_running", 0)
    stalled = guarded.send(TEXT, ENDLESS | {"stream": True, "logprobs": 20})
    before = guarded.metric("generation_tokens_total")
    until(lambda: guarded.metric("generation_tokens_total") > before + 5000)  # more than the sockets hold
    impossible = {"min_tokens": 3, "stop_token_ids": list(range(320))}
    assert guarded.ask(TEXT, {"prompt": "private words"} | impossible)[0] == 400
    with pytest.raises(openai.APIError, match="every token is banned"):
        list(guarded.client.completions.create(model="m", prompt="Hi", stream=True, extra_body=impossible))
    assert guarded.complete("private words").choices[0].finish_reason
    assert guarded.metric("num_requests_running") == 1
    stalled.close()
    assert "private" not in guarded.log.read_text()


@pytest.mark.heavy
@needs_signals
def test_sigterm_lets_requests_finish_up_to_the_deadline(roomy):
    with serving(roomy, "--shutdown-timeout", 4) as server:
        short, endless = (
            server.send(TEXT, ENDLESS | {"max_tokens": n, "stream": True}).getresponse() for n in (400, 900_000)
        )
        server.process.send_signal(signal.SIGTERM)
        assert short.read().endswith(b"data: [DONE]\n\n")
        assert b"shutting_down" in endless.read().splitlines()[-2]
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ([], "Choose another --host or --port"),
        (["--api-key", ""], "--api-key"),
        (["--speculative-config", "{"], "JSON object"),
        (["--speculative-config", '{"method": "medusa"}'], "medusa"),
        (["--speculative-config", '{"method": "eagle3"}'], "drafter's name"),
        (["--speculative-config", '{"method": "ngram"}', "--drafter", "none"], "once"),
        (["--lora", "a=x", "--lora", "a=y"], "Two adapters"),
    ],
)
def test_bad_options(tiny_llama, options, phrase):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "outrider", "serve", "--model", tiny_llama, "--port", taken.getsockname()[1]]
        ended = subprocess.run([*map(str, command), *options], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, phrase in ended.stderr) == (2, True)


@pytest.mark.heavy
@pytest.mark.parametrize("examples", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(drafted, tmp_path, examples):
    # With any other name, nearly every case would end at the unknown model.
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"body.model" = "m"\n')
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"http://127.0.0.1:{drafted.port}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", str(examples), "--seed", "1"]
    ended = subprocess.run([*command, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-3000:] + ended.stderr
    operations = sum(map(len, drafted.ask("/openapi.json")[1]["paths"].values()))
    assert f"Tested: {operations}\n" in ended.stdout


def test_a_hub_name_may_be_spelled_another_way(tiny_llama):
    with serving(tiny_llama, "--served-model-name", "Owner/Repo:Q8_0") as server:
        names = ("hf.co/owner/repo:q8_0", "owner/repo:Q4_0")
        assert [server.ask(CHAT, HELLO | {"model": name})[0] for name in names] == [200, 404]
