"""How a command ends on a signal."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_GRACE_SECONDS = 0.5
_SHOW_CURSOR = b"\x1b[?25h\n"  # a progress bar hides it
if sys.platform == "win32":
    _HANG_UP = signal.SIGBREAK
else:
    _HANG_UP = signal.SIGHUP


@contextmanager
def exit_promptly_on_interrupt() -> Iterator[None]:
    """Python raises KeyboardInterrupt only between a pass's ops, and on a large model a few of those take seconds.

    If the block has not been left soon after the signal, the process ends at once. So it must need no cleaning up.
    """
    reader, writer = socket.socketpair()  # Windows wakes no pipe.
    left = threading.Event()

    def watch() -> None:
        with reader:
            while number := reader.recv(1):
                if number[0] == signal.SIGINT and not left.wait(_GRACE_SECONDS):
                    if os.isatty(2):
                        os.write(2, _SHOW_CURSOR)
                    os._exit(130)

    with suppress(RuntimeError):  # With no thread to spare, Ctrl-C is only slower.
        threading.Thread(target=watch, daemon=True).start()
    writer.setblocking(False)
    previous = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        left.set()
        signal.set_wakeup_fd(previous)
        writer.close()


@contextmanager
def deferring_interrupt() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether Ctrl-C was pressed. Only a second press raises KeyboardInterrupt.

    An exception in the middle of a pass empties the prefix cache, so a whole conversation would be read again.
    """
    previous = signal.signal(signal.SIGINT, lambda number, frame: signal.signal(number, signal.default_int_handler))
    try:
        yield lambda: signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def cleaning_up_on_termination() -> Iterator[None]:
    """`kill` and a closed terminal end the block by an exception, as Ctrl-C does, so that it removes its files."""
    numbers = [number for number in (signal.SIGTERM, _HANG_UP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
