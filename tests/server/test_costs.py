"""What one request may cost, on a model with a long context and a long token, where no text is hopeless by length."""

import json
import re
import sys
from pathlib import Path

import psutil
import pytest
from servers import add_tokens, serving
from tiny_models import write_llama
from tiny_tokenizer import write_tokenizer

pytestmark = pytest.mark.heavy

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CONTEXT, LONG, LONG_ID = 131072, "<" + "-" * 78 + ">", 300
TEMPLATE = """{# <tool_call> tool_calls #}{{ tools | tojson(indent=4) if tools }}
{%- for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"""
SLOW = {"type": "object", "patternProperties": {f"^x{n}_.*a.{{9}}$": {} for n in range(900)}}
LARGE = {"type": "string", "pattern": "\\p{L}" * 42_000}
PAST = "more than 196608 tokens"


def said(text, times=1, **more):
    return {"messages": [{"role": "user", "content": text}] * times, "max_tokens": 1} | more


def called(arguments, times):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call] * times}]}


def with_tool(parameters, **more):
    return said("Hi", tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}], **more)


def with_schema(schema):
    return said("Hi", response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})


def buried(value, depth):
    return buried({"x": value}, depth - 1) if depth else value


REFUSED = {
    "words": (CHAT, lambda: said("a 1 " * 2_000_000), PAST),
    "one word": (TEXT, lambda: {"prompt": "潮" * 2_700_000}, PAST),
    "many messages": (CHAT, lambda: said("🌊" * 480, 4096), PAST),
    "control tokens as text": (CHAT, lambda: said(LONG * 20_000), PAST),
    "tokenize": ("/tokenize", lambda: {"prompt": " " * 8_000_000}, "more than 655360 tokens"),
    "detokenize": ("/detokenize", lambda: {"tokens": [LONG_ID] * CONTEXT}, "8 MiB"),
    "nested lists": (CHAT, lambda: b"[%b0]" % (b"[[[[[[[[[[]]]]]]]]]]," * 390_000), "50,000 objects"),
    "arguments": (CHAT, lambda: called('{"x":[%s0]}' % ("[[]]," * 20_000), 80), "300,000 commas"),
    "indents": (CHAT, lambda: with_tool(buried([0] * 250_000, 50)), "16,777,216 characters"),
    "variables": (CHAT, lambda: said("", 4096, chat_template_kwargs={"eos_token": "x" * 4_000_000}), "16,777,216"),
    "slow schema": (CHAT, lambda: with_schema(SLOW), "1 s or 200 MB"),
    "large schema": (CHAT, lambda: with_schema(LARGE), "1 s or 200 MB"),
    "prompts": (TEXT, lambda: {"prompt": [[5] * 20_000] * 128}, "1,048,576"),
    "prompt times n": (TEXT, lambda: {"prompt": [5] * 130_000, "n": 128}, "4,194,304"),
    "biases": (TEXT, lambda: {"prompt": "Hi", "n": 128, "logit_bias": dict.fromkeys(range(10_000), 1)}, "262,144"),
    "echo": (TEXT, lambda: {"prompt": LONG * 2000, "echo": True, "n": 128}, "8,388,608"),
    "scores": (TEXT, lambda: {"prompt": ["a " * 500] * 8, "echo": True, "n": 16, "logprobs": 20}, "400,000"),
}
SERVED = {
    "prediction": (TEXT, lambda: {"prompt": ["Hi"] * 128, "max_tokens": 1, "prediction": long_prediction()}),
    "stops": (TEXT, lambda: {"prompt": "Hi", "n": 128, "stop": [f"{n:1024}" for n in range(64)], "max_tokens": 2}),
    "scores": (TEXT, lambda: {"prompt": [5] * 1500, "echo": True, "n": 128, "logprobs": 0, "max_tokens": 0}),
    "brackets in text": (TEXT, lambda: {"prompt": "Hi", "max_tokens": 1, "user": '[{\\"' * 100_000}),
    "a slow tool that is not strict": (
        CHAT,
        lambda: with_tool(SLOW, tool_choice="required", chat_template_kwargs={"tools": None}),
    ),
}


def long_prediction():
    return {"type": "content", "content": "".join(f"{n:x} " for n in range(1_000_000))}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT, eos_token_id=2)
    write_tokenizer(folder, LONG_ID)
    add_tokens(folder, [LONG], TEMPLATE, special=[LONG])
    with serving(folder, "--drafter", "none") as server:
        yield server


def ask(server, path, body):
    """The status and the reply, after checking how far the server's memory has ever been above what it is now."""
    data = body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False, separators=",:").encode()
    before, status = psutil.Process(server.process.pid).memory_info().rss, Path(f"/proc/{server.process.pid}/status")
    reply = server.ask(path, data)
    if sys.platform == "linux":
        assert int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) * 1024 - before < 300e6
    return reply


@pytest.mark.parametrize("name", REFUSED)
def test_a_costly_request_is_refused_in_little_memory_and_the_limit_is_named(server, name):
    path, make, phrase = REFUSED[name]
    status, reply = ask(server, path, make())
    assert status == 400
    assert phrase in reply["error"]["message"]
    assert (reply["error"]["code"] == "context_length_exceeded") == phrase.endswith(" tokens")


@pytest.mark.parametrize("name", SERVED)
def test_a_large_request_within_the_limits_is_served_in_little_memory(server, name):
    path, make = SERVED[name]
    assert ask(server, path, make())[0] == 200


def test_refused_requests_do_not_pile_up(server):
    body, process = (
        json.dumps({"prompt": "Hi", "max_tokens": CONTEXT, "user": ["ab"] * 500_000}),
        psutil.Process(server.process.pid),
    )
    before = process.memory_info().rss
    assert {server.ask(TEXT, body)[0] for _ in range(8)} == {400}
    assert process.memory_info().rss - before < 120e6  # Each takes 40 MB.


def test_megabytes_that_fit_are_encoded_and_a_text_past_the_context_is_counted(server):
    assert ask(server, "/tokenize", {"prompt": LONG * 100_000})[1]["tokens"] == [LONG_ID] * 100_000
    assert ask(server, "/tokenize", {"prompt": "7" * 200_000})[1]["count"] == 200_000
    assert "140000 tokens" in ask(server, TEXT, {"prompt": "7" * 140_000})[1]["error"]["message"]
