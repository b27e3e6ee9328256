"""What `auto` remembers between runs: the drafters that the user trained, and the downloads that failed.

Each record is a file of its own, so processes need no lock. They hold names, paths and sizes, and never any text.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from outrider.backends.native import packed_cache
from outrider.checkpoints import Checkpoint, Config
from outrider.checkpoints.names import existing_path, named_on_hub, names_of
from outrider.errors import InputError
from outrider.system import move

FORMAT_VERSION = 1

_RETRY_SECONDS = 24 * 3600
_SHAPE_KEYS = ("hidden_size", "num_hidden_layers", "vocab_size")
# Only a name with a size in it stands for one model. Many folders are called `model` or `final`.
_TELLING_NAME = re.compile(r"\d[bm](?![a-z])")


def record_trained(drafter: Path, target: Checkpoint, adapter: str | None = None) -> None:
    """Raises OSError if the record cannot be written."""
    folder = str(drafter.resolve())
    record = {
        "version": FORMAT_VERSION,
        "drafter": folder,
        "target": _identity(target),
        "names": sorted(_telling_names(target)),
        "shape": _shape(target),
        "adapter": adapter and _adapter_identity(adapter),
        "time": time.time(),
    }
    path = _path(folder, ".json")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(record, indent=1))
    move(partial, path)


def trained_for(target: Checkpoint, adapters: Sequence[str] = (), since: float = 0) -> list[str]:
    """Their folders, which may be gone: those for an adapter in use, then for this very copy, the newest first."""
    found = []
    with suppress(OSError):
        for path in _folder().glob("*.json"):
            with suppress(InputError):  # a damaged record
                record = Config.read(path)
                if record.integer("version") != FORMAT_VERSION or list(record.integers("shape")) != _shape(target):
                    continue
                is_same, adapter = record.text("target") == _identity(target), record.text("adapter", None)
                is_copy = not _telling_names(target).isdisjoint(record.texts("names"))
                if (is_same or is_copy) and adapter in (None, *map(_adapter_identity, adapters)):
                    found.append((adapter is not None, is_same, record.number("time"), record.text("drafter")))
    return [folder for *_, made_at, folder in sorted(found, reverse=True) if made_at >= since]


def key_of(target: Checkpoint, adapters: Sequence[str]) -> str:
    """Stands for a model with these adapters, however they are named and whatever the precision."""
    return repr((_identity(target), _shape(target), list(map(_adapter_identity, adapters))))


def note_failure(target: Checkpoint) -> None:
    with suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        _failure(target).touch()


def forget_failure(target: Checkpoint) -> None:
    with suppress(OSError):
        _failure(target).unlink()


def asked_lately(target: Checkpoint) -> bool:
    """Whether the hub was asked in vain for this model's drafter."""
    with suppress(OSError):
        return abs(time.time() - _failure(target).stat().st_mtime) < _RETRY_SECONDS
    return False


def _identity(target: Checkpoint) -> str:
    if target.local_path:
        return str(target.local_path.resolve())
    return (parsed.repo if (parsed := named_on_hub(target)) else target.name).lower()


def _adapter_identity(name: str) -> str:
    return str(path.resolve()) if (path := existing_path(name)) else name


def _telling_names(target: Checkpoint) -> set[str]:
    return set(filter(_TELLING_NAME.search, names_of(target)))


def _shape(target: Checkpoint) -> list[int]:
    return [target.text_config.integer(key, 0) for key in _SHAPE_KEYS]


def _folder() -> Path:
    return packed_cache.directory() / "drafters"


def _failure(target: Checkpoint) -> Path:
    return _path(_identity(target), f"-v{FORMAT_VERSION}.failed")


def _path(key: str, suffix: str) -> Path:
    return _folder() / (hashlib.sha256(os.fsencode(key)).hexdigest()[:32] + suffix)
