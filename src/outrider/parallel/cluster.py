"""Brings the ranks together: those of torchrun, or else processes that the leader starts on its own machine.

On the leader they are one back end for the target. The others run `worker_loop` meanwhile.
"""

import atexit
import multiprocessing
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from itertools import islice
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np

from outrider.backends.backend import CachePrecision, PageStorage, Program, Span, StateRoom, StateStorage, Storage
from outrider.checkpoints.matrices import Floats
from outrider.errors import InputError
from outrider.graph.ops import CacheKind, Forward, StateKind
from outrider.parallel.communicator import (
    ADVANCE_STATE,
    COPY_STATE,
    PREPARE,
    SILENT_SECONDS,
    STOP,
    Communicator,
    Copy,
    Pass,
    Watchdog,
    at_own_exit,
    choose_interface,
    counted,
    take_counted,
)
from outrider.parallel.layout import Layout, RankInfo
from outrider.parallel.rank import CACHE_PRECISIONS, Rank, load_together
from outrider.parallel.splitting import Shard

_FOREVER = timedelta(days=3650)  # A rank may idle or load for any time. The heartbeat is what notices a loss.
_MEETING_TIME = timedelta(seconds=60)  # for torchrun's ranks, which start together. Our own are watched as processes.

# What a started process runs, given its rank and the file in which the ranks find each other.
Worker = Callable[[RankInfo, Path | None], None]

_leading = threading.Lock()  # held from the first spread model on, as a process is in only one group of ranks


@dataclass(frozen=True)
class _RemotePages:
    """Copies wait for the next pass, and travel with it."""

    table: int
    pending: list[Copy]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.pending.append((self.table, sources, targets))


@dataclass(frozen=True)
class _RemoteStates:
    pending: list[Copy]

    def copy(self, source: int, target: int) -> None:
        self.pending.append((COPY_STATE, [source], [target]))

    def advance(self, slot: int, records: Sequence[int]) -> None:
        self.pending.append((ADVANCE_STATE, [slot], records))


class Cluster:
    def __init__(
        self,
        rank: Rank,
        weight_bytes: int,
        rooms: Sequence[Sequence[int]],
        watchdog: Watchdog,
        close: Callable[[], None],
    ) -> None:
        self.close = close  # dismisses the other ranks
        self.target = replace(rank.shard.target, weight_bytes=weight_bytes)
        self.cache_room = min(room[0] for room in rooms)
        self._rank = rank
        self._rooms = rooms
        self._watchdog = watchdog
        self._tables = list(self.target.cache.counts)
        self._pages = [0] * len(self._tables)
        self._state_room = StateRoom(0, 0, 0)
        self._precision: CachePrecision = "float16"
        self._copies: list[Copy] = []

    def page_bytes(self, kind: CacheKind, layers: int, precision: CachePrecision) -> int:
        """On the rank that holds most of it."""
        at = 3 + 2 * self._tables.index(kind)
        sizes = (room[at : at + 2] for room in self._rooms if room[at])
        return max(self._rank.shard.backend.page_bytes(replace(kind, heads=h), count, precision) for h, count in sizes)

    def page_storage(self, kind: CacheKind, layers: int, precision: CachePrecision, pages: int) -> PageStorage:
        table = self._tables.index(kind)
        self._pages[table], self._precision = pages, precision
        return _RemotePages(table, self._copies)

    def state_bytes(self, layers: Sequence[StateKind]) -> tuple[int, int]:
        return max(room[1] for room in self._rooms), max(room[2] for room in self._rooms)

    def state_storage(self, layers: Sequence[StateKind], room: StateRoom) -> StateStorage:
        self._state_room = room
        return _RemoteStates(self._copies)

    def prepare(self, aux_layers: Sequence[int]) -> None:
        """Once the cache has been sized."""
        with self._watchdog.in_step():
            self._rank.communicator.command(
                [
                    PREPARE,
                    CACHE_PRECISIONS.index(self._precision),
                    *counted(aux_layers),
                    *self._state_room,
                    *self._pages,
                ]
            )
            self._rank.prepare(aux_layers, self._precision, self._state_room, self._pages)

    def compile(self, forward: Forward, storages: Sequence[Storage]) -> Program:
        """Each rank has compiled its own part of the target, with and without embeddings."""
        return self

    def run(self, spans: Sequence[Span], **inputs: Floats) -> dict[str, Floats]:
        command = Pass(spans, list(self._copies), bool(inputs))
        self._copies.clear()
        with self._watchdog.in_step():
            self._rank.communicator.command(command.flat())
            if inputs:
                first_stage = [rank for rank in self._rank.shard.layout.stage_ranks(0) if rank]
                self._rank.communicator.send(
                    np.concatenate([inputs["lookup"], inputs["embeddings"]], axis=1), first_stage
                )
            return self._rank.run(command, inputs)


