"""llama.cpp and ik_llama.cpp as contenders: one `llama-server` for each way that they can draft."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, Any

from outrider.bench.race import Answer, Case, Contender
from outrider.engine.config import one_of
from outrider.errors import InputError
from outrider.progress import progress
from outrider.system import OWN_GROUP, adopt, read_at, set_suspended

_HOST = "127.0.0.1"
_START_SECONDS = 600
_ANSWER_SECONDS = 3600
# Leads the server's process group, and kills it when its input ends, as it does even if this process is killed.
_GUARD = ["/bin/sh", "-c", "trap '' HUP; read _; kill -s KILL 0"]

_DRAFT_ROOM = 64  # tokens of context beyond the answer
_RETRIES = 3  # each with one more token, as a character has up to four bytes


class _CutCharacterError(InputError):
    """ik_llama.cpp cannot send an answer whose last token ends inside a character."""


@dataclass(frozen=True)
class Peer:
    """An engine's flags: for each setting, and for where it runs."""

    name: str
    alone: dict[str, str]
    with_drafter: dict[str, str]
    on_cpu: str
    on_gpu: str
    remembering: Collection[str] = ()  # settings that draft from earlier requests


_LLAMA = Peer(
    "llama.cpp",
    # Its other n-gram methods remember earlier requests, so a second run would copy the answer of the first.
    alone={
        "plain": "",
        "ngram": "--spec-type ngram-simple",
        "ngram-short": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
    },
    with_drafter={
        "draft": "--spec-type draft-simple --spec-draft-n-max 3",
        "draft-sure": "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6",
    },
    on_cpu="--device none",
    on_gpu="",
)
_IK = Peer(
    "ik_llama.cpp",
    alone={
        "plain": "-rtr",
        "mapped": "",
        "suffix": "-rtr --spec-type suffix",
        "suffix-short": "-rtr --spec-type suffix:n_max=3,suffix_min_match_len=3",
    },
    with_drafter={
        "draft": "-rtr --spec-type draft:n_max=3",
        "draft-sure": "-rtr --spec-type draft:n_max=7,p_min=0.6",
    },
    on_cpu="-fa on -ngl 0",
    on_gpu="-fa on -ngl 999 -ngld 999",
    remembering=("suffix", "suffix-short"),
)


class Server:
    """An HTTP server on the loopback address that runs only when asked, and never outlives this process."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], port: int, log: IO[bytes]) -> None:
        self._name = name
        self._process = process
        self._port = port
        self._log = log

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_healthy():
            if self._process.poll() is not None:
                raise self._failure(f"ended with status {self._process.returncode} while starting")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {_START_SECONDS} seconds")
            time.sleep(0.05)
        set_suspended(self._process.pid, True)

    def post(self, path: str, body: object) -> Any:
        """The server is stopped again afterwards, as idle threads that spin would slow whatever is timed next."""
        set_suspended(self._process.pid, False)
        try:
            status, data = self._exchange("POST", path, json.dumps(body), _ANSWER_SECONDS)
        except (OSError, HTTPException) as error:
            raise self._failure(f"did not answer ({error})") from None
        set_suspended(self._process.pid, True)
        try:
            if status == 200:
                return json.loads(data)
        except ValueError:
            pass
        kind = _CutCharacterError if b"incomplete UTF-8" in data else InputError
        raise self._failure(f"answered with status {status} and {data[:300].decode(errors='replace')!r}", kind)

    def _is_healthy(self) -> bool:
        try:
            return self._exchange("GET", "/health", None, 5)[0] == 200
        except (OSError, HTTPException):
            return False

    def _exchange(self, method: str, path: str, body: str | None, seconds: float) -> tuple[int, bytes]:
        connection = HTTPConnection(_HOST, self._port, timeout=seconds)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def _failure(self, what: str, kind: type[InputError] = InputError) -> InputError:
        size = os.fstat(self._log.fileno()).st_size
        tail = read_at(self._log.fileno(), 2000, max(size - 2000, 0)).decode(errors="replace").splitlines()[-8:]
        advice = "Check that it is that engine's recent llama-server, and that the GGUF files are of the same model."
        return kind("\n  ".join([f"The server for {self._name} {what}. {advice}", *tail]))


@contextmanager
def serving(name: str, command: Sequence[str]) -> Iterator[Server]:
    """Run the command with `--host` and `--port` added."""
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log, _guarded_group() as group:
        try:
            process = subprocess.Popen(
                [*command, "--host", _HOST, "--port", str(port)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **group,
            )
        except OSError as error:
            raise InputError(f"Cannot run {command[0]}: {error.strerror}. Name a llama-server program.") from None
        try:
            adopt(process.pid)
            server = Server(name, process, port, log)
            server.wait_until_ready()
            yield server
        finally:
            process.kill()
            process.wait()


@contextmanager
def _guarded_group() -> Iterator[dict[str, Any]]:
    """The options with which `Popen` puts a process into it."""
    if sys.platform == "win32":  # where `adopt` is the guard
        yield OWN_GROUP
        return
    with subprocess.Popen(_GUARD, stdin=subprocess.PIPE, **OWN_GROUP) as guard:
        yield {"process_group": guard.pid}


class _Contender:
    """One setting's server. If it `remembers`, it starts afresh before a prompt that it has already answered."""

    def __init__(self, name: str, command: Sequence[str], running: ExitStack, *, remembers: bool) -> None:
        self._start: Callable[[], Server] = lambda: running.enter_context(serving(name, command))
        self._running = running
        self._remembers = remembers
        self._answered: set[tuple[int, ...]] = set()
        self._server = self._start()

    def __call__(self, case: Case) -> Answer:
        for _ in range(_RETRIES):
            with suppress(_CutCharacterError):
                return self._ask(case)
            case = replace(case, params=replace(case.params, max_tokens=(case.params.max_tokens or 0) + 1))
        return self._ask(case)

    def _ask(self, case: Case) -> Answer:
        if self._remembers and tuple(case.tokens) in self._answered:
            self._running.close()
            self._server, self._answered = self._start(), set()
        self._answered.add(tuple(case.tokens))
        return _answer(self._server, case)


