"""What differs between operating systems. Each test runs on all that it can."""

import os
import subprocess
import sys
import threading
from datetime import datetime
from types import SimpleNamespace

import psutil
import pytest
from systems import WINDOWS, needs_windows

from outrider import LLM, InputError, machine, system
from outrider.backends.memory import host_room, require_memory
from outrider.backends.native import packed_cache
from outrider.checkpoints.names import hub_name, names_of
from outrider.cli.main import main
from outrider.text.jinja import _format_now

PYTHON = [sys.executable, "-c"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def test_a_file_is_moved_over_one_that_is_being_read(tmp_path):
    (tmp_path / "old").write_text("old")
    (tmp_path / "new").write_text("new")
    threading.Timer(0.05, (tmp_path / "old").open().close).start()
    system.move(tmp_path / "new", tmp_path / "old")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old", "new")]


@needs_windows
def test_a_file_that_stays_open_is_given_up_on_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_SHARING_SECONDS", 0.05)
    (tmp_path / "new").write_text("new")
    with (tmp_path / "old").open("w"), pytest.raises(PermissionError):
        system.move(tmp_path / "new", tmp_path / "old")
    assert (tmp_path / "new").exists()


def test_bytes_are_read_at_any_offset_as_they_are(tmp_path):
    (tmp_path / "file").write_bytes(b"ab\r\n\x1acd")
    with (tmp_path / "file").open("rb") as file:
        assert [system.read_at(file.fileno(), 4, at) for at in (5, 2, 9)] == [b"cd", b"\r\n\x1ac", b""]


def test_a_suspended_child_answers_only_once_it_is_resumed():
    with subprocess.Popen([*PYTHON, "print(flush=True); print(input())"], **PIPES, **system.OWN_GROUP) as child:
        child.stdout.readline()
        system.set_suspended(child.pid, True)
        os.write(child.stdin.fileno(), b"awake\n")
        answered = system.is_readable(child.stdout.fileno(), 0.2)
        system.set_suspended(child.pid, False)
        assert (answered, child.stdout.readline().strip()) == (False, b"awake")
    system.set_suspended(child.pid, True)  # That it has ended is no error.


@needs_windows
def test_an_adopted_child_ends_with_its_killed_parent_even_while_suspended():
    script = """
import subprocess, sys
from outrider import system
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], **system.OWN_GROUP)
system.adopt(child.pid), system.set_suspended(child.pid, True), print(child.pid, flush=True), input()
"""
    with subprocess.Popen([*PYTHON, script], **PIPES) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert psutil.wait_procs([child], 60) == ([child], [])


@pytest.mark.parametrize(
    ("work", "seconds", "status"),
    [("1 / 0", 99, 1), ("while True: pass", 0.05, 3), ("kept = b'x' * 50_000_000; time.sleep(99)", 99, 3)],
)
def test_without_resource_limits_a_costly_trial_is_still_stopped(work, seconds, status):
    script = f"""
import time
from outrider.chat import trial
trial.SECONDS, trial.MEGABYTES = {seconds}, 20
trial._run_watched(lambda: exec({work!r}))
"""
    assert subprocess.run([*PYTHON, script], capture_output=True, timeout=60).returncode == status


def test_text_goes_through_pipes_as_utf8_with_its_own_line_ends():
    script = "import sys; from outrider.cli.output import *; prepare_streams(); write(sys.stdin.readline().upper())"
    plain = {name: value for name, value in os.environ.items() if name not in ("PYTHONUTF8", "PYTHONIOENCODING")}
    done = subprocess.run([*PYTHON, script], input="é潮\n".encode(), stdout=subprocess.PIPE, env=plain)
    assert done.stdout == "É潮\n".encode()


def test_a_command_can_be_pasted_into_this_systems_shell():
    words = [sys.executable, "-c", "import sys; print(sys.argv[1:])", "torch>=2.9", "a b", "x,<1"]
    assert subprocess.check_output(system.command_line(words), shell=True, text=True).strip() == str(words[3:])


def test_a_template_may_ask_for_a_day_without_padding(monkeypatch):
    class May(datetime):
        now = staticmethod(lambda: datetime(2026, 5, 4))

    monkeypatch.setattr("outrider.text.jinja.datetime", May)
    assert _format_now("%-d %d %%-d") == "4 04 %-d"


def test_a_path_with_a_drive_is_no_name_on_the_hub():
    with pytest.raises(InputError, match="does not exist"):
        hub_name(r"C:\models\absent")
    if WINDOWS:
        assert names_of(r"C:\models\SmolLM2-360M-Instruct") == names_of("SmolLM2-360M-Instruct")
        with pytest.raises(InputError, match=r"The file .* does not exist"):
            hub_name("C:/models/absent.gguf")


def test_the_cache_is_in_the_systems_own_folder_unless_the_released_one_exists(tmp_path, monkeypatch):
    for name in ("OUTRIDER_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(tmp_path))
    own = {"win32": "AppData/Local/outrider/Cache", "darwin": "Library/Caches/outrider"}
    assert packed_cache.directory().match(own.get(sys.platform, ".cache/outrider"))
    (tmp_path / ".cache/outrider").mkdir(parents=True)
    assert packed_cache.directory() == tmp_path / ".cache/outrider"


@needs_windows
def test_clearing_the_cache_under_a_running_model_removes_the_users_text(tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))
    llm = LLM(tiny_llama, "none", threads=1)
    packed_cache.private_directory().mkdir()
    (history := packed_cache.private_directory() / "chat-v1.history").write_text("secret")
    with pytest.raises(SystemExit):
        main(["cache", "clear"])
    assert not history.exists() and llm.generate([[5]])
    assert not packed_cache.entries() or "Stop any outrider" in capsys.readouterr().err


@pytest.mark.parametrize(("fast", "cores"), [(0, 10), (2, 10), (6, 6)])
def test_without_linuxs_topology_the_system_counts_the_performance_cores(monkeypatch, fast, cores):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(machine._core, "performance_cores", lambda: fast)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 10)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: list(range(20)), raising=False)
    assert machine.physical_cores() == cores


def test_only_macos_lets_a_model_take_the_active_pages(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500, active=400))
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    require_memory("model", 600, "int4")
    assert (host_room(600, 1), machine.available_memory()) == (300, 500)
    machine.sys.platform = "linux"
    with pytest.raises(InputError, match="500 B is available"):
        require_memory("model", 600, "int4")
