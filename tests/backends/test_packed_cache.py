import errno
import multiprocessing
import os
import shutil
import signal
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from backends.harness import normal, run, runtime, same_bits
from systems import WINDOWS, needs_fork, needs_links, needs_unix_files

from outrider.backends.backend import Span
from outrider.backends.native import packed_cache
from outrider.backends.native.store import NativeStore
from outrider.errors import InputError

DATA = np.random.default_rng(0).integers(0, 256, 10_000, np.uint8)
FORK = None if WINDOWS else multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def origin(*paths, fingerprint="a"):
    return SimpleNamespace(name="model", fingerprint=fingerprint, paths=paths)


def fetch(midway=lambda: None, key="key", paths=()):
    """Checks the bytes that come back, and returns how often they had to be packed."""
    calls = []

    def pack():
        calls.append(None)
        yield DATA[:6000]
        midway()
        yield DATA[6000:]

    assert same_bits(packed_cache.fetch(key, len(DATA), origin(*paths), "int8", pack), DATA)
    return len(calls)


@dataclass
class Source:
    values: np.ndarray
    name: str = "weight"
    reads: int = 0

    @property
    def shape(self):
        return self.values.shape

    def floats(self, start, stop):
        self.reads += 1
        return self.values[start:stop]


def load(source, fingerprint="a", precision="float32"):
    store = NativeStore(runtime(), origin(fingerprint=fingerprint))
    matrix = store.matrix(source, precision)
    store.finish()
    return run("", lambda step: step.embed(matrix), spans=[Span(list(range(source.shape[0])), 0, [], 0)])


def test_weights_are_packed_once_and_then_reused():
    values = normal(np.random.default_rng(0), 40, 50)
    first, second = Source(values), Source(values)
    assert same_bits(load(first), values)
    assert same_bits(load(second), values)
    assert (first.reads, second.reads) == (1, 0)
    assert [(entry.model, entry.precision) for entry in packed_cache.entries()] == [("model", "float32")]


@pytest.mark.parametrize("change", ["fingerprint", "name", "shape", "precision", "version"])
def test_other_weights_or_another_format_never_get_a_stale_file(change, monkeypatch):
    load(Source(np.ones((20, 30), np.float32)))
    if change == "version":
        monkeypatch.setattr(packed_cache, "FORMAT_VERSION", packed_cache.FORMAT_VERSION + 1)
    values = np.full((30, 20) if change == "shape" else (20, 30), 2, np.float32)
    source = Source(values, "other" if change == "name" else "weight")
    found = load(source, "b" if change == "fingerprint" else "a", "bfloat16" if change == "precision" else "float32")
    assert same_bits(found, values)
    assert len(packed_cache.entries()) == (1 if change == "version" else 2)


def test_weights_that_are_not_finite_are_refused_by_name_and_not_cached(folder):
    with pytest.raises(InputError, match=r"'weight'.*not finite"):
        load(Source(np.full((2, 2), np.nan, np.float32)))
    assert list(folder.glob("*.packed*")) == []


@pytest.mark.parametrize("block", [1000, 2500, 7000])
def test_parts_that_straddle_write_blocks_arrive_whole(block, monkeypatch):
    monkeypatch.setattr(packed_cache, "_WRITE_SIZE", block)
    assert (fetch(), fetch()) == (1, 0)


@pytest.mark.parametrize("kept", [0, 5, 5000, len(DATA), -1])
def test_a_truncated_file_is_rebuilt(folder, kept):
    fetch()
    [path] = folder.glob("*.packed*")
    path.write_bytes(path.read_bytes()[:kept])
    assert (fetch(), fetch()) == (1, 0)


@pytest.mark.parametrize("at", [0, len(DATA) - 1, len(DATA), -12, -8, -1])
def test_a_file_with_a_flipped_bit_is_rebuilt(folder, at):
    fetch()
    [path] = folder.glob("*.packed*")
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    assert (fetch(), fetch()) == (1, 0)


def test_an_unusable_folder_gives_a_warning_and_weights_in_memory(folder, caplog):
    folder.write_text("A file in the way stops even root, which permissions would not.")
    assert fetch() == 1
    assert "OUTRIDER_CACHE" in caplog.text


