"""Tries a grammar in a process that is stopped at a limit.

A few kilobytes of schema can keep llguidance busy for minutes, and a thread cannot be interrupted. This file is also
the script of that process, so it imports nothing of outrider.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from hashlib import sha256

import psutil

SECONDS = 1.0  # of processor time
MEGABYTES = 200
STACK_BYTES = 64 << 20  # less than the real compilation has
_MOST_REMEMBERED = 1024
_LOOK_EVERY = 0.005  # seconds
_TOO_COSTLY = 3  # a status above Python's own for errors, as are those of crashes on Windows

# An agent sends the same tools with every turn. By their digest, as a grammar may take many megabytes.
_affordable: dict[bytes, bool] = {}


def is_affordable(vocab_size: int, special_tokens: tuple[str, ...], *grammars: str) -> bool:
    """Whether the grammars are all compiled, or found to be wrong, within the limits."""
    job = json.dumps([grammars, vocab_size, special_tokens]).encode()
    if (verdict := _affordable.get(digest := sha256(job).digest())) is not None:
        return verdict
    # In a session of its own, or on Windows a group, Ctrl-C does not reach it.
    command, flags = [sys.executable, "-P", __file__], getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    ended = subprocess.run(command, input=job, capture_output=True, start_new_session=True, creationflags=flags)
    if 0 < ended.returncode < _TOO_COSTLY:
        ended.check_returncode()
    if len(_affordable) >= _MOST_REMEMBERED:
        _affordable.clear()
    _affordable[digest] = verdict = ended.returncode == 0
    return verdict


class _Bytes:
    """Stands in for the model's tokenizer, which is slow to build, with all that a grammar can name of it."""

    bos_token_id = None

    def __init__(self, vocab_size: int, special_tokens: list[str]) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"\xff" + text.encode() for text in special_tokens]
        self.eos_token_id = len(self.tokens)
        self.tokens += [b"\xff<end>"] + [b""] * (vocab_size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile() -> None:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

    grammars, vocab_size, special_tokens = json.load(sys.stdin)
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(vocab_size, special_tokens)), slices=[])

    def compile_all() -> None:
        for grammar in grammars:
            LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)).compute_bitmask()

    (_run_limited if sys.platform == "linux" else _run_watched)(compile_all)


def _run_limited(work: Callable[[], None]) -> None:
    import resource

    for kind, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_AS, psutil.Process().memory_info().vms + MEGABYTES * 10**6),
        (resource.RLIMIT_STACK, STACK_BYTES),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)  # whose signal ends the process
    work()


def _run_watched(work: Callable[[], None]) -> None:
    """Only Linux enforces those limits. llguidance releases the GIL, so elsewhere another thread can."""
    from concurrent.futures import ThreadPoolExecutor, wait

    process = psutil.Process()
    deadline, most = time.process_time() + SECONDS, process.memory_info().rss + MEGABYTES * 10**6
    threading.stack_size(STACK_BYTES)
    running = ThreadPoolExecutor(1).submit(work)
    while not wait([running], _LOOK_EVERY).done:
        if time.process_time() > deadline or process.memory_info().rss > most:
            os._exit(_TOO_COSTLY)
    running.result()


if __name__ == "__main__":
    _compile()
