"""Reads text and JSON Lines however they were saved, and says on which line each value starts."""

import json
import re
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from outrider.checkpoints.config import MAX_DEPTH, is_too_deep
from outrider.errors import InputError

MAX_BYTES = 256 * 2**20

# What stands between values. Joining files leaves byte-order marks there, and on Windows a Ctrl-Z at the end.
_TOKEN = re.compile(r"[^\s,\ufeff\x1a]")
_EXAMPLE = '{"prompt": "Hello"}'
_BINARY = "this is binary data, not text. Give a text file, unpacked if it is compressed."


def source_name(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def read_text(path: Path, most: int | None = None) -> str:
    """A whole file in UTF-8, -16 or -32, with its line ends as they are. `-` is standard input."""
    data = _read_bytes(path, most or MAX_BYTES)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Legacy encodings cannot be told apart, and a wrong guess would silently change the text.
        line = len((error.object[: error.start].decode(error.encoding) + ".").encode().splitlines())
        is_binary = error.encoding == "utf-8" and b"\0" in data
        cause = _BINARY if is_binary else f"this is not valid {error.encoding.upper()} text. Save the file as UTF-8."
        raise InputError(f"{source_name(path)}, line {line}: {cause}") from None


def read_lines(path: Path) -> str:
    """A file of records, with plain line ends. JSON allows no raw CR inside a string, so no value changes."""
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise InputError(f"{source_name(path)}, line {line}: {_BINARY}")
    return text


def parse_values(text: str, name: str, example: str = _EXAMPLE) -> Iterator[tuple[int, str, Any]]:
    """Yield each value's line number, its place in words, and the value.

    A value may span lines, and the whole text may be one array.
    """
    first = _TOKEN.search(text)
    in_array = first is not None and first[0] == "["
    line, start, end = 1, 0, first.end() if first and in_array else 0
    for item in count(1):
        if not (token := _TOKEN.search(text, end)):
            break
        line, start = line + text.count("\n", start, token.start()), token.start()
        if in_array and token[0] == "]":
            if more := _TOKEN.search(text, token.end()):
                line += text.count("\n", start, more.start())
                raise InputError(
                    f"{name}, line {line}: there is more after the array. Write one array, or one object a line."
                )
            return
        try:
            value, end = _decode_value(text, start, line, example)
        except InputError as error:
            raise InputError(f"{name}, line {line}: {error}") from None
        yield line, f"{name}, line {line}{f' (item {item})' if in_array else ''}", value
    if in_array:
        raise InputError(f"{name}, line {line}: the file ends inside its array. Check that it is whole, and add ].")


def _decode_value(text: str, start: int, line: int, example: str) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
        if is_too_deep(value):
            raise RecursionError
    except json.JSONDecodeError as error:
        where = "" if error.lineno == line else f"line {error.lineno}, "
        raise InputError(
            f"not valid JSON ({error.msg.removesuffix(' at')} at {where}column {error.colno}). "
            f"Write one object a line, such as {example}."
        ) from None
    except RecursionError:
        raise InputError(f"nested more than {MAX_DEPTH} levels deep. Flatten it.") from None
    except InputError:
        raise
    except ValueError:
        raise InputError("a number has thousands of digits. Shorten or quote it.") from None
    return value, end


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value is not values[key] and value != values[key]:
                raise InputError(f"the key {key[:40]!r} appears twice, with different values. Keep one.")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_unambiguous)


def _read_bytes(path: Path, most: int) -> bytes:
    name = source_name(path)
    too_large = InputError(f"{name} is larger than the limit of {most // 2**20} MiB. Give less at a time.")
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(most + 1) if sys.stdin else b""
        elif path.is_dir():  # Windows would only say that access is denied.
            raise IsADirectoryError
        elif path.stat().st_size > most:
            raise too_large
        else:
            with path.open("rb") as file:  # which may be a pipe, with no size
                data = file.read(most + 1)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name a file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path and its permissions.") from None
    if len(data) > most:
        raise too_large
    return data
