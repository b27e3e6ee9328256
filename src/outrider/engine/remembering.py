"""`--remember`: what an engine keeps on disk, and the key under which its prompts' pages are the very same bits."""

import hashlib
import logging
import os
import platform
import sys
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from outrider import _core
from outrider.backends.backend import RawStorage
from outrider.cache.disk import DiskPages, Writer
from outrider.cache.page_files import PageFolder, root
from outrider.cache.paged import PagedGroup
from outrider.cache.recurrent import RecurrentGroup
from outrider.cache.sequence import ModelCache
from outrider.checkpoints import Checkpoint
from outrider.checkpoints.quantized import SIDE_FILES
from outrider.drafters.protocol import Drafter
from outrider.drafters.recycle.drafter import RecycleDrafter
from outrider.drafters.recycle.journal import Journal
from outrider.drafters.traffic import Traffic
from outrider.engine.request import Request
from outrider.errors import InputError
from outrider.machine import parse_size, processor_name

_DEFAULT_LIMIT = "16GB"
_IMPORTED_AT = time.time_ns()

_log = logging.getLogger("outrider")


class Cached(NamedTuple):
    checkpoint: Checkpoint
    settings: object  # whatever else shapes its entries, as `repr` gives it
    cache: ModelCache


def prompt_limit() -> int:
    try:
        return parse_size(os.environ.get("OUTRIDER_PROMPT_CACHE_SIZE") or _DEFAULT_LIMIT)
    except InputError as error:
        raise InputError(f"OUTRIDER_PROMPT_CACHE_SIZE: {error}") from None


def remember_answer(traffic: Traffic, request: Request) -> None:
    if request.result and request.context.embeddings is None and not request.hidden:
        prompt = request.tokens[: request.prompt_length]
        traffic.add(prompt, request.result.token_ids, request.adapter, request.context.settings.temperature)


def remember_drafts(journal: Journal, drafter: Drafter, without_prompts: str = "", *, traffic: bool = False) -> None:
    """`without_prompts` says what rules the prompt cache out, if anything does, and `traffic` whether that is kept."""
    if isinstance(drafter, RecycleDrafter):
        drafter.remember(journal)
    if without_prompts and (traffic or drafter.recycles):
        _log.warning("--remember keeps no prompts %s, only what drafting learns.", without_prompts)
    elif without_prompts:
        _log.warning(
            "--remember has no effect: it keeps no prompts %s, and recycle does not run with these options.",
            without_prompts,
        )


def remember_prompts(models: Sequence[Cached]) -> Writer:
    """Put the disk behind the caches of a target and then of its drafter, whose key so covers the target's too."""
    writer, limit = Writer(), prompt_limit()
    if not limit:
        return writer
    try:
        identity = _build()
        for checkpoint, settings, model_cache in models:
            sides = [path.read_bytes() for path in map(checkpoint.side_file, SIDE_FILES) if path]
            identity = hashlib.sha256(identity + repr((checkpoint.fingerprint, sides, settings)).encode()).digest()
            _attach(model_cache, writer, PageFolder(checkpoint.name, identity, limit))
    except OSError as error:
        _log.warning(
            "--remember cannot keep prompts in %s (%s). Set OUTRIDER_CACHE to a writable folder of your own.",
            root(),
            error.strerror or error,
        )
    return writer


def _attach(model_cache: ModelCache, writer: Writer, folder: PageFolder) -> None:
    for number, group in enumerate(model_cache.groups):
        assert isinstance(group, PagedGroup | RecurrentGroup)
        storage = cast(RawStorage, group.storage)
        if isinstance(group, PagedGroup):
            group.pool.disk = DiskPages(writer, folder, number, storage)
        elif group.snapshots.size:
            group.snapshots.disk = DiskPages(writer, folder, number, storage, first=group.pool.size)


@cache
def _build() -> bytes:
    """A digest of all the code that computes a page or lays it out, so that no change to that needs a new version.

    The rotary tables come from NumPy and the system's maths library, which choose their code by processor.
    """
    from importlib.metadata import version  # as importing ml_dtypes takes longer than the rest of a start

    # Elsewhere `libc_ver` reads Python's own file, which cannot be opened if that is from the Microsoft Store.
    system = sys.platform == "linux" and platform.libc_ver(), platform.mac_ver()[0], platform.win32_ver()[1]
    libraries = np.__version__, version("ml-dtypes"), system, processor_name()
    digest, now = hashlib.sha256(repr(libraries).encode()), time.time_ns()
    for path in (Path(_core.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))):
        digest.update(path.read_bytes())
        if _IMPORTED_AT < path.stat().st_ctime_ns <= now:
            _log.warning("outrider has changed since this process began, so later runs will not find its prompts.")
            return os.urandom(32)
    return digest.digest()