def worker_loop(rank: Rank) -> None:
    """Until the leader says to stop."""
    while True:
        numbers = iter(rank.communicator.next_command())
        if (kind := next(numbers)) == STOP:
            return
        if kind == PREPARE:
            precision, aux_layers = CACHE_PRECISIONS[next(numbers)], take_counted(numbers)
            rank.prepare(aux_layers, precision, StateRoom(*islice(numbers, 3)), list(numbers))
            continue
        command, inputs = Pass.read(numbers), {}
        if command.has_embeddings and rank.shard.stage == 0:
            rows = sum(len(span.tokens) for span in command.spans)
            given = rank.communicator.receive(0, rows, 1 + rank.shard.target.model.hidden_size)
            inputs = {"lookup": given[:, :1].copy(), "embeddings": given[:, 1:].copy()}
        rank.run(command, inputs)


def lead(shard: Shard, rank_info: RankInfo, worker: Worker) -> Cluster:
    """The other ranks stay until the cluster is closed, or this process ends."""
    distributed = sys.modules.get("torch.distributed")
    in_another_group = distributed and distributed.is_initialized() and not rank_info.launched
    if in_another_group or not _leading.acquire(blocking=False):
        raise InputError(
            "This process is already one of several ranks, and can spread only one model. "
            "Load this one on a single rank, or in another process."
        )
    if rank_info.launched:
        communicator, watchdog = join_launched(shard.layout, rank_info, _on_gpu(shard))
    else:
        watchdog = Watchdog(quiet=False)
        meeting = Path(tempfile.mkdtemp(prefix="outrider-")) / "ranks"
        _start_workers(shard.layout.ranks, worker, meeting, watchdog)
        communicator = _join(shard.layout, rank_info, _on_gpu(shard), meeting, watchdog)

    def dismiss() -> None:
        if not watchdog.out_of_step:
            watchdog.quiet_end()
            with watchdog.in_step():
                communicator.command([STOP])
            _part(watchdog)

    def close() -> None:
        atexit.unregister(dismiss)
        watchdog.quiet_end()
        dismiss()
        watchdog.clean_up()
        if not (rank_info.launched or watchdog.out_of_step):  # so new workers can be started
            _leading.release()

    try:
        loaded = load_together(shard, communicator, rank_info.local_ranks)
    except InputError:  # which every rank has raised
        _part(watchdog)
        if not rank_info.launched:  # so new workers can be started
            _leading.release()
        raise
    except RuntimeError as error:
        watchdog.fail_for(error)
    at_own_exit(dismiss)
    return Cluster(Rank(shard, communicator), *loaded, watchdog, close)


def follow(shard: Shard, rank_info: RankInfo, meeting: Path | None) -> None:
    if rank_info.launched:
        communicator, watchdog = join_launched(shard.layout, rank_info, _on_gpu(shard))
    else:
        watchdog = Watchdog(quiet=True)
        communicator = _join(shard.layout, rank_info, _on_gpu(shard), meeting, watchdog)
    _leave_signals_to_the_leader()
    try:
        load_together(shard, communicator, rank_info.local_ranks)
    except InputError:
        _part(watchdog)
        if rank_info.launched:
            raise
        return
    except RuntimeError as error:
        watchdog.fail_for(error)
    with watchdog.in_step():
        worker_loop(Rank(shard, communicator))
    _part(watchdog)