def test_interrupted_packing_leaves_nothing(folder):
    with pytest.raises(KeyboardInterrupt):
        fetch(lambda: signal.default_int_handler(signal.SIGINT, None))
    assert list(folder.glob("*.packed*")) == []


@needs_fork
def test_what_a_killed_process_left_is_replaced(folder, monkeypatch):
    monkeypatch.setattr(packed_cache, "_WRITE_SIZE", 5000)
    victim = FORK.Process(target=fetch, args=[lambda: os.kill(os.getpid(), signal.SIGKILL)])
    victim.start()
    victim.join()
    assert [entry.model for entry in packed_cache.entries()] == [None]
    assert (fetch(), fetch()) == (1, 0)
    assert len(list(folder.glob("*.packed*"))) == 1


@needs_fork
def test_a_second_process_waits_for_the_first_instead_of_packing_too(folder):
    packing = FORK.Event()

    def dawdle():
        packing.set()
        time.sleep(0.3)

    first = FORK.Process(target=fetch, args=[dawdle])
    first.start()
    assert packing.wait(60)
    assert fetch() == 0
    first.join()
    assert first.exitcode == 0
    assert len(list(folder.glob("*.packed*"))) == 1


@needs_unix_files
def test_weights_in_use_survive_the_removal_of_their_file():
    data = packed_cache.fetch("key", len(DATA), origin(), "int8", lambda: [DATA])
    packed_cache.remove(*packed_cache.entries())
    assert packed_cache.entries() == []
    assert same_bits(data, DATA)


def keys():
    return [entry.path.name.split("-")[0] for entry in packed_cache.entries()]


def test_packing_drops_copies_of_files_that_changed_or_went_and_keeps_the_rest(tmp_path):
    for name in ("changed", "gone", "kept"):
        (tmp_path / name).write_text("weights")
        fetch(key=name, paths=[tmp_path / name])
    (tmp_path / "changed").write_text("other weights")
    (tmp_path / "gone").unlink()
    fetch(key="new")
    assert keys() == ["kept", "new"]


@needs_links
def test_a_copy_lasts_as_long_as_the_file_behind_a_link(tmp_path):
    (tmp_path / "blob").write_text("weights")
    (tmp_path / "link").symlink_to("blob")
    fetch(key="linked", paths=[tmp_path / "link"])
    (tmp_path / "link").unlink()
    fetch(key="new")
    assert keys() == ["linked", "new"]


def test_copies_of_a_later_version_are_left_alone(monkeypatch):
    fetch(key="later")
    monkeypatch.setattr(packed_cache, "FORMAT_VERSION", packed_cache.FORMAT_VERSION - 1)
    fetch(key="own")
    assert keys() == ["later", "own"]


@needs_fork
def test_an_unfinished_file_is_dropped_only_once_its_writer_is_dead():
    packing = FORK.Event()
    writer = FORK.Process(target=fetch, args=[lambda: (packing.set(), time.sleep(60)), "unfinished"])
    writer.start()
    try:
        assert packing.wait(60)
        fetch(key="first")
        assert keys() == ["first", "unfinished"]
    finally:
        writer.kill()
        writer.join()
    fetch(key="second")
    assert keys() == ["first", "second"]


@pytest.mark.parametrize(("free", "kept"), [(5000, False), (50_000, False), (70_000, True)])
def test_weights_stay_in_memory_rather_than_fill_the_disk(free, kept, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1_000_000, free=free))
    assert fetch() == 1
    assert keys() == ["key"] * kept
    assert ("the disk has only" in caplog.text) != kept


def test_a_disk_that_fills_up_meanwhile_gets_its_room_back(monkeypatch, caplog):
    monkeypatch.setattr(packed_cache, "_WRITE_SIZE", 5000)
    failures = [OSError(errno.ENOSPC, "No space left on device")]

    def fill():
        if failures:
            raise failures.pop()

    assert fetch(fill) == 2
    assert keys() == []
    assert "No space left" in caplog.text