@dataclass(frozen=True)
class LlamaCpp:
    """llama.cpp, its fork ik_llama.cpp or both, on the same files."""

    server: str | None
    model: Path
    drafters: Sequence[Path] = ()
    only: Sequence[str] = ()  # the settings to measure; none means all
    ik_server: str | None = None

    def __post_init__(self) -> None:
        for program, _ in self._peers():
            if not shutil.which(program):
                raise InputError(f"{program} is not a program that can be run. Give the path of llama-server.")
        for path in (self.model, *self.drafters):
            if not path.is_file():
                raise InputError(f"{path} is not a file. Give the path of a GGUF file.")
        known = {setting: peer for _, peer in self._peers() for setting in peer.alone | peer.with_drafter}
        for setting in self.only:
            one_of("--llama-setting", setting, list(known))
            if setting in known[setting].with_drafter and not self.drafters:
                raise InputError(f"--llama-setting {setting} needs a draft model. Add --llama-drafter GGUF.")
        for _, peer in self._peers():
            if not self._settings(peer):
                raise InputError(f"{peer.name} has none of these settings. Add --llama-setting plain.")

    @contextmanager
    def contenders(self, threads: int, longest: int, *, on_cpu: bool) -> Iterator[dict[str, Contender]]:
        """`longest` is the most tokens of prompt and answer together."""
        shared = ["-m", str(self.model), "-t", str(threads), "-c", str(longest + _DRAFT_ROOM)]
        shared += ["--parallel", "1", "--cache-ram", "0"]
        contenders: dict[str, Contender] = {}
        with ExitStack() as servers:
            for program, peer in self._peers():
                command = [program, *shared, *(peer.on_cpu if on_cpu else peer.on_gpu).split()]
                with progress(f"Starting {peer.name}", len(settings := self._settings(peer))) as advance:
                    for name, setting, arguments in settings:
                        running, remembers = servers.enter_context(ExitStack()), setting in peer.remembering
                        contenders[name] = _Contender(name, command + arguments, running, remembers=remembers)
                        advance(1)
            yield contenders

    def _peers(self) -> list[tuple[str, Peer]]:
        return [(program, peer) for program, peer in ((self.server, _LLAMA), (self.ik_server, _IK)) if program]

    def _settings(self, peer: Peer) -> list[tuple[str, str, list[str]]]:
        """Each contender's name, setting and own arguments."""
        found = [(setting, "", flags.split()) for setting, flags in peer.alone.items()]
        names_differ = len({path.stem for path in self.drafters}) == len(self.drafters)
        for path in dict.fromkeys(self.drafters):
            for setting, flags in peer.with_drafter.items():
                found.append((setting, f" {path.stem if names_differ else path}", [*flags.split(), "-md", str(path)]))
        return [
            (f"{peer.name} {setting}{drafter}", setting, arguments)
            for setting, drafter, arguments in found
            if not self.only or setting in self.only
        ]


def _answer(server: Server, case: Case) -> Answer:
    """The times are the server's own, so that HTTP is not counted against it."""
    request = {
        "prompt": case.tokens,
        "n_predict": case.params.max_tokens,
        "temperature": case.params.temperature,
        "top_k": 0 if case.params.temperature else 1,
        "samplers": ["top_k", "temperature"],
        "seed": (case.params.seed or 0) % 2**31,
        "ignore_eos": case.params.ignore_eos,
        "cache_prompt": False,
        "return_tokens": True,
    }
    reply = server.post("/completion", request)
    try:
        # ik_llama.cpp only counts its tokens, which is all that is used of a peer's.
        tokens, timings = reply.get("tokens") or [0] * reply["tokens_predicted"], reply["timings"]
        rounds = len(tokens) - 1 - timings.get("draft_n_accepted", 0)
        return Answer(tokens, max(rounds, len(tokens) > 1), timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000)
    except (KeyError, TypeError, AttributeError):
        raise InputError("The server's answer has no tokens or timings. Use a recent llama-server.") from None
