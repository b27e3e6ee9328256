"""Connections that stall, at every stage, against a server with short timeouts and few descriptors."""

import json
import socket
from contextlib import ExitStack

import psutil
import pytest
from servers import serving, until
from tiny_models import write_llama

pytestmark = pytest.mark.heavy

DESCRIPTORS = 160
IMPATIENT = """
from outrider.server import connection, guard, worker
connection.RECEIVE_SECONDS = connection.IDLE_SECONDS = connection.SEND_SECONDS = 1
connection.PARSING_SECONDS = 0.2
"""
CRAMPED = f"""
import resource
from outrider.server import connection, guard, worker
resource.setrlimit(resource.RLIMIT_NOFILE, ({DESCRIPTORS}, {DESCRIPTORS}))
connection.RECEIVE_SECONDS = connection.SEND_SECONDS = 1000
guard.MAX_HELD_BYTES, worker.MAX_UNSENT = 1 << 20, 21_000
"""
TEXT = "/v1/completions"
ENDLESS = {"prompt": "Hi", "max_tokens": 900_000, "logit_bias": {"2": -100}}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def posted(body):
    data = json.dumps(body).encode()
    return HEAD + b"Content-Length: %d\r\n\r\n%b" % (len(data), data)


def connect(server, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.port))
    client.sendall(data)
    return client


def until_closed(client):
    with client, client.makefile("rb") as file:
        return file.read()


def sockets_of(server):
    return sum(bool(found.raddr) for found in psutil.Process(server.process.pid).net_connections("tcp"))


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("roomy"), tokenizer=True, max_position_embeddings=1 << 20)


@pytest.fixture(scope="module")
def impatient(roomy):
    with serving(roomy, "--drafter", "none", setup=IMPATIENT) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def cramped(roomy):
    pytest.importorskip("resource", reason="Windows has no limit on descriptors to set.")
    with serving(roomy, "--drafter", "none", setup=CRAMPED) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def test_a_stall_at_any_stage_of_a_request_closes_the_connection(impatient):
    statuses = {
        b"": [],
        b"PO": [b"408"],
        HEAD: [b"408"],
        HEAD + b"Content-Length: 50\r\n\r\n{": [b"408"],
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n": [b"408"],
        HEAD + b"Content-Length: 50\r\nExpect: 100-continue\r\n\r\n": [b"100", b"408"],
        HEAD + b"Content-Length: 99999999\r\n\r\n{": [b"413"],
        HEALTH: [b"200"],
        HEALTH + HEAD: [b"200"],
    }
    clients = {sent: connect(impatient, sent) for sent in statuses}
    replies = {sent: until_closed(client) for sent, client in clients.items()}
    assert {sent: [part[:3] for part in got.split(b"HTTP/1.1 ")[1:]] for sent, got in replies.items()} == statuses
    assert "paused for 1 seconds" in json.loads(replies[HEAD].partition(b"\r\n\r\n")[2])["error"]["message"]


def test_a_trickle_does_not_keep_a_connection(impatient):
    starts = (HEAD + b"X: ", HEAD + b"Content-Length: 99999\r\n\r\n", HEAD + b"Content-Length: 99999999\r\n\r\n")
    clients = [connect(impatient, start) for start in starts]

    def all_are_closed():
        for client in list(clients):
            try:
                client.send(b"1")
            except ConnectionError:
                client.close()
                clients.remove(client)
        return not clients

    until(all_are_closed)


def test_a_body_in_countless_chunks_is_cut_off(impatient):
    with connect(impatient, HEAD + b"Transfer-Encoding: chunked\r\n\r\n") as client, pytest.raises(ConnectionError):
        client.sendall(b"1\r\n \r\n" * 8_000_000)


def test_a_reply_that_is_not_read_is_dropped_but_one_that_takes_long_is_not(impatient):
    scored = {"prompt": [5] * 100, "echo": True, "logprobs": 20, "n": 100, "max_tokens": 1}
    unread = scored, ENDLESS | {"stream": True, "logprobs": 20, "n": 16}
    with ExitStack() as clients:
        clients.enter_context(connect(impatient, posted(ENDLESS)))
        for body in unread:
            assert clients.enter_context(connect(impatient, posted(body))).recv(12) == b"HTTP/1.1 200"
        until(lambda: sockets_of(impatient) == 1)
        impatient.wait_for("num_requests_running", 1)
    impatient.wait_for("num_requests_running", 0)


def test_a_client_that_sends_more_than_its_request_is_still_seen_to_leave(cramped):
    before = cramped.metric("generation_tokens_total")
    with connect(cramped, posted(ENDLESS)) as client:
        cramped.wait_for("num_requests_running", 1)
        client.sendall(HEALTH)
        assert cramped.ask("/health")[0] == 200
    cramped.wait_for("num_requests_running", 0)
    assert cramped.metric("generation_tokens_total") < before + 21_000  # where it would have been stopped anyway


def test_more_stalled_connections_than_descriptors_shut_out_nobody(cramped):
    stream = cramped.send(TEXT, ENDLESS | {"stream": True, "max_tokens": 1500}).getresponse()
    with ExitStack() as clients:
        for number in range(3 * DESCRIPTORS):
            clients.enter_context(connect(cramped, [b"", HEAD, posted(ENDLESS)[:-1]][number % 3]))
        assert cramped.ask(TEXT, ENDLESS | {"max_tokens": 2})[0] == 200
        assert psutil.Process(cramped.process.pid).num_fds() < DESCRIPTORS - 64
    assert stream.read().endswith(b"data: [DONE]\n\n")


def test_large_bodies_share_a_limit_that_small_ones_pass(cramped):
    large = ENDLESS | {"max_tokens": 1, "user": "x" * 600_000}
    with connect(cramped, posted(large)[:-1]):
        until(lambda: cramped.ask(TEXT, large)[0] == 429)
        assert cramped.ask(TEXT, large | {"user": "x"})[0] == 200
    until(lambda: cramped.ask(TEXT, large)[0] == 200)


def test_a_reply_that_cannot_be_held_must_be_streamed(cramped):
    body = ENDLESS | {"max_tokens": 1100, "logprobs": 20}
    before = cramped.metric("generation_tokens_total")
    for sure in ({"ignore_eos": True}, {"min_tokens": 1100}):
        assert cramped.ask(TEXT, body | sure)[1]["error"]["code"] == "reply_too_large"
    assert cramped.metric("generation_tokens_total") == before
    assert "21,000 tokens and alternatives" in cramped.ask(TEXT, body)[1]["error"]["message"]
    assert cramped.send(TEXT, body | {"stream": True}).getresponse().read().endswith(b"data: [DONE]\n\n")
