"""What only a real process shows: signals, pipes, encodings and imports."""

import importlib
import json
import os
import signal
import subprocess
import sys

import pytest
from systems import needs_signals, needs_unix_files

OUTRIDER = [sys.executable, "-m", "outrider"]
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture
def long_job(model, prompts):
    path = prompts(*[{"prompt": "Hi", "max_tokens": 400}] * 900)
    command = [*OUTRIDER, "generate", "--model", model, "--drafter=ngram", "--prompts", path, "--ignore-eos", "--json"]
    with subprocess.Popen(command, bufsize=0, **PIPES) as process:
        yield process
        process.kill()


@needs_signals
def test_ctrl_c_gives_status_130_and_keeps_what_was_printed(long_job):
    first = long_job.stdout.readline()
    long_job.send_signal(signal.SIGINT)
    rest, errors = long_job.communicate(timeout=60)
    lines = [json.loads(line) for line in (first + rest).splitlines()]
    assert (long_job.returncode, errors.strip()) == (130, b"")
    assert 1 <= len(lines) < 900


def test_ctrl_c_does_not_wait_for_a_long_pass():
    # Like a long op, the key derivation runs without the GIL and without looking for signals.
    script = """
import hashlib, signal, threading
from outrider.cli.interrupts import exit_promptly_on_interrupt
with exit_promptly_on_interrupt():
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 130


def test_a_closed_pipe_ends_the_command_quietly(long_job):
    long_job.stdout.readline()
    long_job.stdout.close()
    assert long_job.stderr.read() == b""
    assert long_job.wait(60) == 1


def test_an_encoding_that_lacks_a_character_does_not_crash(model):
    command = [*OUTRIDER, "generate", "--model", model, "--max-tokens", "2", "--logit-bias", "150=100", "Hi"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **PIPES)
    assert done.returncode == 0
    assert b"\\ufffd" in done.stdout


@needs_unix_files
def test_an_undecodable_argument_is_refused(model):
    done = subprocess.run(
        [*OUTRIDER, "generate", "--model", model, b"caf\xe9"], env=os.environ | {"PYTHONUTF8": "1"}, **PIPES
    )
    assert done.returncode == 2
    assert done.stderr.startswith(b"Error: The prompt")


def test_generating_on_the_native_back_end_imports_nothing_heavy(model, fixtures):
    drafter = fixtures / "drafters/eagle3-original/drafter"  # a pickle, which needs no torch either
    command = ["generate", "--model", model, "--drafter", drafter, "--max-tokens", "4", "Hi"]
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "outrider", *command], **PIPES)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode(errors="replace").splitlines()}
    assert done.returncode == 0
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "rich", "matplotlib", "huggingface_hub", "outrider.bench"}


def test_the_version_is_shown(outrider, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"outrider": "1.2.3"}.get)
    assert outrider("--version").out == "outrider 1.2.3\n"


def test_the_list_of_commands_loads_no_engine():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "outrider", "--help"], **PIPES)
    assert b"inspect" in done.stdout
    assert b"numpy" not in done.stderr


@pytest.mark.parametrize("module", ["typer", "numpy"])
def test_ctrl_c_during_start_up_gives_no_traceback(module):
    script = f"""
import runpy, signal, sys
sys.addaudithook(lambda event, given: event == "import" and given[0] == {module!r} and signal.raise_signal(2))
runpy.run_module("outrider", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script, "generate", "Hi"], **PIPES)
    assert (done.returncode, done.stderr) == (130, b"")


def test_the_public_names_are_listed_and_load_on_first_use():
    package = importlib.import_module("outrider")
    assert set(package.__all__) <= set(dir(package))
    assert all(getattr(package, name).__name__ == name for name in package.__all__)
    assert not hasattr(package, "Engine")
