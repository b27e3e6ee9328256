"""The files of `/save` and `/load`."""

import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from outrider.chat.protocol import Json
from outrider.errors import InputError
from outrider.system import move
from outrider.text.json_lines import parse_values, read_lines
from outrider.text.messages import check_messages, describe

_FORMAT = "outrider-chat"
_VERSION = 1
_READ = (_VERSION, str(_VERSION))
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def encoded(model: str, messages: Sequence[Json]) -> bytes:
    document = {"format": _FORMAT, "version": _VERSION, "model": model, "messages": messages}
    # Half a character becomes its JSON escape.
    return (json.dumps(document, ensure_ascii=False, indent=2) + "\n").encode(errors="backslashreplace")


def is_outgrown(path: Path, messages: Sequence[Json]) -> bool:
    """Whether the file is one of ours that holds only the start of these messages, so that replacing it loses none."""
    with suppress(OSError, ValueError, RecursionError):
        match json.loads(path.read_bytes()):
            case {"format": kind, "version": version, "model": _, "messages": list(older), **rest} if not rest:
                return (kind, version) == (_FORMAT, _VERSION) and older == messages[: len(older)]
    return False


def write(path: Path, data: bytes) -> None:
    """All or nothing. A new file is for its owner alone."""
    target = Path(os.path.realpath(path))  # A link stays one.
    try:
        with tempfile.TemporaryDirectory(prefix=".outrider-", dir=target.parent) as folder:
            (partial := Path(folder, "chat")).touch(0o600)
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            move(partial, target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def read(path: Path) -> list[Json]:
    """Ours, or OpenAI's messages: in a list, one a line, or under `messages` as in a request."""
    values = [value for _, _, value in parse_values(read_lines(path), str(path), _EXAMPLE)]
    if not values:
        raise InputError(f"{path} holds no messages. Name a file that /save wrote.")
    whole = [value for value in values if isinstance(value, dict) and "messages" in value]
    if whole and len(values) > 1:
        raise InputError(f"{path} holds more than one conversation. Put the one to load in a file of its own.")
    if whole and whole[0].get("format") == _FORMAT and (version := whole[0].get("version")) not in _READ:
        raise InputError(f"The version of {path} is {describe(version)}, but only {_VERSION} is read. Update outrider.")
    given = whole[0]["messages"] if whole else values
    if whole and whole[0].get("system") and isinstance(given, list):  # as in Anthropic's requests
        given = [{"role": "system", "content": whole[0]["system"]}, *given]
    try:
        messages = check_messages(given)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    # Checking gives the reasoning under two names.
    return [{key: value for key, value in message.items() if key != "reasoning"} for message in messages]
