"""Loads models when requests name them, and unloads them when they are idle or crowded out, but never in use."""

import asyncio
import ctypes
import gc
import logging
import math
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from outrider.backends.backend import Backend
from outrider.engine.driver import Driver, ModelInfo
from outrider.engine.loading import CheckpointInfo, load, load_checkpoint
from outrider.errors import InputError
from outrider.machine import format_size
from outrider.server.catalog import Model, resolve_within
from outrider.server.errors import ApiError, as_api_error
from outrider.server.worker import Worker

Hold = asyncio.Future[ApiError | None]  # done once the model is loaded, or with the reason why it cannot be
_Successor = tuple[CheckpointInfo, Driver] | None  # None if it can only be loaded once the model has unloaded

USUAL_KEEP_ALIVE = 300.0
_FOR_EVER = 1e9  # seconds, from which on no date is worked out
_log = logging.getLogger("outrider")


def divide_memory(models: Sequence[Model], budget: int, *, all_at_once: bool) -> None:
    """Each model's part is fixed, so that how long a prompt may be never depends on what else is loaded.

    If they are wanted `all_at_once`, and their weights leave half of the budget, they share that evenly. Otherwise each
    has at least a quarter for its caches, and they take turns.
    """
    left = budget - sum(model.weight_bytes for model in models)
    cache = max(left // len(models), 0 if all_at_once and left >= budget // 2 else budget // 4)
    for model in models:
        given = model.config.kv_bytes()
        model.memory = model.weight_bytes + (given or max(min(cache, budget - model.weight_bytes), 1))
        model.config = replace(model.config, memory_limit=model.memory)


@dataclass
class _Use:
    """Of a loaded model."""

    keep_alive: float
    holds: set[Hold] = field(default_factory=set)
    used_at: float = field(default_factory=time.monotonic)  # when it was last taken, or became idle

    @property
    def seconds_left(self) -> float:
        return math.inf if self.holds else self.used_at + self.keep_alive - time.monotonic()


class ModelPool:
    """For the event loop only, once it runs. One model loads or unloads at a time, while the others go on answering.

    Models load in the order in which they were asked for. Those that must make room take no new requests, and a model
    that has loaded serves all who waited for it, so nobody waits for ever.
    """

    def __init__(self, default: Model, budget: int | None, keep_alive: float | None) -> None:
        self._default = default
        self._budget = math.inf if budget is None else budget
        self._keep_alive = keep_alive
        self._loaded: dict[Model, _Use] = {}
        self._waiting: dict[Model, list[Hold]] = {}  # the longest wanted first
        self._leaving: list[Model] = []
        self._checked: Model | None = None
        self._changed = asyncio.Event()
        self._native: Backend | None = None
        self._loader = ThreadPoolExecutor(1, "loader")
        self._outdated: set[Model] = set()
        self._successors: dict[Model, _Successor] = {}  # each waits until its model is not in use
        self._used_at = time.monotonic()
        self.is_loading = False
        self.on_use: Callable[[], None] = lambda: None  # called as a request arrives,
        self.on_load: Callable[[], None] = lambda: None  # and before a model is loaded

    @property
    def idle_seconds(self) -> float:
        busy = self._waiting or self.is_loading or self._any_in_use(list(self._loaded))
        return 0 if busy else time.monotonic() - self._used_at

    def renew(self, model: Model) -> bool:
        """Have it take the drafter that `auto` finds now, between requests. False if it must be asked again later."""
        if model not in self._loaded or model in self._outdated or model in self._successors:
            return False
        self._outdated.add(model)
        self._changed.set()
        return True

    def check_fits(self, model: Model) -> None:
        if model.memory > self._budget:
            raise InputError(
                f"{model.name} needs {format_size(model.memory)}, but the models may take "
                f"{format_size(self._budget)} in all. Raise --max-memory, or lower --precision or --kv-memory."
            )

    def start_with(self, info: ModelInfo) -> Driver:
        """Load the default model, before the event loop runs."""
        self._load(self._default, info)
        self._admit(self._default)
        assert self._default.driver
        return self._default.driver

    def waiting_for(self, model: Model) -> int:
        return len(self._waiting.get(model, ()))

    @contextmanager
    def hold(self, model: Model, keep_alive: float | None = None) -> Iterator[Hold]:
        """From when the result is done without an error, until the block ends, the model has its driver."""
        self.on_use()
        hold: Hold = asyncio.get_running_loop().create_future()
        if model in self._loaded and model not in self._leaving:
            self._grant(model, [hold])
        else:
            self._waiting.setdefault(model, []).append(hold)
            self._changed.set()
        try:
            yield hold
        finally:
            self._used_at = time.monotonic()
            if (use := self._loaded.get(model)) and hold in use.holds:
                use.holds.remove(hold)
                use.used_at = use.used_at if use.holds else time.monotonic()
                self.keep(model, use.keep_alive if keep_alive is None else keep_alive)
            elif hold in (waiting := self._waiting.get(model, [])):
                waiting.remove(hold)
                if not waiting:
                    del self._waiting[model]
                self._changed.set()

    def keep(self, model: Model, seconds: float) -> None:
        """If it is loaded, it stays for that long after its last use. Ranks cannot be started again, so they stay."""
        if use := self._loaded.get(model):
            use.keep_alive = seconds if 0 <= seconds < _FOR_EVER and model.config.layout.ranks == 1 else math.inf
            model.expires_at = time.time() + use.keep_alive if use.keep_alive < math.inf else None
            self._changed.set()

    async def run(self, worker: Worker) -> None:
        self._worker = worker
        while True:
            self._changed.clear()
            wanted = self._next_wanted()
            is_checked = wanted is self._checked
            # Only idle models replace those first chosen. Otherwise the choice could move on before any had finished.
            chosen = self._crowded_out_by(wanted) if wanted and is_checked else []
            still = [model for model in self._leaving if model in self._loaded]
            self._leaving = still if still and self._any_in_use(chosen) else chosen
            for model in [model for model in self._waiting if model in self._loaded and model not in self._leaving]:
                self._grant(model, self._waiting.pop(model))
            leaving = [] if self._any_in_use(self._leaving) else self._leaving
            if unused := leaving or [model for model, use in self._loaded.items() if use.seconds_left <= 0]:
                await self._unload(unused[0], "crowded out" if leaving else "idle")
            elif wanted and not is_checked:  # so that no model gives way to one that cannot load
                is_sound = await self._try(wanted, partial(self._check, wanted))
                self._checked = wanted if is_sound else None
            elif wanted and not self._leaving:
                self._checked = None
                if await self._try(wanted, partial(self._load_again, wanted)):
                    self._admit(wanted)
            elif ready := [model for model in self._successors if not self._loaded[model].holds]:
                await (self._hand_over if self._successors[ready[0]] else self._reload)(ready[0])
            elif self._outdated:
                await self._prepare_successor(next(iter(self._outdated)))
            else:
                soonest = min((use.seconds_left for use in self._loaded.values()), default=math.inf)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), None if soonest == math.inf else soonest)

    def close(self) -> None:
        """After the last pass."""
        for model in self._loaded:
            _close(model, _taken_driver(model))
        for model, successor in self._successors.items():
            if successor:
                _close(model, successor[1])

    def _next_wanted(self) -> Model | None:
        """Those before it in the queue are loaded, and their requests go first."""
        for model in list(self._waiting):
            if model not in self._loaded:
                return model
            self._grant(model, self._waiting.pop(model))
        return None

    def _any_in_use(self, models: Sequence[Model]) -> bool:
        return any(self._loaded[model].holds for model in models)

    def _grant(self, model: Model, holds: Sequence[Hold]) -> None:
        use = self._loaded[model]
        use.holds.update(holds)
        use.used_at = time.monotonic()
        self.keep(model, use.keep_alive)
        for hold in holds:
            hold.set_result(None)

    def _admit(self, model: Model) -> None:
        usual = math.inf if model is self._default else USUAL_KEEP_ALIVE
        self._loaded[model] = _Use(usual if self._keep_alive is None else self._keep_alive)
        self._grant(model, self._waiting.pop(model, []))

    def _crowded_out_by(self, wanted: Model) -> list[Model]:
        """Idle models before busy ones, and of each the least recently used, but none that need not go."""
        excess = wanted.memory + sum(model.memory for model in self._loaded) - self._budget
        by_turn = sorted(self._loaded, key=lambda model: (bool(self._loaded[model].holds), self._loaded[model].used_at))
        spare, leaving = sum(model.memory for model in by_turn) - excess, []
        for model in reversed(by_turn):
            if model.memory <= spare:
                spare -= model.memory
            else:
                leaving.append(model)
        return leaving

    async def _try(self, model: Model, work: Callable[[], None]) -> bool:
        """If it fails, all who wait for the model are told why. The next request tries again."""
        self.is_loading = True
        self.on_load()
        try:
            await self._off_loop(model, work)
        except Exception as error:
            reason = "Memory ran out." if isinstance(error, MemoryError) else as_api_error(error).message
        else:
            self.is_loading = False
            return True
        message = f"{model.name} cannot be loaded. {reason}"
        _log.error("%s", message)
        for hold in self._waiting.pop(model, []):
            hold.set_result(ApiError(message, "model", status=500, code="model_load_failed"))
        await self._off_loop(model, _return_memory)
        self.is_loading = False
        return False

    async def _unload(self, model: Model, why: str) -> None:
        del self._loaded[model]
        self._outdated.discard(model)
        if successor := self._successors.pop(model, None):
            await self._off_loop(model, partial(_close, model, successor[1]))
            del successor  # or its memory could not be returned below
        with _failure_logged(model):
            await self._worker.between_passes(partial(self._worker.forget, model))
        await self._off_loop(model, partial(_close, model, _taken_driver(model)))
        await self._off_loop(model, _return_memory)
        _log.warning("Unloaded %s: %s.", model.name, why, extra={"notice": True})

    async def _prepare_successor(self, model: Model) -> None:
        """It shares the target's weights. If that fails, the model keeps the driver that it has."""
        made: dict[Model, _Successor] = {}

        def prepare() -> None:
            assert isinstance(model.info, CheckpointInfo) and model.driver
            if (info := model.info.chosen_anew()).config.drafter != model.driver.config.drafter:
                # A device has no room for a second cache.
                made[model] = None if model.on_device else (info, load_checkpoint(info, like=model.driver))

        try:
            await self._off_loop(model, prepare)
        except Exception as error:
            _log.error("%s keeps its drafter. %s", model.name, as_api_error(error).message)
        self._outdated.discard(model)
        self._successors |= made

    async def _reload(self, model: Model) -> None:
        keep_alive = self._loaded[model].keep_alive
        await self._unload(model, "to take another drafter")
        if await self._try(model, partial(self._load_again, model)):
            self._admit(model)
            self.keep(model, keep_alive)

    async def _hand_over(self, model: Model) -> None:
        use = self._loaded.pop(model)  # so that a request that comes now waits for the new driver
        with _failure_logged(model):
            await self._worker.between_passes(partial(self._worker.forget, model, unloaded=False))
        successor = self._successors.pop(model)
        assert model.driver and successor
        closing = partial(_close, model, model.driver)
        model.info, model.driver = successor
        model.weight_bytes = model.driver.target.weight_bytes + model.driver.drafter.weight_bytes
        self._loaded[model] = use
        if model in self._waiting:
            self._grant(model, self._waiting.pop(model))
        _log.warning("%s now has the drafter %s.", model.name, model.driver.drafter_name, extra={"notice": True})
        await self._off_loop(model, closing)
        await self._off_loop(model, _return_memory)

    def _off_loop(self, model: Model, work: Callable[[], None]) -> asyncio.Future[None]:
        """Another thread's use of a device would break the capture of a pass."""
        return self._worker.between_passes(work) if model.on_device else asyncio.wrap_future(self._loader.submit(work))

    # Off the event loop

    def _check(self, model: Model) -> None:
        self.check_fits(model)
        model.check_files()

    def _load_again(self, model: Model) -> None:
        started = time.perf_counter()
        self._load(model, resolve_within(model.config))
        _log.warning("Loaded %s in %.1f s.", model.name, time.perf_counter() - started, extra={"notice": True})

    def _load(self, model: Model, info: ModelInfo) -> None:
        if isinstance(info, CheckpointInfo) and info.backend.name == "native":
            self._native = self._native or info.backend  # All share its threads, so none spins on a needed core.
            info = replace(info, backend=self._native)
        info = replace(info, config=replace(info.config, memory_limit=model.config.memory_limit))
        driver = load(info)
        if isinstance(info, CheckpointInfo):
            model.weight_bytes = driver.target.weight_bytes + driver.drafter.weight_bytes
        if not model.config.memory_limit:  # Alone, it takes what it needs.
            model.memory = model.weight_bytes + (model.config.kv_bytes() or 0)
        model.driver, model.info = driver, info
        gc.freeze()  # What was loaded stays, so no collection need pause the streams to walk it.


def _taken_driver(model: Model) -> Driver:
    driver, model.driver, model.info, model.expires_at = model.driver, None, None, None
    assert driver
    return driver


def _close(model: Model, driver: Driver) -> None:
    with _failure_logged(model):
        driver.close()


@contextmanager
def _failure_logged(model: Model) -> Iterator[None]:
    """Such as one in writing what it remembers, which is no reason for the other models to stop loading."""
    try:
        yield
    except Exception as error:
        _log.error("%s was not closed cleanly. %s", model.name, as_api_error(error).message)


def _return_memory() -> None:
    """A driver is full of cycles, and allocators keep what is freed."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError):  # A device that has failed says so in the next load.
            torch.cuda.empty_cache()
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
