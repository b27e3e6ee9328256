"""One line for each request, with counts and timings. Nothing in it comes from the client."""

import io
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field
from queue import Full, Queue
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.server.worker import Groups
from outrider.text.terminal import one_line

_MOST_UNWRITTEN = 4096  # lines
_LAST_LINES_SECONDS = 1


@dataclass
class Entry:
    """What a route adds to its request's line."""

    model: str = ""  # as the owner named it
    status: int = 0  # of the failure, if one came after the stream's 200
    counts: list[str] = field(default_factory=list)
    load_seconds: float = 0.0  # spent waiting for the model

    def count(self, groups: Groups, first_token_seconds: float | None) -> None:
        requests, firsts = [request for group in groups for request in group], [group[0] for group in groups]
        made = [len(request.tokens) - request.prompt_length for request in requests]
        self.counts = [
            f"prompt={sum(first.prompt_length for first in firsts)}",
            f"cached={sum(first.stats.cached_tokens for first in firsts)}",
            f"generated={sum(made)}",
        ]
        if first_token_seconds is not None:
            self.counts.append(f"ttft={first_token_seconds:.3f}s")
        decoded = sum(count - 1 for count in made if count)  # An answer's first token comes from its prompt's pass.
        seconds, rounds = sum(r.stats.decode_seconds for r in requests), sum(r.stats.rounds for r in requests)
        if seconds and rounds:
            self.counts += [f"tokens/s={decoded / seconds:.1f}", f"tokens/round={decoded / rounds:.2f}"]


def entry_of(scope: Scope) -> Entry:
    entry: Entry = scope.setdefault("log_entry", Entry())
    return entry


class RequestLog:
    """Logs every POST. The GETs are mostly polls."""

    def __init__(self, app: ASGIApp, routes: Collection[str]) -> None:
        self.app, self.routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        entry, started, status = entry_of(scope), time.perf_counter(), 499  # unless something is sent

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, watched)
        finally:
            route = scope["path"] if scope["path"] in self.routes else "(unknown)"
            words = [time.strftime("%Y-%m-%d %H:%M:%S"), "POST", route, str(entry.status or status)]
            words += [f"model={one_line(entry.model)}"] if entry.model else []
            words += entry.counts + ([f"load={entry.load_seconds:.3f}s"] if entry.load_seconds else [])
            sys.stderr.write(f"{' '.join(words)} total={time.perf_counter() - started:.3f}s\n")


class _Unblocking(io.RawIOBase):
    """Hands what is written to a thread, and drops it if that has fallen too far behind."""

    def __init__(self, descriptor: int) -> None:
        # Unlike `os.write`, this knows a Windows console.
        self._file = open(descriptor, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._lines: Queue[bytes] = Queue(_MOST_UNWRITTEN)
        self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        lines = bytes(data)
        gap = b"(%d lines were dropped, as nothing read them.)\n" % self._dropped if self._dropped else b""
        try:
            self._lines.put_nowait(gap + lines)
            self._dropped = 0
        except Full:
            self._dropped += lines.count(b"\n")
        return len(lines)

    def finish(self) -> None:
        with suppress(Full):
            self._lines.put(b"", timeout=_LAST_LINES_SECONDS)
            self._thread.join(_LAST_LINES_SECONDS)

    def _run(self) -> None:
        while lines := self._lines.get():
            with suppress(OSError):  # A closed pipe or a full disk is no reason to stop serving.
                while lines and (written := self._file.write(lines)):
                    lines = lines[written:]


@contextmanager
def unblocking_stderr() -> Iterator[None]:
    """So that a paused terminal or an unread pipe stalls neither the event loop nor the engine."""
    raw = _Unblocking(sys.stderr.fileno())
    stream = io.TextIOWrapper(io.BufferedWriter(raw), sys.stderr.encoding, "backslashreplace", line_buffering=True)
    try:
        with redirect_stderr(stream):
            yield
    finally:
        stream.flush()
        raw.finish()
