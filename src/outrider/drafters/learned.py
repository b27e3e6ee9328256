"""The drafters that `learn` has made for a model, and how far it has got in that model's traffic.

A drafter is written in a folder of work, and takes effect when that is renamed to the time of day. So whenever a
process is killed or the disk fills, every drafter with such a name is whole. None is ever changed.
"""

import json
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from outrider.backends.native.packed_cache import private_directory
from outrider.checkpoints import Checkpoint, Config
from outrider.drafters.records import key_of
from outrider.drafters.traffic import Exchange, Traffic, split
from outrider.errors import InputError
from outrider.system import move

FORMAT_VERSION = 1
LEARNED = "learned"  # what people are told that such a drafter is called

_SUFFIX = f"-v{FORMAT_VERSION}.learned"
_GAIN, _ATTEMPT = "gain.json", "attempt.json"
_KEPT = 2  # drafters, since another process may be loading the one before
_LEAST_NEWS = 2000  # tokens of answers
_NEWS_SHARE = 0.25  # of those that the last attempt had


@dataclass(frozen=True)
class Gain:
    """On held-out traffic, against what `auto` would take had nothing been learned."""

    model: str
    over: str
    speed_up: float
    tokens_per_round: float
    tokens_per_round_before: float

    def __str__(self) -> str:
        return f"{self.speed_up:.2f}× as fast as {self.over}"


class Shelf:
    """One model's, with these adapters."""

    def __init__(self, target: Checkpoint, adapters: Sequence[str] = ()) -> None:
        key = key_of(target, adapters)
        self.traffic = Traffic(target.name, key)
        self.path = private_directory() / (xxhash.xxh3_128_hexdigest(key.encode(errors="surrogatepass")) + _SUFFIX)
        self.work = self.path / "unfinished"
        self.lock = self.path.with_suffix(".lock")  # for whoever learns

    def drafters(self) -> list[Path]:
        return drafters_on(self.path)

    def adopt(self, drafter: Path, gain: Gain) -> None:
        (drafter / _GAIN).write_text(json.dumps({"version": FORMAT_VERSION, **asdict(gain)}, indent=1))
        for path in drafter.iterdir():
            path.chmod(0o600)
        earlier = self.drafters()
        number = max(time.time_ns(), *(int(path.name) + 1 for path in earlier), 0)  # even if the clock was set back
        move(drafter, self.path / str(number))
        for path in earlier[_KEPT - 1 :]:
            shutil.rmtree(path, ignore_errors=True)

    def note_attempt(self, exchanges: Sequence[Exchange], *, adopted: bool) -> None:
        attempt = {
            "version": FORMAT_VERSION,
            "until": max(exchange.time for exchange in exchanges),
            "in_vain": 0 if adopted else self._last_attempt()[1] + 1,
        }
        (partial := self.work / _ATTEMPT).write_text(json.dumps(attempt))
        move(partial, self.path / _ATTEMPT)

    def has_news(self) -> bool:
        """Whether enough has come since the last attempt. Each one in vain doubles that, up to all that it had."""
        (until, in_vain), exchanges = self._last_attempt(), self.traffic.read()
        old = sum(exchange.answer_length for exchange in exchanges if exchange.time <= until)
        new = sum(exchange.answer_length for exchange in exchanges) - old
        return new >= max(_LEAST_NEWS, old * min(_NEWS_SHARE * 2 ** min(in_vain, 8), 1)) and bool(split(exchanges))

    def _last_attempt(self) -> tuple[int, int]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            attempt = json.loads((self.path / _ATTEMPT).read_bytes())
            return int(attempt["until"]), int(attempt["in_vain"])
        return 0, 0


def shelves() -> dict[Path, str | None]:
    """Each folder, with its model's name if it holds a drafter."""
    return {
        path: next((gain.model for gain in map(gain_of, drafters_on(path)) if gain), None)
        for path in sorted(private_directory().glob("*-v*.learned"))
    }


def is_learned(drafter: object) -> bool:
    """By the name that `--drafter` would take."""
    return Path(str(drafter)).parent.name.endswith(_SUFFIX)


def gain_of(drafter: object) -> Gain | None:
    if is_learned(drafter):
        with suppress(InputError):
            read = Config.read(Path(str(drafter), _GAIN))
            figures = map(read.number, ("speed_up", "tokens_per_round", "tokens_per_round_before"))
            return Gain(read.text("model"), read.text("over"), *figures)
    return None


def drafters_on(shelf: Path) -> list[Path]:
    """The newest first."""
    with suppress(OSError):
        numbered = [path.absolute() for path in shelf.iterdir() if path.name.isdecimal()]
        return sorted(numbered, key=lambda path: -int(path.name))
    return []
