"""`outrider cache`."""

import shutil
from collections import Counter
from contextlib import suppress

from outrider.backends.native import packed_cache
from outrider.backends.native.packed_cache import Entry, private_directory
from outrider.cache import page_files
from outrider.cli.output import write
from outrider.drafters import traffic
from outrider.drafters.learned import LEARNED, shelves
from outrider.drafters.recycle.journal import journals
from outrider.drafters.recycle.seed import cached_seeds
from outrider.machine import format_size
from outrider.text.terminal import counted, one_line

_TEXT = ("remembered", "traffic")  # These go first, so that they go even if a file that is in use cannot.


def list_cache() -> None:
    """Show the packed weights on disk, and what --remember has kept."""
    entries, (folders, files) = _entries(), _folders()
    for entry in (*entries, *folders):
        model = entry.model or f"{entry.path.name} (unfinished or damaged)"
        _say(f"{format_size(entry.size):>9}  {entry.precision or '?'!s:<10} {model}")
    _say(f"{_total(entries, folders, files)} in {packed_cache.directory()}")


def clear_cache() -> None:
    """Remove what --remember has kept, and the packed weights, which are made again when needed. Downloads are kept."""
    entries, (folders, files) = _entries(), _folders()
    for entry in entries:
        if entry.precision in _TEXT:
            packed_cache.remove(entry)
    try:
        for shelf in shelves():
            shutil.rmtree(shelf)
        page_files.clear()
    except OSError as error:
        raise packed_cache.cannot_remove(error) from None
    for entry in entries:
        if entry.precision not in _TEXT:
            packed_cache.remove(entry)
    _say(f"Removed {_total(entries, folders, files)} from {packed_cache.directory()}")


def _entries() -> list[Entry]:
    """A file that holds no weights has its kind in the place of a precision."""
    entries = packed_cache.entries()
    others = [(path, model, "remembered") for path, model in journals().items()]
    others += [(path, model, "traffic") for path, model in journals(traffic.KIND).items() if path.suffix != ".partial"]
    others += [(path, "the messages typed in chat", "remembered") for path in private_directory().glob("*.history")]
    others += [(path, "recycle's starting text, counted in one tokenizer's ids", "seed") for path in cached_seeds()]
    for path, model, kind in others:
        with suppress(OSError):
            entries.append(Entry(path, path.stat().st_size, model, kind))
    return entries


def _folders() -> tuple[list[Entry], int]:
    """One entry for all of a model's pages and one for its learned drafters, and the number of their files."""
    sizes: Counter[str | None] = Counter()
    files = 0
    for model, pages in page_files.models():
        sizes[model] += sum(page.size for page in pages)
        files += len(pages)
    entries = [Entry(page_files.root(), size, model, "prompts") for model, size in sizes.items() if size]
    for shelf, model in shelves().items():
        with suppress(OSError):
            own = [path.stat().st_size for path in shelf.rglob("*") if path.is_file()]
            entries += [Entry(shelf, sum(own), model or "no drafter yet", LEARNED)] if own else []
            files += len(own)
    return entries, files


def _total(entries: list[Entry], folders: list[Entry], in_folders: int) -> str:
    files, size = len(entries) + in_folders, format_size(sum(entry.size for entry in (*entries, *folders)))
    return f"{counted(files, 'file')} ({size})"


def _say(line: str) -> None:
    write(one_line(line) + "\n")
