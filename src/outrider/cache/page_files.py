"""The files of the prompt cache: one for each page or snapshot, in a folder for each model as it was set up.

A file is the page's bytes, then a mark, the format's version and a checksum. That covers the file's name and its
folder's too, so a page passes for no other prompt's or model's. Its time of modification is when it was last used.
Readers take no lock. Writers take turns under one, with which they keep a tally of the bytes in all the folders.
"""

import functools
import hashlib
import os
import re
import shutil
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from outrider.backends.backend import Bytes
from outrider.backends.native.packed_cache import directory
from outrider.system import move

_VERSION = 1
_MARK = b"\xffprompt\xfe"
_TRAILER = struct.Struct("<8sI16s")
_TALLY = struct.Struct("<qq")  # the bytes in use, and their complement
_FOLDER_NAME, _PAGE_NAME = re.compile(r"[0-9a-f]{32}"), re.compile(r"[0-9a-f]{32}-\d+\.page")
_TITLE, _PARTIAL, _USED, _LOCK = "model", "partial", "used", "lock"
_BLOCK = 4096  # the least that a file takes
_SPARE_SHARE, _MOST_SPARE = 0.1, 8 << 30  # of the disk, which is left free: more than packing weights needs
_AFTER_EVICTION = 0.9  # of the room, since finding the oldest files takes a look at all
_LOCK_SECONDS = 5
_CLOCK_SLACK = 60 * 10**9


class Page(NamedTuple):
    used_at: int
    size: int
    path: str


def root() -> Path:
    return directory() / "remembered-prompts"


def models() -> Iterator[tuple[str | None, list[Page]]]:
    """For each folder that can be read, its model's name if that can too, and its pages."""
    with suppress(OSError):
        for folder in _folders(root()):
            name = None
            with suppress(OSError), (folder / _TITLE).open("rb") as file:
                name = file.read(_BLOCK).decode(errors="replace")
            yield name, list(_pages(folder))


def clear() -> None:
    """Safe while models run. Files that are not ours stay, and so does the lock's, which someone may hold."""
    if not root().is_dir():
        return
    for folder in _folders(root()):
        for page in _pages(folder):
            Path(page.path).unlink(missing_ok=True)
        _remove_if_empty(folder)
    for name in (_PARTIAL, _USED):
        (root() / name).unlink(missing_ok=True)


def name_of(key: bytes, group: int) -> str:
    return f"{key.hex()}-{group}.page"


