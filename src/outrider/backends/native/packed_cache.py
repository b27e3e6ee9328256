"""Packed weights on disk. The files are disposable: any that is missing, stale or damaged is made again.

A file is the weights, which so start on a huge-page boundary, then a JSON description, then its length in 8 bytes.
"""

import errno
import json
import logging
import mmap
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from outrider.backends.backend import Origin
from outrider.errors import InputError
from outrider.machine import format_size
from outrider.system import move

if TYPE_CHECKING:
    from filelock import BaseFileLock

Bytes = NDArray[np.uint8]

FORMAT_VERSION = 3
_SUFFIX = ".packed"
_PARTIAL = ".partial"
_MAX_DESCRIPTION = 1 << 20
_SPARE_SHARE, _MOST_SPARE = 0.05, 2 << 30  # of the disk, which packing leaves free
# Writes of whole huge pages let the page cache hold the file in them, and so map it with fewer TLB entries.
_WRITE_SIZE = 8 << 20

_log = logging.getLogger("outrider")


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    model: str | None  # None if the file is damaged or unfinished
    precision: str | None


def directory() -> Path:
    if chosen := os.environ.get("OUTRIDER_CACHE"):
        return Path(chosen).expanduser()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "outrider"
    # Release 0.1.0 used that on every system.
    if sys.platform != "linux" and not os.environ.get("XDG_CACHE_HOME") and not usual.is_dir():
        from platformdirs import user_cache_path

        return user_cache_path("outrider", appauthor=False)
    return usual


def private_directory() -> Path:
    """For what comes from the user's text."""
    return directory() / "remembered"


def entries() -> list[Entry]:
    found = []
    for path in sorted([*directory().glob(f"*{_SUFFIX}"), *directory().glob(f"*{_SUFFIX}{_PARTIAL}")]):
        with suppress(OSError), path.open("rb") as file:
            described = _description(file)
            found.append(Entry(path, path.stat().st_size, described.get("model"), described.get("precision")))
    return found


def remove(entry: Entry) -> None:
    """Safe while the model runs: a mapping outlives its file's name, or on Windows keeps it from being removed."""
    try:
        entry.path.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_remove(error) from None


def cannot_remove(error: OSError) -> InputError:
    in_use = "Stop any outrider that is using it, or check" if sys.platform == "win32" else "Check"
    return InputError(f"Cannot remove {error.filename}: {error.strerror}. {in_use} the folder's permissions.")


def fetch(key: str, size: int, origin: Origin, precision: str, pack: Callable[[], Iterable[Bytes]]) -> Bytes:
    """The `size` bytes that `pack` yields, mapped from the cache if at all possible."""
    path = directory() / f"{key}-v{FORMAT_VERSION}{_SUFFIX}"
    if (data := _map(path, size)) is not None:
        return data
    try:
        _drop_stale()
        sources = {str(source): _state(source) for source in map(Path.resolve, origin.paths)}
        described = {"version": FORMAT_VERSION, "model": origin.name, "precision": precision, "sources": sources}
        _build(path, size, described, pack)
        reason = "the file does not read back"
    except OSError as error:
        reason = error.strerror or str(error)
    if (data := _map(path, size)) is not None:
        return data
    _log.warning(
        "Cannot keep packed weights in %s (%s), so every start will pack them again. "
        "Set OUTRIDER_CACHE to a writable folder with room, or make room with `outrider cache clear`.",
        path.parent,
        reason,
    )
    return in_memory(size, pack())


def in_memory(size: int, parts: Iterable[Bytes]) -> Bytes:
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)
    _advise_huge_pages(memory)
    for part in parts:
        memory.write(part.data)
    return np.frombuffer(memory, np.uint8)


def _map(path: Path, size: int) -> Bytes | None:
    try:
        with path.open("rb") as file:
            described = _description(file)
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    _advise_huge_pages(memory)
    # This also pages the weights in, which the first pass would otherwise have to do.
    return np.frombuffer(memory, np.uint8) if xxhash.xxh3_64_hexdigest(memory) == described.get("checksum") else None


def _advise_huge_pages(memory: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def _description(file: BinaryIO) -> dict[str, Any]:
    try:
        file.seek(-8, os.SEEK_END)
        length = min(int.from_bytes(file.read(8), "little"), _MAX_DESCRIPTION)
        file.seek(-8 - length, os.SEEK_END)
        described = json.loads(file.read(length))
    except (OSError, ValueError, RecursionError):
        return {}
    return described if isinstance(described, dict) else {}


def _drop_stale() -> None:
    """Remove what can never be used again. Lock in hand, an unfinished file is a dead process's."""
    for entry in entries():
        with suppress(OSError):
            if entry.path.suffix == _PARTIAL:
                with _lock(entry.path).acquire(blocking=False):
                    entry.path.unlink()
            elif _is_stale(entry.path):
                entry.path.unlink()


def _is_stale(path: Path) -> bool:
    """A file of a later version is another installation's, and one without a description may be too."""
    with path.open("rb") as file:
        described = _description(file)
    version, sources = described.get("version"), described.get("sources")
    if version != FORMAT_VERSION:
        return isinstance(version, int) and version < FORMAT_VERSION
    return isinstance(sources, dict) and any(_state(Path(name)) != state for name, state in sources.items())


def _state(source: Path) -> list[int] | None:
    try:
        status = source.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _require_room(folder: Path, size: int) -> None:
    disk = shutil.disk_usage(folder)
    if size + min(_SPARE_SHARE * disk.total, _MOST_SPARE) > disk.free:
        reason = f"they take {format_size(size)}, and the disk has only {format_size(disk.free)} free"
        raise OSError(errno.ENOSPC, reason)


def _build(path: Path, size: int, described: dict[str, Any], pack: Callable[[], Iterable[Bytes]]) -> None:
    # One name, under a lock: a second process waits instead of packing too, and a killed one's leavings are replaced.
    partial = path.with_name(path.name + _PARTIAL)
    with _lock(path):
        if _map(path, size) is not None:
            return
        path.unlink(missing_ok=True)
        try:
            _require_room(path.parent, size)
            with partial.open("wb") as file:
                if any(Path(source).is_relative_to(private_directory().resolve()) for source in described["sources"]):
                    partial.chmod(0o600)
                _write(file, described, pack())
            move(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _lock(path: Path) -> "BaseFileLock":
    """A lock's file cannot safely be removed, so keys that begin alike share one, which bounds their number."""
    from filelock import FileLock  # slow to import, and a start that finds its weights packed needs no lock

    folder = path.parent / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / path.name[:2])


def _write(file: BinaryIO, described: dict[str, Any], parts: Iterable[Bytes]) -> None:
    """No fsync: the checksum catches a file that a power cut left incomplete."""
    checksum = xxhash.xxh3_64()
    for block in _even_blocks(parts):
        checksum.update(block)
        file.write(block)
    description = json.dumps(described | {"checksum": checksum.hexdigest()}).encode()
    file.write(description + len(description).to_bytes(8, "little"))


def _even_blocks(parts: Iterable[Bytes]) -> Iterator[memoryview]:
    block, filled = np.empty(_WRITE_SIZE, np.uint8), 0
    for part in parts:
        while len(part):
            count = min(len(part), _WRITE_SIZE - filled)
            block[filled : filled + count], part = part[:count], part[count:]
            filled = (filled + count) % _WRITE_SIZE
            if filled == 0:
                yield block.data
    yield block[:filled].data
