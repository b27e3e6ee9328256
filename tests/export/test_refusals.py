"""What `outrider export` turns down, and what it leaves behind when it fails."""

import errno
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from systems import needs_signals
from tiny_models import EAGLE_TARGET, FIXTURES

from outrider import InputError
from outrider.export.output import write_output
from outrider.pte.manifest import check_seal

DRAFTERS = FIXTURES / "drafters"


def _contents(folder: Path) -> dict:
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (FIXTURES / "targets/qwen3-moe/target", (), "type qwen3_moe, which cannot be exported"),
        (FIXTURES / "targets/gemma4-moe/target", (), "with a mixture of experts, which cannot be exported"),
        (FIXTURES / "targets/laguna/target", (), "type laguna, which cannot be exported"),
        (FIXTURES / "targets/qwen35/target", (), "type qwen3_5_text, whose recurrent layers cannot be exported"),
        (EAGLE_TARGET, ("--drafter", "mtp"), "MTP head can draft, but not be exported"),
        (EAGLE_TARGET, ("--drafter", "ngram"), "ngram drafter"),
        (EAGLE_TARGET, ("--drafter", EAGLE_TARGET), "type llama, which as a drafter cannot be exported"),
        (EAGLE_TARGET, ("--drafter", DRAFTERS / "peagle-speculators/drafter"), "is a P-EAGLE drafter"),
        (DRAFTERS / "targets/qwen3", ("--drafter", DRAFTERS / "dflash2/drafter"), "is a DFlash2 drafter"),
        (EAGLE_TARGET, ("--drafter", DRAFTERS / "assistant-gemma4/drafter"), "type gemma4_assistant, which"),
        (EAGLE_TARGET, ("--drafter", DRAFTERS / "eagle3-gemma4/drafter"), "expects a vocabulary of 288"),
        (EAGLE_TARGET, ("--precision", "bfloat16"), "int8, int4, float32, not 'bfloat16'"),
        (EAGLE_TARGET, ("--max-context", 513), "has 512 positions"),
        (EAGLE_TARGET, ("--output", "model.bin"), "End the name with .pte"),
        (EAGLE_TARGET, ("--output", "nowhere/model.pte"), "a folder that exists"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_read(outrider, tmp_path, monkeypatch, model, options, message):
    monkeypatch.chdir(tmp_path)
    Path("config-only").mkdir()
    shutil.copy(model / "config.json", "config-only")
    assert message in outrider("export", "--model", "config-only", "--output", "a.pte", *options, status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["config-only"]


def test_a_folder_of_other_things_is_not_replaced_by_the_tokenizer(outrider, program):
    (program.with_suffix(".tokenizer") / "notes.txt").write_text("mine")
    assert "holds something else" in outrider("export", "--model", EAGLE_TARGET, "--output", program, status=2).err


def test_a_new_export_replaces_the_program_and_the_whole_tokenizer(program):
    write_output(program, lambda file: file.write(b"new"), {"tokenizer.json": b"{}"})
    check_seal(program)
    assert program.read_bytes().startswith(b"new")
    assert list(_contents(program.with_suffix(".tokenizer")).values()) == [b"{}"]
    assert not list(program.parent.glob(".*"))


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Full"), InputError)]
)
@pytest.mark.parametrize("moment", range(4))
def test_a_fault_at_any_moment_of_writing_leaves_the_earlier_export(program, monkeypatch, fault, raised, moment):
    before, moments = _contents(program.parent), iter(range(99))

    def faulty(step):
        def run(*arguments):
            if next(moments) == moment:
                raise fault
            return step(*arguments)

        return run

    monkeypatch.setattr(Path, "rename", faulty(Path.rename))
    monkeypatch.setattr(Path, "replace", faulty(Path.replace))
    with pytest.raises(raised):
        write_output(program, faulty(lambda file: file.write(b"new")), {"tokenizer.json": b"{}"})
    assert _contents(program.parent) == before


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
@needs_signals
def test_an_export_that_is_killed_leaves_nothing_past_the_next_one(program, name):
    number = signal.Signals[name]
    script = f"""
import os, pathlib, time
from outrider.cli.interrupts import cleaning_up_on_termination
from outrider.export.output import write_output
with cleaning_up_on_termination():
    write_output(pathlib.Path({str(program)!r}), lambda file: (os.kill(os.getpid(), {number:d}), time.sleep(60)), {{}})
"""
    before, restore = _contents(program.parent), lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    assert subprocess.run([sys.executable, "-c", script], preexec_fn=restore).returncode in (-9, 128 + number)
    assert (_contents(program.parent) == before) == (number != signal.SIGKILL)

    def while_another_runs(file):
        write_output(program.with_name("other.pte"), lambda other: other.write(b"other"), {})
        file.write(b"new")

    write_output(program, while_another_runs, {})
    assert program.read_bytes().startswith(b"new")
    assert not list(program.parent.glob(".*"))
