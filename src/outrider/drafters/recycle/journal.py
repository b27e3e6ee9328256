"""What `--remember` keeps of `recycle`: for each model, a file of the rows and answers that it has learned from.

A file is a line of JSON, then records, which are only ever appended: a mark, two sizes, a checksum, the lessons (see
csrc/recycle_evidence.h) and an answer's tokens, all little-endian. Reading skips whatever fails its checksum, so a kill
costs at most the record that was being written. Processes add to one file, and none overwrites what another learned.

A journal of another kind has two other parts in each record.
"""

import json
import logging
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from outrider.backends.native.packed_cache import private_directory
from outrider.system import move

_VERSION = 1
_MARK = b"\xffrecycl\xfe"
_HEADER = struct.Struct("<8sIIQ")
_MOST_BYTES = 24 << 20  # past which the older half goes. All of it is read at every start.
_LOCK_SECONDS = 2

_unwritable: set[Path] = set()  # folders, each of which gets one warning


def journals(kind: str = "recycle") -> dict[Path, str | None]:
    """Each file, with its model's name if that can be read."""
    found: dict[Path, str | None] = dict.fromkeys(
        sorted([*private_directory().glob(f"*.{kind}"), *private_directory().glob("*.partial")])
    )
    for path in found:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError), path.open("rb") as file:
            found[path] = str(json.loads(file.readline(1 << 16))["model"])
    return found


class Journal:
    def __init__(self, model: str, key: str, kind: str = "recycle") -> None:
        self._path = private_directory() / f"{xxhash.xxh3_128_hexdigest(os.fsencode(key))}-v{_VERSION}.{kind}"
        self._title = json.dumps({"version": _VERSION, "model": model}).encode() + b"\n"

    def state(self) -> tuple[int, int] | None:
        """It changes with the file."""
        with suppress(OSError):
            status = self._path.stat()
            return status.st_size, status.st_mtime_ns
        return None

    def read(self) -> list[tuple[bytes, bytes]]:
        """Each record's lessons and answer, the oldest first."""
        try:
            return list(_records(self._tail(_MOST_BYTES)))
        except OSError:
            return []

    def append(self, lessons: bytes, answer: bytes) -> None:
        from filelock import FileLock

        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self._path.with_suffix(".lock"), timeout=_LOCK_SECONDS, mode=0o600):
                with open(self._path, "ab", opener=_private) as file:
                    file.write((b"" if file.tell() else self._title) + _record(lessons, answer))
                if self._path.stat().st_size > _MOST_BYTES:
                    self._drop_older_half()
        except OSError as error:
            if self._path.parent not in _unwritable:
                logging.getLogger("outrider").warning(
                    "--remember cannot write to %s (%s). Set OUTRIDER_CACHE to a writable folder with room.",
                    self._path.parent,
                    error.strerror or error,
                )
            _unwritable.add(self._path.parent)

    def _tail(self, size: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read()

    def _drop_older_half(self) -> None:
        partial = self._path.with_suffix(".partial")
        with open(partial, "wb", opener=_private) as file:
            file.write(self._title)
            file.writelines(_record(*record) for record in _records(self._tail(_MOST_BYTES // 2)))
        move(partial, self._path)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _record(lessons: bytes, answer: bytes) -> bytes:
    body = lessons + answer
    return _HEADER.pack(_MARK, len(lessons), len(body), xxhash.xxh3_64_intdigest(body, len(lessons))) + body


def _records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = 0
    while 0 <= (start := data.find(_MARK, end)) <= len(data) - _HEADER.size:
        _, split, size, checksum = _HEADER.unpack_from(data, start)
        body = data[start + _HEADER.size : start + _HEADER.size + size]
        if xxhash.xxh3_64_intdigest(body, split) == checksum:
            yield body[:split], body[split:]
            end = start + _HEADER.size + size
        else:
            end = start + 1
