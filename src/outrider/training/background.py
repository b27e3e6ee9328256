"""The process in which an idle server learns. The server suspends it whenever there is other work.

It reads its job from a line of standard input, and ends when that closes. Its last line says what came of the job.
"""

import ctypes
import io
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

_TICK, _GAP = 0.05, 0.5  # seconds
_PR_SET_PDEATHSIG = 1


class RunningClock:
    """Counts only the time for which this process is not suspended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds, self._read_at = 0.0, time.monotonic()
        threading.Thread(target=self._tick, daemon=True).start()

    def __call__(self) -> float:
        with self._lock:
            before, self._read_at = self._read_at, time.monotonic()
            if self._read_at - before < _GAP:
                self._seconds += self._read_at - before
            return self._seconds

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK)
            self()


def _give_way() -> None:
    """To every other program: for the processor, and when memory runs out."""
    if sys.platform == "win32":
        psutil.Process().nice(psutil.IDLE_PRIORITY_CLASS)
    else:
        os.nice(19)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _end_with_the_server() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def main() -> None:
    if sys.platform == "linux":  # While it is suspended, it would not notice its input closing.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # as the server reads it, whatever the locale
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    _give_way()
    job = json.loads(sys.stdin.readline())
    # Windows ends it by other means, and there a pending read of standard input can block the loading of a library.
    if sys.platform != "win32":
        threading.Thread(target=_end_with_the_server, daemon=True).start()
    # Only now, since the threads that libraries start take their priority from this one.
    from outrider.checkpoints.hub import go_offline
    from outrider.engine.config import EngineConfig
    from outrider.errors import InputError
    from outrider.training.learning import learn

    go_offline()
    try:
        print(learn(EngineConfig(**job["config"]), job["minutes"], lambda text: None, RunningClock()))
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
