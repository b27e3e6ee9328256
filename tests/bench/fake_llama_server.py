"""Stands in for llama-server, or after `ik` for ik_llama.cpp's.

Its "model" is a JSON file that says how to behave, and it logs beside that file.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


def option(name):
    return sys.argv[sys.argv.index(name) + 1]


def log(**entry):
    with Path(option("-m")).with_name("log.jsonl").open("a") as file:
        file.write(json.dumps(entry) + "\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"status": "ok"})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        log(request=request, asked=(os.getpid(), request.get("prompt")))
        if behaviour == "hang":
            time.sleep(120)
        if behaviour == "refuse":
            return self.reply(400, {"error": "invalid tokens"})
        if behaviour == "cut always" or (behaviour == "cut" and request["n_predict"] < 23):
            return self.reply(500, {"error": {"message": "[json.exception.type_error.316] incomplete UTF-8 string"}})
        steps = request["n_predict"] - 1
        timings = {"prompt_ms": 250, "predicted_ms": 100 * steps}
        if "-md" in sys.argv:
            timings |= {"predicted_ms": 50 * steps, "draft_n_accepted": steps // 2}
        if ik:
            timings["predicted_ms"] *= 0.8
            return self.reply(200, {"tokens_predicted": request["n_predict"], "timings": timings})
        return self.reply(200, {"tokens": [1] * request["n_predict"], "timings": timings})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


behaviour = json.loads(Path(option("-m")).read_text())
ik = sys.argv[1] == "ik"
# Each refuses the other's way to name a drafter.
if any(word.startswith(("--spec-draft", "--spec-ngram") if ik else ("-rtr", "draft:", "suffix")) for word in sys.argv):
    sys.exit("unknown argument")
log(pid=os.getpid(), arguments=sys.argv[1:])
if behaviour == "crash" and "-md" in sys.argv:
    sys.exit("failed to load the draft model")
HTTPServer((option("--host"), int(option("--port"))), Handler).serve_forever()
