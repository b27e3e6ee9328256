"""The file of `generate --output`, which is also all that a stopped batch needs in order to go on.

Each line starts with a fingerprint: the format's version, and digests of the line that it answers and of the options.
Answers are only ever appended. If that leaves the file out of order, because lines were missing from its middle, a
sorted copy replaces it at the end.
"""

import json
import os
import re
import shutil
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from outrider.errors import InputError
from outrider.system import move
from outrider.text.prompts import PromptLine

_VERSION = 1
_OPENING = b'{"fingerprint": "'
_FINGERPRINT = re.compile(r"(\d+)-([0-9a-f]{16})-([0-9a-f]{8})")
_ELSEWHERE = "give another --output"


def _digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(value).encode())


def _line_digest(line: PromptLine) -> int:
    """Of what the user wrote, not of its tokens: many templates write today's date."""
    return _digest([line.echo, line.prompt, line.max_tokens, sorted(line.params.items())])


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Two runs on one file would each answer what is missing."""
    from filelock import FileLock, Timeout

    try:
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise InputError(f"--output needs an ordinary file, which {path} is not. For a pipe, use --json.")
        if not (folder := (real := Path(os.path.realpath(path))).parent).is_dir():
            raise InputError(f"The folder {folder} does not exist. Create it, or {_ELSEWHERE}.")
        lock = FileLock(real.with_name(f".{real.name}.lock"), timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing {path}. Wait for it to end, or {_ELSEWHERE}.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the path and its permissions.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


class AnswersFile:
    """Reading it changes nothing. Hold `locked` for as long as it is in use."""

    def __init__(self, path: Path, lines: Iterable[PromptLine], options: object) -> None:
        self.path = path
        self._options = f"{_digest(options) >> 32:08x}"
        self._asked = np.fromiter(map(_line_digest, lines), np.uint64)
        self._offsets = np.full(len(self._asked), -1)  # of each prompt's line in the file
        self._end = 0  # of the last whole line
        self._has_failures = False  # of an earlier run, which are tried again
        try:
            with path.open("rb") as file:
                self._read(file)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
        self.missing: NDArray[np.bool_] = self._offsets < 0

    def _read(self, file: BinaryIO) -> None:
        digests, offsets, numbers = array("Q"), array("q"), array("q")
        for number, offset, digest, failed in self._entries(file):
            self._has_failures |= failed
            if not failed:
                digests.append(digest)
                offsets.append(offset)
                numbers.append(number)
        places = _places(np.array(digests), self._asked)
        if len(strays := np.flatnonzero(places < 0)):
            raise InputError(
                f"{self.path}, line {numbers[strays[0]]}, answers a prompt that has since been changed or removed"
                f"{f' (as do {len(strays) - 1} more)' if len(strays) > 1 else ''}. "
                f"Restore the prompts, delete such answers, or {_ELSEWHERE}."
            )
        self._offsets[places] = offsets

    def _entries(self, file: BinaryIO) -> Iterator[tuple[int, int, int, bool]]:
        """Each whole line's number and offset, the digest of its prompt, and whether that failed."""
        number = 0
        while data := file.readline(256):  # A stranger's line may be gigabytes long.
            number += 1
            if not data.endswith(b"\n") and (b'"fingerprint"' in data or _is_torn(data, number)):
                data += file.readline()
            if data.strip():
                try:
                    entry = json.loads(data)
                    found = _FINGERPRINT.fullmatch(entry["fingerprint"])
                except (ValueError, LookupError, TypeError, RecursionError):
                    found = None
                if not found and _is_torn(data, number) and not file.read(1):
                    return
                yield number, self._end, self._checked(found, number), "error" in entry
            self._end += len(data)

    def _checked(self, found: re.Match[str] | None, number: int) -> int:
        if not found:
            mend = "Delete that line" if number > 1 else "It is left as it is. Remove it"
            raise InputError(f"{self.path}, line {number}, is not an answer from --output. {mend}, or {_ELSEWHERE}.")
        if int(found[1]) != _VERSION:
            raise InputError(f"{self.path} was written by a later outrider. Upgrade, or {_ELSEWHERE}.")
        if found[3] != self._options:
            raise InputError(
                f"{self.path}, line {number}, was answered with another model, precision, schema or sampling options. "
                f"Repeat the command as it was, or {_ELSEWHERE}."
            )
        return int(found[2], 16)

    def begin(self) -> None:
        """Drop a torn last line, and so find out whether the file can be written."""
        with self._writing(), self.path.open("a+b") as file:
            if file.tell() > self._end:
                file.truncate(self._end)
            file.seek(max(self._end - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                self._end += file.write(b"\n")

    def append(self, index: int, fields: Mapping[str, Any]) -> None:
        """The line for the prompt at that index."""
        fingerprint = f"{_VERSION}-{self._asked[index]:016x}-{self._options}"
        data = json.dumps({"fingerprint": fingerprint, **fields}).encode() + b"\n"
        with self._writing(), self.path.open("ab") as file:
            if file.tell() != self._end:
                raise InputError(f"{self.path} was changed or moved during the run. Repeat the command to go on.")
            file.write(data)
        self._offsets[index] = self._end
        self._end += len(data)

    def finish(self) -> None:
        """Once every prompt has its line."""
        with self._writing(), self.path.open("r+b") as file:
            if not self._has_failures and (np.diff(self._offsets) > 0).all():
                os.fsync(file.fileno())
                return
        real = self.path.resolve()
        partial = real.with_name(f".{real.name}.partial")
        try:
            with self._writing():
                with real.open("rb") as file, partial.open("wb") as copy:
                    shutil.copymode(real, partial)
                    for offset in self._offsets:
                        file.seek(offset)
                        copy.write(file.readline().removeprefix(b"\xef\xbb\xbf"))
                    copy.flush()
                    os.fsync(copy.fileno())
                move(partial, real)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"Cannot write {self.path}: {error.strerror}. Its answers are kept; repeat the command to go on."
            ) from None


def _is_torn(data: bytes, number: int) -> bool:
    """Whether it is the start of one of our lines. A power cut can leave zeros in place of the rest."""
    start = data.rstrip(b"\0")[: len(_OPENING)]
    return not data.endswith(b"\n") and _OPENING.startswith(start) and (bool(start) or number > 1)


def _places(answered: NDArray[np.uint64], asked: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Where each digest stands among those asked, or -1. The nth of equal ones goes with the nth."""
    by_answer, by_prompt = np.argsort(answered, kind="stable"), np.argsort(asked, kind="stable")
    answers, prompts = answered[by_answer], asked[by_prompt]
    at = np.searchsorted(prompts, answers) + np.arange(len(answers)) - np.searchsorted(answers, answers)
    places = np.empty_like(at)
    places[by_answer] = np.where(at < np.searchsorted(prompts, answers, "right"), by_prompt.take(at, mode="clip"), -1)
    return places
