"""Uses an installed outrider as a newcomer would: main_job.py MODEL COMMAND...

The model must answer with the same bits with and without a drafter, and with the same text when it is served.
"""

import json
import re
import subprocess
import sys
from http.client import HTTPConnection
from typing import Any

QUESTION = "Repeat this three times: Zoë's café is in Paris, the capital of France."
TOKENS = 40


def generate(outrider: list[str], *options: str) -> Any:
    command = [*outrider, "generate", "--json", "--temperature=0", f"--max-tokens={TOKENS}", *options]
    return json.loads(subprocess.run(command, input=QUESTION.encode(), stdout=subprocess.PIPE, check=True).stdout)


def served_text(outrider: list[str], *options: str) -> Any:
    command = [*outrider, "serve", "--port=0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            assert server.stderr
            while not (ready := re.search(r":(\d+)/v1$", line := server.stderr.readline())):
                print(line or sys.exit("The server has ended."), end="", file=sys.stderr)
            body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": TOKENS}
            connection = HTTPConnection("127.0.0.1", int(ready[1]), timeout=600)
            connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
            return json.load(connection.getresponse())["choices"][0]["message"]["content"]
        finally:
            server.terminate()


def main(model: str, *command: str) -> None:
    outrider, options = list(command), [f"--model={model}", "--threads=2"]
    plain = generate(outrider, *options, "--drafter=none")
    drafted = generate(outrider, *options, "--drafter=recycle", "--draft-tokens=4")
    tokens, rounds = len(plain["token_ids"]), drafted["stats"]["rounds"]
    checks = {
        "the answer names Paris": "Paris" in plain["text"],
        f"drafts were accepted ({tokens} tokens in {rounds} rounds)": rounds < tokens - 1,
        "the bits are the same with a drafter": all(plain[key] == drafted[key] for key in ("token_ids", "logprobs")),
        "the server gives the same text": served_text(outrider, *options) == plain["text"],
    }
    print(ascii(plain["text"]))
    for name, holds in checks.items():
        print("ok    " if holds else "FAILED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
