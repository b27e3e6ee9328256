"""What the benchmarks share: a server process, and a client light enough not to disturb it."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

OUTRIDER = [sys.executable, "-m", "outrider", "serve"]


@contextmanager
def serving(
    command: Sequence[str], poll: float = 0.2, log_path: Path | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = log_path.open("w+b") if log_path else tempfile.TemporaryFile()  # noqa: SIM115
    process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
    try:
        while not _is_ready(port):
            if process.poll() is not None:
                sys.exit(f"This ended with status {process.returncode}: {' '.join(command)}")
            time.sleep(poll)
        yield process, port
    finally:
        if process.poll() is not None:
            log.seek(0)
            print(f"{command[0]} ended with status {process.returncode}:", log.read()[-2000:].decode(errors="replace"))
        process.kill()
        process.wait()
        log.close()


def _is_ready(port: int) -> bool:
    try:
        with asking(port, "/health") as response:
            return response.status == 200
    except OSError:
        return False


@contextmanager
def asking(port: int, path: str, body: object = None) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=3600)) as connection:
        data = None if body is None else json.dumps(body)
        connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response


def events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
