"""What Windows does differently from Unix, where no library hides it."""

import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_SHARING_SECONDS = 2


def command_line(words: Iterable[str]) -> str:
    """For the user to paste into a shell."""
    if sys.platform == "win32":
        return " ".join(word if re.fullmatch(r"[\w.:/\\-]+", word) else f'"{word}"' for word in words)
    return shlex.join(words)


def at_fork(**handlers: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def move(source: Path, target: Path) -> None:
    """In one step, over any file of that name. Windows refuses while either is open, as virus scanners briefly do."""
    deadline = time.monotonic() + _SHARING_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    OWN_GROUP: dict[str, Any] = {"creationflags": 0x200}  # CREATE_NEW_PROCESS_GROUP

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE
    _seeking = threading.Lock()

    def read_at(descriptor: int, size: int, offset: int) -> bytes:
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, size)

    def is_readable(pipe: int, seconds: float) -> bool:
        handle, waiting = wintypes.HANDLE(msvcrt.get_osfhandle(pipe)), wintypes.DWORD()
        deadline = time.monotonic() + seconds
        # It fails once the other end is closed.
        while _kernel.PeekNamedPipe(handle, None, 0, None, ctypes.byref(waiting), None) and not waiting.value:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    @cache
    def _job() -> wintypes.HANDLE:
        """Its processes are killed when the last handle closes, which this one does only as this process ends."""
        job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        limits = (wintypes.DWORD * 36)(0, 0, 0, 0, 0x2000)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION: KILL_ON_JOB_CLOSE
        if not job or not _kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits)):
            raise ctypes.WinError(ctypes.get_last_error())
        return job

    def adopt(pid: int) -> None:
        process = wintypes.HANDLE(_kernel.OpenProcess(0x101, False, pid))  # PROCESS_SET_QUOTA and PROCESS_TERMINATE
        _kernel.AssignProcessToJobObject(_job(), process)  # which fails if it has ended already
        _kernel.CloseHandle(process)

    def children_seconds() -> float:
        counts = (ctypes.c_int64 * 6)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION: user and kernel time come first
        _kernel.QueryInformationJobObject(_job(), 1, counts, ctypes.sizeof(counts), None)
        return float(counts[0] + counts[1]) / 1e7

else:
    # For `Popen`. In a group of its own, a child gets none of the terminal's signals, such as Ctrl-C.
    OWN_GROUP: dict[str, Any] = {"process_group": 0}

    read_at = os.pread

    def is_readable(pipe: int, seconds: float) -> bool:
        """Whether something comes within that time, or the other end is closed."""
        import select

        return bool(select.select([pipe], [], [], seconds)[0])

    def adopt(pid: int) -> None:
        """On Windows, the child then ends when this process does, however that ends. Unix has other means."""

    def children_seconds() -> float:
        """The processor time of the children that were adopted and have been waited for."""
        times = os.times()
        return times.children_user + times.children_system


def set_suspended(pid: int, suspended: bool) -> None:
    """Takes effect at once. Windows counts suspensions, so two must never follow each other."""
    import psutil

    with suppress(psutil.Error):  # It has ended.
        processes = [process := psutil.Process(pid)]
        if sys.platform == "win32":  # where a virtual environment's python.exe only starts the real one
            processes += process.children(recursive=True)
        for each in processes:
            each.suspend() if suspended else each.resume()
