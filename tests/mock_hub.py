"""A small hub on loopback, for the real hub client."""

import hashlib
import json
import re
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

USER_CACHE = "Library/Caches" if sys.platform == "darwin" else ".cache"  # in the home folder of `serve_hub`
MODEL = "owner/model"
VALUES = np.arange(100_000, dtype=np.float32)
WEIGHTS = safetensors.numpy.save({"a": VALUES})
SMALL = {"config.json": b'{"a": 1}', "tokenizer.json": b"{}", "chat_template.jinja": b""}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = "a" * 40
        self.files = SMALL | {"model.safetensors": WEIGHTS}
        self.older = {}  # the files of MODEL's other commits
        self.branches = {}
        self.others = {}  # other repositories' files
        self.gated = False
        self.refusals = {}  # a status and headers, by the kind of request
        self.send_weights = lambda output, content: output.write(content)
        self.requests = 0
        self.downloads = []  # (file, first byte)

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = unquote(self.path.partition("?")[0])
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/(.+)", path)
        repo, kind, rest = route.groups() if route else ("", "", "")
        revision, _, name = rest.partition("/") if kind == "resolve" else (rest, "", "")
        commit = hub.commit if revision == "main" else hub.branches.get(revision, revision)
        files = {hub.commit: hub.files, **hub.older}.get(commit) if repo == MODEL else hub.others.get(repo)
        if kind in hub.refusals:
            self.answer(*hub.refusals[kind])
        elif files is None and repo == MODEL:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif files is None or (name and name not in files):
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif kind == "revision":
            listing = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            self.answer(200, {}, json.dumps({"id": repo, "sha": commit, "siblings": listing}).encode())
        elif kind == "tree":
            listing = [{"type": "file", "path": name, "size": len(data), "oid": ""} for name, data in files.items()]
            self.answer(200, {}, json.dumps(listing).encode())
        elif hub.gated and self.headers["Authorization"] != "Bearer granted":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif self.command == "GET" and not self.path.endswith("?storage"):
            self.answer(302, {"Location": f"{hub.url}{self.path}?storage"})  # as the hub does for large files
        else:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            if self.command == "GET":
                hub.downloads.append((name, start))
            headers = {"ETag": hashlib.sha256(files[name]).hexdigest(), "X-Repo-Commit": commit}
            self.answer(206 if start else 200, headers, files[name][start:])

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and self.path.endswith(".safetensors?storage"):
            self.server.send_weights(self.wfile, content)
        elif self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def serve_hub(tmp_path, monkeypatch):
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE", "LLAMA_CACHE"):
        monkeypatch.delenv(name, raising=False)
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "none", "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings |= {
        "HOME": str(tmp_path),
        "USERPROFILE": str(tmp_path),
        "LOCALAPPDATA": str(tmp_path / ".cache"),
        "XDG_CACHE_HOME": str(tmp_path / ".cache"),
        "OLLAMA_MODELS": str(tmp_path / "ollama"),
    }
    for name, value in (settings | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)

    connect = socket.create_connection

    def connect_to_this_hub_only(address, *arguments, **options):
        if address != hub.server_address:
            pytest.fail(f"A request for the mock hub was addressed to {address}.")
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", connect_to_this_hub_only)
    huggingface_hub.close_session()  # a session keeps the proxy settings it was made with
    yield hub
    huggingface_hub.close_session()
    hub.stop()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def put_in_ollama(root, manifest, content, other_layers=()):
    """Returns the path of the weights."""
    digest = hashlib.sha256(content).hexdigest()
    kinds = [("template", "0" * 64), ("model", digest), *((kind, "1" * 64) for kind in other_layers)]
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{own}"} for kind, own in kinds]
    put(root / "manifests" / manifest, json.dumps({"schemaVersion": 2, "layers": layers}).encode())
    return put(root / "blobs" / f"sha256-{digest}", content)