class PageFolder:
    """The pages of one model. `identity` is all that decides their bits, besides the keys."""

    def __init__(self, model: str, identity: bytes, limit: int) -> None:
        from filelock import FileLock  # slow to import, which the first page should not have to wait for

        self.root = root().absolute()
        self._lock = functools.partial(FileLock, self.root / _LOCK, mode=0o600)  # none may cross a fork
        self._name = hashlib.blake2b(identity, digest_size=16, salt=bytes([_VERSION])).hexdigest()
        self._prefix = f"{self.root / self._name}{os.sep}"  # A long prompt asks after thousands of paths.
        self._model = model
        self._limit = limit
        self._make_root()

    def used_at(self, name: str, size: int) -> int | None:
        """None unless there is such a file, with room for a page of that size."""
        try:
            status = os.lstat(self._prefix + name)
        except OSError:
            return None
        return _last_use(status) if stat.S_ISREG(status.st_mode) and status.st_size == size + _TRAILER.size else None

    def renew(self, name: str, used_at: int) -> None:
        with suppress(OSError):
            os.utime(self._prefix + name, ns=(used_at, used_at))

    def read(self, name: str, page: Bytes) -> bool:
        """Whether the page is now what was written. If not, it holds anything."""
        path = Path(self._prefix + name)
        with suppress(OSError):
            with path.open("rb") as file:
                if file.readinto(page.data) == len(page) and file.read(_TRAILER.size + 1) == self._trailer(name, page):
                    return True
            path.unlink()
        return False

    def write(self, name: str, page: Bytes, used_at: int) -> bool:
        """False if there is no room but that of pages used later. No fsync: the checksum catches a power cut."""
        path, partial = Path(self._prefix + name), self.root / _PARTIAL
        self._make_root()
        with self._lock().acquire(_LOCK_SECONDS, poll_interval=0.005):
            partial.unlink(missing_ok=True)  # a killed process's
            used = self._read_tally()
            with suppress(FileNotFoundError):  # It may be damaged, and the new one is not.
                old = path.lstat()
                path.unlink()
                used, used_at = max(used - _on_disk(old.st_size), 0), max(used_at, _last_use(old))
            size = _on_disk(len(page) + _TRAILER.size)
            if used + size > self._room(used):
                used = self._evict(size, used_at)
            fits = used + size <= self._room(used)
            self._write_tally(used + size * fits)  # first, so that a kill leaves it too high, and never too low
            if not fits:
                return False
            try:
                self._make_folder()
                with open(partial, "xb", opener=_private) as file:
                    file.write(page.data)
                    file.write(self._trailer(name, page))
                os.utime(partial, ns=(used_at, used_at))
                move(partial, path)
            finally:
                partial.unlink(missing_ok=True)
        return True

    def _trailer(self, name: str, page: Bytes) -> bytes:
        checksum = xxhash.xxh3_128(f"{self._name}/{name}".encode())
        checksum.update(page.data)
        return _TRAILER.pack(_MARK, _VERSION, checksum.digest())

    def _make_root(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.root.chmod(0o700)  # which fails if it is another user's

    def _make_folder(self) -> None:
        if not (title := Path(self._prefix + _TITLE)).exists():
            title.parent.mkdir(mode=0o700, exist_ok=True)
            with open(title, "wb", opener=_private) as file:
                file.write(self._model.encode(errors="replace"))

    def _room(self, used: int) -> int:
        disk = shutil.disk_usage(self.root)
        return min(self._limit, used + disk.free - min(int(_SPARE_SHARE * disk.total), _MOST_SPARE))

    def _evict(self, size: int, used_at: int) -> int:
        """Make room for a page, out of those that were used before it. Returns the bytes that are left."""
        pages = sorted(_all_pages(self.root))
        used, later = sum(page.size for page in pages), sum(page.size for page in pages if page.used_at >= used_at)
        room = self._room(used)
        most = max(int(_AFTER_EVICTION * room) - size, later) if later + size <= room else room
        for page in pages:
            if used <= most:
                break
            with suppress(OSError):
                Path(page.path).unlink(missing_ok=True)
                used -= page.size
        for folder in _folders(self.root):
            _remove_if_empty(folder)
        return used

    def _read_tally(self) -> int:
        with suppress(OSError, struct.error), (self.root / _USED).open("rb") as file:
            used, complement = _TALLY.unpack(file.read(_TALLY.size))
            if used == ~complement:
                return int(used)
        return sum(page.size for page in _all_pages(self.root))

    def _write_tally(self, used: int) -> None:
        # In place: a file that is truncated or replaced makes some file systems wait for the disk.
        with open(self.root / _USED, "wb", opener=lambda path, flags: _private(path, flags & ~os.O_TRUNC)) as file:
            file.write(_TALLY.pack(used, ~used))


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _last_use(status: os.stat_result) -> int:
    """A time in the future, as after the clock was put back, would keep a page for ever."""
    return status.st_mtime_ns if status.st_mtime_ns < time.time_ns() + _CLOCK_SLACK else 0


def _named(folder: Path, pattern: re.Pattern[str]) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        yield from (entry for entry in entries if pattern.fullmatch(entry.name))


def _folders(root: Path) -> list[Path]:
    return sorted(Path(entry) for entry in _named(root, _FOLDER_NAME) if entry.is_dir(follow_symlinks=False))


def _pages(folder: Path) -> Iterator[Page]:
    for entry in _named(folder, _PAGE_NAME):
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR((status := entry.stat(follow_symlinks=False)).st_mode):
                yield Page(_last_use(status), _on_disk(status.st_size), entry.path)


def _all_pages(root: Path) -> Iterator[Page]:
    return (page for folder in _folders(root) for page in _pages(folder))


def _remove_if_empty(folder: Path) -> None:
    if next(_pages(folder), None) is None:
        with suppress(OSError):
            (folder / _TITLE).unlink(missing_ok=True)
            folder.rmdir()
