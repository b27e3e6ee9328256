"""How ranks talk: the leader's commands, the messages on torch.distributed, and noticing that a rank is lost.

Only tensors are sent, so no rank can make another run code. PyTorch is imported at first use: the server reads
`last_words` without it, and a leader starts its workers first, so that all import it at once.
"""

import atexit
import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import psutil
from numpy.typing import NDArray

from outrider.backends.backend import Span
from outrider.checkpoints.matrices import Floats
from outrider.errors import InputError
from outrider.parallel.layout import Layout
from outrider.system import at_fork

if TYPE_CHECKING:
    from torch import Tensor

STOP, PREPARE, RUN = range(3)
# A change to the cache: a table, with slots to copy from and to. In the table's place may stand a method of the
# recurrent states, with its two arguments.
Copy = tuple[int, Sequence[int], Sequence[int]]
COPY_STATE, ADVANCE_STATE = -1, -2

_FIRST_NUMBERS = 256  # of a command, which most fit in
_TEXT_BYTES = 2048

SILENT_SECONDS = 15  # after which a rank counts as cut off
_BEAT_SECONDS = 0.5
_LAST_WORDS_SECONDS = 1

# Each is called with the reason, shortly before the process ends. A server fails its requests here.
last_words: list[Callable[[str], None]] = []


@dataclass(frozen=True)
class Pass:
    """The command to run a pass. Like all commands, it travels as a flat list of integers."""

    spans: Sequence[Span]
    copies: Sequence[Copy]  # that the last round left to do
    has_embeddings: bool

    def flat(self) -> list[int]:
        numbers = [RUN, self.has_embeddings, len(self.copies), len(self.spans)]
        for table, sources, targets in self.copies:
            numbers += [table, *counted(sources), *counted(targets)]
        for span in self.spans:
            numbers += [span.start, span.wanted, span.adapter, span.long_rope, *counted(span.tokens)]
            numbers += [*counted(span.parents), *counted(span.text), len(span.pages)]
            for pages in span.pages:
                numbers += counted(pages)
        return numbers

    @classmethod
    def read(cls, numbers: Iterator[int]) -> "Pass":
        """From after the first number."""
        has_embeddings, copy_count, span_count = islice(numbers, 3)
        copies = [(next(numbers), take_counted(numbers), take_counted(numbers)) for _ in range(copy_count)]
        spans = []
        for _ in range(span_count):
            start, wanted, adapter, long_rope = islice(numbers, 4)
            tokens, parents, text = (take_counted(numbers) for _ in range(3))
            pages = [take_counted(numbers) for _ in range(next(numbers))]
            spans.append(Span(tokens, start, pages, wanted, parents, adapter, bool(long_rope), text))
        return cls(spans, copies, bool(has_embeddings))


def counted(values: Sequence[int]) -> list[int]:
    return [len(values), *values]


def take_counted(numbers: Iterator[int]) -> list[int]:
    return list(islice(numbers, next(numbers)))


