"""Under `--remember`, lets another process learn while the server is idle, and has the pool take up what is learned."""

import asyncio
import json
import logging
import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from outrider.drafters.learned import Shelf, is_learned
from outrider.engine.loading import CheckpointInfo
from outrider.machine import available_memory
from outrider.server.catalog import Model
from outrider.server.pool import ModelPool
from outrider.system import OWN_GROUP, adopt, set_suspended

# docs/serving.md states these.
_BEGIN_AFTER, _RESUME_AFTER = 20.0, 5.0  # seconds without a request
_MINUTES_PER_GB, _LEAST_MINUTES, _MOST_MINUTES = 16, 8, 120  # of one attempt, by the size of the weights
_LEAST_FREE = 512 << 20  # bytes
_RETRY_SECONDS = 3600.0  # after a failure, and twice as long after each further one

_LOOK_EVERY = 0.5  # seconds
_OPTIONS = ("model", "lora", "precision", "drafter_precision", "kv_precision", "threads")

_log = logging.getLogger("outrider")


def on_battery() -> bool:
    try:
        battery = psutil.sensors_battery()
    except OSError:  # as in a container that hides the power supplies
        return False
    return battery is not None and battery.power_plugged is False


class _Pupil:
    """A model that has been loaded with `auto` under `--remember`. It may have been unloaded since."""

    def __init__(self, model: Model, info: CheckpointInfo) -> None:
        self.model = model
        self.shelf: Shelf = info.shelf
        self.may_learn = info.backend.name == "native"  # A GPU has no room for a second copy of the target.
        self.newest = [Path(info.config.drafter)] if is_learned(info.config.drafter) else []  # when last looked at
        self.looked_at: object = None  # the state of its traffic, when that last had too little news
        self.failures, self.not_before = 0, 0.0


class Idling:
    """For the event loop only. One model learns at a time."""

    def __init__(self, pool: ModelPool, models: Sequence[Model], command: Sequence[str] | None) -> None:
        """`command` starts the process that learns. Without one, only what `outrider learn` makes is taken up."""
        self._pool = pool
        self._models = [model for model in models if _takes_learned_drafters(model)]
        self._command = command
        self._pupils: dict[Model, _Pupil] = {}
        self._learner: tuple[_Pupil, subprocess.Popen[bytes]] | None = None
        self._attempt: asyncio.Task[None] | None = None
        self._dismissed = False
        pool.on_use, pool.on_load = self._pause, self._dismiss

    async def run(self) -> None:
        try:
            while self._models:
                await self._look()
                await asyncio.sleep(_LOOK_EVERY)
        finally:
            self._dismiss()
            if self._attempt:
                await self._attempt

    async def _look(self) -> None:
        for model in self._models:
            if model not in self._pupils and isinstance(model.info, CheckpointInfo):
                self._pupils[model] = _Pupil(model, model.info)
        if self._learner and not self._dismissed and available_memory() < _LEAST_FREE:
            _log.warning("Learning for %s has stopped, as memory is short.", self._learner[0].model.name)
            _put_off(self._learner[0])
            self._dismiss()
        for pupil in self._pupils.values():
            if (newest := pupil.shelf.drafters()[:1]) != pupil.newest and self._pool.renew(pupil.model):
                pupil.newest = newest
        if self._pool.idle_seconds < _RESUME_AFTER:
            return
        if self._learner:
            (self._pause if on_battery() else self._resume)()
        elif self._command and (not self._attempt or self._attempt.done()):
            for pupil in list(self._pupils.values()):
                if self._may_begin() and await _is_due(pupil) and self._may_begin():
                    self._attempt = asyncio.create_task(self._learn(pupil, self._command))
                    return

    def _may_begin(self) -> bool:
        return self._pool.idle_seconds >= _BEGIN_AFTER and not on_battery()

    async def _learn(self, pupil: _Pupil, command: Sequence[str]) -> None:
        model, pipe, self._dismissed = pupil.model, subprocess.PIPE, False
        try:
            # In a group of its own, Ctrl-C does not reach it, and nor does the signal that continues the server.
            process = subprocess.Popen(
                command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, **OWN_GROUP
            )
        except OSError as error:
            _put_off(pupil)
            return _log.warning("Learning for %s cannot begin: %s.", model.name, error.strerror)
        adopt(process.pid)
        self._learner, model.learning = (pupil, process), True
        if not self._may_begin():
            self._pause()
        _log.warning("Learning from the traffic of %s while idle.", model.name, extra={"notice": True})
        # On Windows, the server's loop cannot wait for a process.
        output, status = await asyncio.to_thread(_outcome, process, _job(model))
        self._learner, model.learning = None, False
        said = output.decode(errors="replace").strip().rpartition("\n")[2]
        if status == 0:
            pupil.failures, pupil.looked_at = 0, None
            _log.warning("Learning for %s has ended. %s", model.name, said, extra={"notice": True})
        elif not self._dismissed:
            _put_off(pupil)
            _log.warning("Learning for %s has failed. %s", model.name, said or f"Its status was {status}.")
        return None

    def _pause(self) -> None:
        """By the system, so it takes effect at once, however long the op that it is in."""
        if self._learner and self._learner[0].model.learning:
            self._set_suspended(True)
            self._learner[0].model.learning = False

    def _resume(self) -> None:
        if self._learner and not self._learner[0].model.learning:
            self._set_suspended(False)
            self._learner[0].model.learning = True

    def _dismiss(self) -> None:
        """Its memory is wanted. The attempt does not count, so it begins again later."""
        self._dismissed = True
        if self._learner:
            self._learner[1].kill()

    def _set_suspended(self, suspended: bool) -> None:
        if self._learner and self._learner[1].returncode is None:
            set_suspended(self._learner[1].pid, suspended)


def _takes_learned_drafters(model: Model) -> bool:
    config = model.config
    return config.remember and config.drafter == "auto" and config.draft_tokens != 0 and config.layout.ranks == 1


async def _is_due(pupil: _Pupil) -> bool:
    state = pupil.shelf.traffic.journal.state()
    if not pupil.may_learn or state == pupil.looked_at or time.monotonic() < pupil.not_before:
        return False
    if await asyncio.to_thread(pupil.shelf.has_news):
        return True
    pupil.looked_at = state
    return False


def _put_off(pupil: _Pupil) -> None:
    pupil.not_before = time.monotonic() + _RETRY_SECONDS * 2**pupil.failures
    pupil.failures += 1


def _outcome(process: subprocess.Popen[bytes], job: bytes) -> tuple[bytes, int]:
    """Its input stays open meanwhile, as it takes the end of that for the server's."""
    assert process.stdin and process.stdout
    with process:
        with suppress(OSError):  # It has ended already.
            process.stdin.write(job)
        return process.stdout.read(), process.wait()


def _job(model: Model) -> bytes:
    config = {name: getattr(model.config, name) for name in _OPTIONS}
    minutes = min(max(_MINUTES_PER_GB * model.weight_bytes / 1e9, _LEAST_MINUTES), _MOST_MINUTES)
    return json.dumps({"config": config, "minutes": minutes}, default=os.fspath).encode() + b"\n"
