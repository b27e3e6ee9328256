"""Puts the APIs on a socket, serves them, and lets running requests finish when told to stop."""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import cast

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from outrider.chat.protocol import Json
from outrider.checkpoints.hub import go_offline
from outrider.errors import InputError
from outrider.parallel.communicator import last_words
from outrider.server import infill, openai, page
from outrider.server.anthropic import routes as anthropic
from outrider.server.catalog import Catalog
from outrider.server.connection import ACCEPT_BATCH, IDLE_SECONDS, Connection, most_connections
from outrider.server.errors import ApiError, Refusals, json_response, unknown_route
from outrider.server.exchange import Served
from outrider.server.guard import Access, Guard
from outrider.server.idling import Idling
from outrider.server.log import RequestLog, unblocking_stderr
from outrider.server.metrics import Metrics
from outrider.server.ollama import routes as ollama
from outrider.server.pool import ModelPool
from outrider.server.responses import routes as responses
from outrider.server.worker import Worker

_STACK_BYTES = 128 << 20  # llguidance follows a schema's references by recursion. Only what is used takes memory.
_LAST_WORDS_SECONDS = 2  # after the deadline, for clients to read that they were cut off
_CHECK_EVERY = 5  # of uvicorn's ticks, which come ten a second


def bind(host: str, port: int) -> socket.socket:
    """Connections are refused until the server listens, which is when it is ready."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # where it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(
            f"Cannot listen on {host!r}, port {port}: {reason}. Choose another --host or --port."
        ) from None
    return listener


def serve(
    catalog: Catalog,
    pool: ModelPool,
    idling: Idling,
    listener: socket.socket,
    access: Access,
    capacity: int,
    deadline: float,
    ready: Callable[[], None],
) -> None:
    """Returns after SIGTERM, and raises KeyboardInterrupt after Ctrl-C. `capacity` is the most answers at once."""
    threading.stack_size(_STACK_BYTES)
    go_offline()  # whatever a request makes a model load, nothing is downloaded for it
    metrics = Metrics(pool.waiting_for)
    metrics.of(catalog.default)
    served = Served(catalog, pool, Worker(metrics, capacity), Refusals({"": openai.refusal}))
    with unblocking_stderr():
        server = _Server(_build_app(served, metrics, access), served, idling, deadline, ready)
        gc.freeze()  # What was loaded stays, so no collection need pause the streams to walk it.
        # Windows' usual loop stops listening, or can never shut down, once a client has reset a connection.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(server.serve([listener]))
        pool.close()
    if pool.is_loading:  # which cannot be cancelled, and may take minutes
        os._exit(128 + signal.SIGINT if server.interrupted else 0)
    if server.interrupted:
        raise KeyboardInterrupt


def _build_app(served: Served, metrics: Metrics, access: Access) -> FastAPI:
    errors: dict[int | str, Json] = {"4XX": {"description": "An error body in the form of the route's API."}}
    # The documentation pages would load scripts from other sites.
    app = FastAPI(title="outrider", version="1", docs_url=None, redoc_url=None, responses=errors)
    openai.add_routes(app, served)
    page.add_routes(app, served)
    responses.add_routes(app, served)
    infill.add_routes(app, served)
    anthropic.add_routes(app, served)
    ollama.add_routes(app, served)

    @app.get("/health")
    async def health() -> Response:
        if not served.worker.thread.is_alive():
            raise ApiError("The engine has stopped. Restart the server.", status=503)
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(request: Request, error: Exception) -> Response:
        return served.refusals.at(request.scope["path"])(error)

    routes: dict[str, list[str]] = {}  # Not from the OpenAPI description, whose making would pause every stream.
    for route in app.routes:
        if isinstance(route, APIRoute) and route.include_in_schema:
            routes.setdefault(route.path_format, []).extend(route.methods or ())

    async def misrouted(request: Request, error: HTTPException) -> Response:
        error.detail = f"{error.detail}: {unknown_route(request.method, request.scope['path'], routes)}"
        return await refuse(request, error)

    for status in (404, 405):
        app.exception_handler(status)(misrouted)
    for kind in (ApiError, InputError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Guard, access=access, refusals=served.refusals, public=served.public)
    app.add_middleware(RequestLog, routes={getattr(route, "path", "") for route in app.routes})
    if access.origins:
        origins = list(access.origins)
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST", "DELETE"], allow_headers=["*"]
        )
    return app


class _Server(uvicorn.Server):
    def __init__(
        self, app: FastAPI, served: Served, idling: Idling, deadline: float, ready: Callable[[], None]
    ) -> None:
        quiet: Json = {"log_level": "error", "access_log": False, "server_header": False}
        protocol = partial(Connection, most_connections(served.worker.capacity), served.refusals)
        http: Json = {"http": protocol, "ws": "none", "backlog": ACCEPT_BATCH, "timeout_keep_alive": IDLE_SECONDS}
        super().__init__(uvicorn.Config(app, lifespan="off", **http, **quiet))
        self._worker, self._pool, self._idling = served.worker, served.pool, idling
        self._deadline = deadline
        self._ready = ready
        self.interrupted = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()

        def fail_requests(reason: str) -> None:
            self.should_exit = True
            loop.call_soon_threadsafe(self._worker.close_all, ApiError(reason, status=503, code="rank_lost"))

        last_words.append(fail_requests)
        self._worker.start()
        self._loading = asyncio.create_task(self._pool.run(self._worker))
        self._learning = asyncio.create_task(self._idling.run())
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)  # asyncio has one setting for both the system's queue and its own batch
        self._ready()

    async def on_tick(self, counter: int) -> bool:
        if counter % _CHECK_EVERY == 0:
            for connection in list(self.server_state.connections):
                cast(Connection, connection).check(time.monotonic())
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT or self.should_exit:
            self._deadline = 0
        self.interrupted |= sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        self._learning.cancel()
        started, closing = loop.time(), asyncio.create_task(super().shutdown(sockets))
        while not closing.done() and loop.time() - started < self._deadline:
            await asyncio.wait([closing], timeout=0.05)
        self._worker.close_all(ApiError("The server is shutting down.", status=503, code="shutting_down"))
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await closing
        await asyncio.wait([self._learning])
        self._loading.cancel()
        self._worker.stop()