@cache
def join_launched(layout: Layout, rank_info: RankInfo, on_gpu: bool) -> tuple[Communicator, Watchdog]:
    watchdog = Watchdog(quiet=False)
    return _join(layout, rank_info, on_gpu, None, watchdog), watchdog


def _on_gpu(shard: Shard) -> bool:
    return shard.backend.description.startswith("cuda")


def _join(layout: Layout, rank_info: RankInfo, on_gpu: bool, meeting: Path | None, watchdog: Watchdog) -> Communicator:
    import torch
    from torch import distributed

    choose_interface(one_machine=rank_info.local_ranks == layout.ranks)
    try:
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            init_method=meeting.as_uri() if meeting else "env://",
            timeout=_FOREVER if meeting else _MEETING_TIME,
            world_size=layout.ranks,
            rank=rank_info.rank,
        )
        hearts = distributed.new_group(timeout=timedelta(seconds=SILENT_SECONDS), backend="gloo")
        # Every rank must take part in making every group.
        stages = [distributed.new_group(layout.stage_ranks(n), _FOREVER) for n in range(layout.pipeline)]
        communicator = Communicator(
            layout,
            rank_info.rank,
            distributed.new_group(None, _FOREVER, "gloo"),
            stages[layout.stage_of(rank_info.rank)],
        )
    except RuntimeError as error:
        watchdog.fail(f"The ranks cannot reach each other: {str(error).partition(chr(10))[0][:300]}")

    def beat(leaving: bool) -> bool:
        count = torch.tensor([int(leaving)])
        distributed.all_reduce(count, group=hearts)
        return int(count) == layout.ranks

    watchdog.start_heartbeat(beat)
    return communicator


def _part(watchdog: Watchdog) -> None:
    from torch import distributed

    watchdog.leave()
    distributed.destroy_process_group()


def _leave_signals_to_the_leader() -> None:
    """They reach every rank at once, and the leader may still have requests to finish."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _start_workers(ranks: int, worker: Worker, meeting: Path, watchdog: Watchdog) -> None:
    start = multiprocessing.get_context("spawn").Process
    processes = [start(target=_run, args=(worker, RankInfo(n, n, ranks, False), meeting)) for n in range(1, ranks)]

    def clean_up() -> None:
        for process in processes:
            process.kill()
        shutil.rmtree(meeting.parent, ignore_errors=True)

    with _interrupt_blocked():
        for process in processes:
            process.start()
    watchdog.clean_up = clean_up
    at_own_exit(clean_up)
    at_own_exit(watchdog.quiet_end)  # which runs first
    _when_any_ends(processes, lambda n: watchdog.lose(f"Rank {n + 1} has ended, so the others stop too."))


@contextmanager
def _interrupt_blocked() -> Iterator[None]:
    """A signal that this thread blocks stays blocked in a child, so Ctrl-C cannot catch one half started."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # first, as starting it unblocks the signal
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _run(worker: Worker, rank_info: RankInfo, meeting: Path) -> None:
    def orphaned(_: int) -> None:
        shutil.rmtree(meeting.parent, ignore_errors=True)
        Watchdog(quiet=True).fail("")

    _leave_signals_to_the_leader()
    leader = multiprocessing.parent_process()
    _when_any_ends([leader] if leader else [], orphaned)
    try:
        worker(rank_info, meeting)
    except InputError as error:
        sys.exit(f"Error: On rank {rank_info.rank}: {error}")


def _when_any_ends(processes: Sequence[BaseProcess], then: Callable[[int], None]) -> None:
    sentinels = [process.sentinel for process in processes]
    threading.Thread(target=lambda: then(sentinels.index(wait(sentinels)[0])), daemon=True).start()  # type: ignore[arg-type]