class Communicator:
    def __init__(self, layout: Layout, rank: int, world: Any, stage: Any) -> None:
        """The process groups of all ranks, for the host's memory, and of this stage, for the device's."""
        self._layout = layout
        self._rank = rank
        self._peers = layout.stage_ranks(layout.stage_of(rank))
        self._world = world
        self._stage = stage

    def send(self, array: NDArray[Any], ranks: Sequence[int]) -> None:
        tensor = _tensor(np.ascontiguousarray(array))
        _finish([self._world.send([tensor], rank, 0) for rank in ranks if array.size])

    def receive(self, rank: int, *shape: int, dtype: Any = np.float32) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        if array.size:
            self._world.recv([_tensor(array)], rank, 0).wait()
        return array

    def command(self, numbers: Sequence[int]) -> None:
        message = np.zeros(max(len(numbers) + 1, _FIRST_NUMBERS), np.int32)
        message[: len(numbers) + 1] = len(numbers), *numbers
        for part in np.split(message, [_FIRST_NUMBERS]):
            self.send(part, range(1, self._layout.ranks))

    def next_command(self) -> list[int]:
        length, *numbers = self.receive(0, _FIRST_NUMBERS, dtype=np.int32).tolist()
        return [*numbers[:length], *self.receive(0, max(length - len(numbers), 0), dtype=np.int32).tolist()]

    def trade(self, own: Floats, rows: Sequence[int]) -> list[Floats]:
        """Every part of this stage, given how many rows each has. All travel at once, so it takes half a round trip."""
        parts, pending = [], []
        for rank, count in zip(self._peers, rows, strict=True):
            parts.append(own if rank == self._rank else np.empty((count, own.shape[1]), np.float32))
            if rank != self._rank and count:
                pending.append(self._world.recv([_tensor(parts[-1])], rank, 0))
        self.send(own, [rank for rank in self._peers if rank != self._rank])
        _finish(pending)
        return parts

    def total(self, own: Floats) -> Floats:
        """Added in the order of the ranks. A library's reduction picks its order by size, and so by the batch."""
        first, *others = self.trade(own, [len(own)] * len(self._peers))
        return sum(others, first)

    def total_on_device(self, own: "Tensor") -> "Tensor":
        own = own.float().contiguous()  # as it is anyway on the one rank that has added a bias
        parts = [own.new_empty(own.shape) for _ in self._peers]
        self._stage.allgather([parts], [own]).wait()
        return sum(parts[1:], parts[0])

    def all_numbers(self, own: Sequence[int]) -> list[list[int]]:
        return [part.tolist() for part in self._gather(np.array(own, np.int64))]

    def all_texts(self, own: str) -> list[str]:
        data = bytearray(own.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0"))
        parts = self._gather(np.frombuffer(data, np.uint8))
        return [part.tobytes().rstrip(b"\0").decode(errors="replace") for part in parts]

    def _gather(self, own: NDArray[Any]) -> list[NDArray[Any]]:
        parts = [np.empty_like(own) for _ in range(self._layout.ranks)]
        self._world.allgather([list(map(_tensor, parts))], [_tensor(own)]).wait()
        return parts


def _tensor(array: NDArray[Any]) -> "Tensor":
    """In the same memory."""
    import torch

    return torch.from_numpy(array)


def _finish(pending: Sequence[Any]) -> None:
    for work in pending:
        work.wait()


def choose_interface(*, one_machine: bool) -> None:
    """Listen on loopback on one machine, and otherwise on the interface that leads to torchrun's first host.

    Left alone, PyTorch takes whatever the host's name resolves to.
    """
    address = "127.0.0.1" if one_machine else _address_towards(os.environ["MASTER_ADDR"])
    if not one_machine and ipaddress.ip_address(address).is_loopback and "GLOO_SOCKET_IFNAME" not in os.environ:
        raise InputError(
            f"{os.environ['MASTER_ADDR']} is a loopback address here, which other hosts cannot reach. "
            "Give torchrun this host's address on the network as --master-addr, or set GLOO_SOCKET_IFNAME."
        )
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def _address_towards(host: str) -> str:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # This only looks up the route; nothing is sent.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InputError(f"Cannot find a route to {host}: {error.strerror}. Check torchrun's --master-addr.") from None


def at_own_exit(action: Callable[[], None]) -> None:
    """Not at that of a forked child, which would take its parent's ranks with it."""
    atexit.register(action)
    at_fork(after_in_child=lambda: atexit.unregister(action))


class Watchdog:
    """Ends this process, with a reason, when another rank is lost.

    The thread that runs the passes may by then be waiting for a message that will never come, and cannot be woken.
    """

    def __init__(self, *, quiet: bool) -> None:
        """A rank that the leader started is `quiet` about a loss, as the leader reports it on the same terminal."""
        self.clean_up: Callable[[], None] = lambda: None
        self.out_of_step = False  # a pass has begun and not ended
        self._quiet = quiet
        self._silent = False
        self._ending = threading.Lock()
        self._stopping = threading.Event()
        self._heart: threading.Thread | None = None

    def start_heartbeat(self, beat: Callable[[bool], bool]) -> None:
        """`beat` tells the other ranks whether this one is leaving, and returns whether all are."""

        def run() -> None:
            try:
                while not self._silent and not beat(self._stopping.is_set()):
                    self._stopping.wait(_BEAT_SECONDS)
            except RuntimeError as error:
                self.lose(_lost(error))

        self._heart = threading.Thread(target=run, name="heartbeat", daemon=True)
        self._heart.start()
        at_own_exit(self._fall_silent)

    def _fall_silent(self) -> None:
        """The interpreter aborts if a thread comes back from PyTorch while it shuts down."""
        self._stopping.set()
        self._silent = True
        if self._heart:
            self._heart.join(2 * _BEAT_SECONDS)

    def leave(self) -> None:
        """Together with the others, so that none takes it for a loss."""
        self._stopping.set()
        if self._heart:
            self._heart.join()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Ranks cannot find each other again after a pass that only some of them finished."""
        if self.out_of_step:
            self.fail("A pass was interrupted, so the ranks are out of step. Start them again.")
        self.out_of_step = True
        try:
            yield
        except Exception as error:
            self.fail_for(error)
        self.out_of_step = False

    def quiet_end(self) -> None:
        """The process is ending in any case, and the others' going is no news."""
        self._stopping.set()

    def lose(self, reason: str) -> None:
        if not self._stopping.is_set():
            self.fail(reason)

    def fail_for(self, error: Exception) -> NoReturn:
        if isinstance(error, RuntimeError) and "gloo" in str(error).lower():
            self.fail(_lost(error))
        self._quiet = False
        self.fail(f"This rank failed with {type(error).__name__}: {str(error)[:300]}")

    def fail(self, reason: str) -> NoReturn:
        with self._ending:  # A second thread to notice waits here for the end.
            try:
                if not self._quiet:
                    logging.getLogger("outrider").error("%s", reason)
                for say in last_words:
                    with suppress(Exception):
                        say(reason)
                time.sleep(_LAST_WORDS_SECONDS if last_words else 0)
                self.clean_up()
            finally:
                os._exit(1)


def _lost(error: Exception) -> str:
    how = f"has been silent for {SILENT_SECONDS} seconds" if "imed out" in str(error) else "has ended or disconnected"
    return f"Another rank {how}, so this one stops too. Look at the other ranks' output, and start them all again."
