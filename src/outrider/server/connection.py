"""Closes connections that stall at any stage, and keeps their number within the process's descriptors."""

import asyncio
import socket
import struct
import sys
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

import h11
import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

from outrider.server.errors import ApiError, Refusals

# docs/serving.md states these.
RECEIVE_SECONDS = 20.0  # that a request may pause, or fall behind this rate:
LEAST_BYTES_A_SECOND = 4096
IDLE_SECONDS = 75.0  # longer than clients keep a connection, so that they never reuse one as it closes
SEND_SECONDS = 60.0  # that a client may leave a full socket unread
PARSING_SECONDS = 2.0  # of processor time, which only a body in a million chunks takes
MOST_AHEAD = 1 << 20  # bytes of further requests that are sent before a reply has come
SPARE_CONNECTIONS = 1024  # besides one for each place in the queue

# asyncio accepts this many at once, and a few such batches are open before any can be closed.
# Windows has no limit on those, and takes this for the length of its queue, which cannot be changed later.
ACCEPT_BATCH = socket.SOMAXCONN if sys.platform == "win32" else 8
_SPARE_DESCRIPTORS = 96  # for those, for files and for the pipes of grammars' trials
_MOST_ON_WINDOWS = 500  # where `select` takes 512 sockets


def most_connections(places: int) -> int:
    """Raises the limit on descriptors if it must and can."""
    if sys.platform == "win32":
        return _MOST_ON_WINDOWS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    others = psutil.Process().num_fds() + _SPARE_DESCRIPTORS
    wanted = others + places + SPARE_CONNECTIONS
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return max(allowed - others, ACCEPT_BATCH)


class Connection(H11Protocol):
    """uvicorn times only the wait between two requests, and not even that once a byte has come."""

    _begun: bool  # whether any of the next request has come
    _deadline: float  # for more of it
    _parsing: float  # the seconds that it has taken

    def __init__(self, most: int, refusals: Refusals, **settings: Any) -> None:
        super().__init__(**settings)
        self._most = most
        self._refusals = refusals
        self._unsent, self._sent_at = 0, 0.0
        self._expect(RECEIVE_SECONDS)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._most:
            waiting = (c for c in cast(set[Connection], self.connections) if c._unsent or not c._is_answering())
            message = f"The server holds at most {self._most} connections. Try again shortly."
            min(waiting, key=lambda c: c._heard_at)._drop(ApiError(message, status=429, code="too_many_connections"))

    def data_received(self, data: bytes) -> None:
        now, refused, started = time.monotonic(), self.conn.our_state is h11.DONE, time.thread_time()
        if not refused:  # The rest of a body that was refused earns no more time.
            earned = self._deadline + len(data) / LEAST_BYTES_A_SECOND if self._begun else now + RECEIVE_SECONDS
            self._begun, self._heard_at, self._deadline = True, now, min(earned, now + RECEIVE_SECONDS)
        super().data_received(data)
        if self._is_answering():
            self.flow.resume_reading()  # or a client that has sent more than its request could leave unnoticed
            if len(self.conn.trailing_data[0]) > MOST_AHEAD:
                self._drop()
        elif refused and self.conn.our_state is h11.IDLE:
            self._expect(IDLE_SECONDS)
        self._parsing += time.thread_time() - started
        if self._parsing > PARSING_SECONDS:
            self._drop(ApiError(f"The request takes over {PARSING_SECONDS:g} seconds to read. Send larger chunks."))

    def on_response_complete(self) -> None:
        self._expect(RECEIVE_SECONDS if self.conn.their_state is h11.SEND_BODY else IDLE_SECONDS)
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def check(self, now: float) -> None:
        """To be called every so often."""
        if (unsent := self.transport.get_write_buffer_size()) != self._unsent:
            self._unsent, self._sent_at = unsent, now
        if unsent:
            if now > self._sent_at + SEND_SECONDS:
                self._drop()
        elif now > self._deadline and not self._is_answering():
            message = (
                f"The request paused for {RECEIVE_SECONDS:g} seconds, or fell that far behind "
                f"{LEAST_BYTES_A_SECOND} bytes a second. Send it again."
            )
            self._drop(ApiError(message, status=408, code="request_timeout"))

    def _expect(self, seconds: float) -> None:
        self._heard_at = time.monotonic()
        self._begun, self._deadline, self._parsing = False, self._heard_at + seconds, 0.0

    def _is_answering(self) -> bool:
        """Whether a request has come whole, and its reply has not yet ended."""
        return self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY) and self.conn.their_state is not h11.SEND_BODY

    def _drop(self, why: ApiError | None = None) -> None:
        """The client is told why if it has begun a request and has had no reply."""
        if self.transport.get_write_buffer_size():  # or the system would go on offering what it holds
            reset = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
            with suppress(OSError):  # macOS refuses options once the client has reset it.
                self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
        elif why and self._begun and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            reply = self._refusals.at("" if self.conn.our_state is h11.IDLE else self.scope["path"])(why)
            lines = [f"HTTP/1.1 {why.status} {HTTPStatus(why.status).phrase}".encode(), b"connection: close"]
            self.transport.write(b"\r\n".join([*lines, *map(b": ".join, reply.raw_headers), b"", reply.body]))
        self.connections.discard(self)
        self.transport.abort()
