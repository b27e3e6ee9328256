"""Puts an exported program and its tokenizer on the disk, whole or not at all."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from outrider.checkpoints.tokenizer_data import tokenizer_files
from outrider.errors import InputError
from outrider.pte.manifest import append_seal
from outrider.pte.tokenizer_folder import folder_beside
from outrider.system import move

_STAGING = ".outrider-export-"


def check_output(path: Path) -> None:
    if path.suffix != ".pte":
        raise InputError(f"--output is {path}, but a program is known by its ending. End the name with .pte.")
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):  # noqa: PTH112
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
    folder = folder_beside(path)
    if os.path.lexists(folder) and not _holds_only_a_tokenizer(folder):
        raise InputError(
            f"The tokenizer would replace {folder}, which holds something else. Move that, or choose another --output."
        )


def _holds_only_a_tokenizer(folder: Path) -> bool:
    if folder.is_symlink() or not folder.is_dir():
        return False
    return {path for path in folder.rglob("*") if not path.is_dir()} <= set(tokenizer_files(folder))


def write_output(path: Path, program: Callable[[BinaryIO], None], tokenizer: Mapping[str, bytes]) -> None:
    """Puts a program and its tokenizer in place whole, or leaves what was there."""
    try:
        _remove_abandoned(path.parent)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=path.parent) as name, FileLock(Path(name) / "lock"):
            staged = Path(name) / "program"
            with _durable(staged) as file:
                program(file)
                append_seal(file)
            for member, content in tokenizer.items():
                with _durable(folder_beside(staged) / member) as file:
                    file.write(content)
            check_output(path)  # again, as minutes have passed
            _swap_in(staged, path)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        mend = "Free some space" if full else "Check the name and the folder's permissions"
        raise InputError(f"Cannot write {path} ({error.strerror}). {mend}. Any earlier file is as it was.") from None


def _remove_abandoned(folder: Path) -> None:
    """What exports have left that were killed outright. One that holds a user's earlier tokenizer is spared."""
    for staged in folder.glob(f"{_STAGING}*/program"):
        with suppress(OSError):
            with FileLock(staged.with_name("lock"), blocking=False):  # Windows cannot remove it while it is held.
                is_spared = staged.with_name("earlier").exists()
            if not is_spared:
                shutil.rmtree(staged.parent)


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w+b") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _swap_in(staged: Path, path: Path) -> None:
    """The program moves last. Until it has, the earlier tokenizer can be put back."""
    new, folder, old = folder_beside(staged), folder_beside(path), staged.with_name("earlier")
    if not new.exists():
        move(staged, path)
        return
    try:
        if folder.exists():
            folder.rename(old)
        move(new, folder)
        move(staged, path)
    finally:
        if staged.exists():
            if not new.exists():
                folder.rename(new)
            if old.exists():
                old.rename(folder)
