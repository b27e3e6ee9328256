"""What the commands write on the standard streams."""

import errno
import io
import logging
import os
import sys
import time
from typing import TYPE_CHECKING

from outrider.engine.results import Piece, Result
from outrider.system import command_line
from outrider.text.terminal import counted, printable

if TYPE_CHECKING:  # Every command imports this file, and `--help` should not wait for the engine.
    from outrider.engine.driver import Driver


def prepare_streams() -> None:
    """Make writing safe in any encoding or to a closed stream, and show the package's warnings."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    if sys.platform == "win32":
        _prepare_on_windows()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("outrider").addHandler(_WARNINGS)


if sys.platform == "win32":

    def _prepare_on_windows() -> None:
        """A pipe or file would get a legacy code page and other line ends, and an old console no colours."""
        import colorama

        colorama.just_fix_windows_console()
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
                encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
                stream.reconfigure(encoding=encoding, errors=stream.errors, newline="\n")


def note(message: str) -> None:
    """Write a line on standard error. Messages quote files and arguments, so they are never trusted."""
    print(printable(message), file=sys.stderr, flush=True)


def write(text: str) -> None:
    """Flushed at once, so that nothing is lost if the process is stopped."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # its word for a closed pipe
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
        raise


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "" if hasattr(record, "notice") else f"{record.levelname.capitalize()}: "
        note(label + record.getMessage())


_WARNINGS = _Warnings(logging.WARNING)


class TextPrinter:
    """Streams an answer's text or, with `as_ids`, its token ids."""

    def __init__(self, *, show_drafts: bool, as_ids: bool = False) -> None:
        self._terminal = sys.stdout.isatty()
        coloured = self._terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._marking = "{}" if not show_drafts else "\x1b[32m{}\x1b[0m" if coloured else "[{}]"
        self._as_ids = as_ids
        self._line_open = False

    def print(self, piece: Piece) -> None:
        text = str(piece.token_id) if self._as_ids else piece.text
        if text:
            text = printable(text) if self._terminal else text
            text = self._marking.format(text) if piece.drafted else text
            gap = " " if self._as_ids and self._line_open else ""
            self._line_open = True
            write(gap + text)
        if piece.result:
            self._line_open = False
            write("\n")

    def close(self) -> None:
        """End the line of an answer that was cut short."""
        if self._line_open:
            self._line_open = False
            write("\n")


class Summary:
    """The line that follows the answers."""

    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self._started = time.perf_counter()
        self._answers = self._tokens = self._rounds = 0
        self._decode_seconds = 0.0

    def add(self, result: Result) -> None:
        self._answers += 1
        self._tokens += len(result.token_ids)
        self._rounds += result.stats.rounds
        self._decode_seconds += result.stats.decode_seconds

    def __str__(self) -> str:
        parts = [counted(self._tokens, "token")]
        if self._answers > 1:
            parts[0] += f" in {self._answers} answers and {time.perf_counter() - self._started:.1f} s"
        if self._rounds:
            decoded = self._tokens - self._answers  # the first token of each comes from its prefill
            each = " a request" if self._answers > 1 and self._driver.config.concurrency > 1 else ""
            parts += [f"{decoded / self._decode_seconds:.1f} tokens/s{each}", f"{decoded / self._rounds:.2f} a round"]
        return ", ".join([*parts, self._driver.precision, f"drafter {self._driver.drafter_name}"])


def hint_at_a_better_drafter(driver: "Driver") -> None:
    """Say how to get a better one than `auto` found."""
    from outrider.drafters.registry import published_for

    if driver.config.drafter != "auto" or driver.config.draft_tokens == 0:
        return
    if rows := published_for(driver.name):
        advice = f"try --drafter {rows[0].drafter} ({rows[0].kind}; published for this model, untested here)"
    else:
        advice = f"train a drafter: outrider train --model {command_line([driver.name])} --output DIR"
    note(f"Drafting without a trained drafter. For more speed, {advice}")
