"""A loaded model that any thread may hand requests to. Every command and API drives the engine through this."""

import gc
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from weakref import WeakSet

from outrider.backends.backend import Executor
from outrider.cache.sequence import ModelCache
from outrider.drafters.learned import LEARNED, is_learned
from outrider.drafters.protocol import LoadedDrafter
from outrider.engine.config import MAX_CONTEXT, EngineConfig
from outrider.engine.engine import Engine
from outrider.engine.prompts import Prompt, PromptReader
from outrider.engine.request import Request
from outrider.engine.results import Piece, Result
from outrider.engine.sampling import ModelDefaults, SamplingParams, sampling_settings
from outrider.errors import InputError
from outrider.models.registry import LoadedTarget
from outrider.system import at_fork
from outrider.text.stream import Streams, TextStream

Sink = Callable[[Piece | Exception], None]

# Answers that finish behind a slow one must be held back. This many for each request in flight is the most.
_HELD_BACK = 16


@dataclass(frozen=True)
class ModelInfo:
    """What is known of a model, and checked, before any weights are downloaded or packed."""

    config: EngineConfig
    prompts: PromptReader
    defaults: ModelDefaults


@dataclass(eq=False)
class Driver:
    config: EngineConfig
    prompts: PromptReader
    defaults: ModelDefaults
    backend: Executor
    engine: Engine
    caches: Sequence[ModelCache]  # the target's and the drafter's
    drafter: LoadedDrafter
    precision: str  # these two for people
    drafter_precision: str
    _target: LoadedTarget | None = None
    cache_room: int = 0  # the memory that the weights left, when they were loaded

    def __post_init__(self) -> None:
        self.name, self.tokenizer, self.max_context = (
            self.prompts.name,
            self.prompts.tokenizer,
            self.prompts.max_context,
        )
        self._lock, self._queue = threading.RLock(), threading.Lock()
        self._closing = threading.RLock()  # which, unlike the others, is never held for a whole pass
        self.closed = False
        self.on_close = ExitStack()  # unwound by `close`, once the requests have ended and while the engine is whole
        self._unusable = ""  # why, in a forked process
        self._sinks: dict[Request, Sink] = {}
        self._aborted: deque[Request] = deque()
        _drivers.add(self)

    @property
    def target(self) -> LoadedTarget:
        if self._target is None:
            raise InputError(f"{self.name} is an exported program, but this needs the checkpoint it was made from.")
        return self._target

    @property
    def drafter_name(self) -> str:
        """The drafter in use, where the option may only say `auto`."""
        if is_learned(self.config.drafter):
            return LEARNED
        return "recycle" if self.config.drafter == "auto" else str(self.config.drafter)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.prompts.read(prompt)[0]

    def request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        choice: int = 0,
        shown: Collection[int] = (),
        streams: Streams = TextStream,
    ) -> Request:
        """A checked request, not yet submitted.

        Each `choice` draws other noise from the same seed. The special tokens in `shown` appear in the text.
        Grammars are the chat layer's, so it is through that layer that `params.json_schema` takes effect.
        """
        tokens, embeddings = self.prompts.read(prompt)
        self.prompts.check_params(params)
        params = self.defaults.complete(params)
        limit = min(self.prompts.longest, len(tokens) + (params.max_tokens or MAX_CONTEXT))
        seen = tokens if embeddings is None else [-1] * len(tokens)  # placeholders are not to be penalised
        suppressed = [token for token in self.defaults.suppressed if token < self.prompts.vocab_size]
        settings = sampling_settings(params, len(tokens), choice, suppressed)
        before = tokens if embeddings is None else ()
        text = streams(self.tokenizer, params.stop, before, shown) if self.tokenizer else None
        with self._closing:
            self._check_open()
            request = Request(tokens, params, limit, self.backend.sampler(settings, seen), settings, text)
            request.rope_switch = self._target.outline.rope_switch if self._target else 0
        request.drafting = self.config.drafter != "none" and self.config.draft_tokens != 0
        request.context.embeddings = embeddings
        request.context.landmarks = self.defaults.landmarks(tokens)
        self.choose_adapter(request, self._adapter(params.lora))
        return request

    @staticmethod
    def choose_adapter(request: Request, number: int) -> None:
        """By its place in the config; -1 is none. Before the request is submitted."""
        given = b"" if (embeddings := request.context.embeddings) is None else embeddings.tobytes()
        request.adapter = number
        request.context.salt = hashlib.blake2b(f"{number}:".encode() + given, digest_size=16).digest()

    def _adapter(self, name: str | None) -> int:
        names = list(self.config.adapters())
        if name is not None and name not in names:
            loaded = ", ".join(repr(known) for known in names if known is not None) or "none"
            raise InputError(f"There is no adapter named {name!r}. Those loaded by name are: {loaded}.")
        return names.index(name) if name in names else -1

    def submit(self, request: Request, sink: Sink | None = None) -> None:
        """Queue a request, without waiting. Without a sink, its pieces gather in `request.pieces`.

        A sink is called between passes, on whichever thread runs them. It may submit and abort, and must not raise.
        """
        if self._unusable:
            raise InputError(
                f"{self.name} was loaded before this process was forked, and {self._unusable}. "
                "Load it after the fork, or start processes with multiprocessing's spawn method."
            )
        with self._closing:
            self._check_open()
            if sink:
                self._sinks[request] = sink
            self.engine.add(request)

    def _check_open(self) -> None:
        if self.closed:
            raise InputError(f"{self.name} has been closed. Load it again.")

    def close(self) -> None:
        """Wait for the pass that is running, fail every request, and give back the threads, ranks and memory.

        Any thread may call this, and more than once, but not from a sink.
        """
        with self._queue, self._lock:
            with self._closing:
                if self.closed:
                    return
                self.closed = True
            _drivers.discard(self)
            try:
                with self.on_close:
                    self._end_requests()
            finally:
                self._target, self.caches = None, ()
                del self.engine, self.backend, self.drafter
        gc.collect()  # The weights and caches are in cycles, and the next model may need their room at once.

    def _end_requests(self) -> None:
        requests = [*self.engine.scheduler.running, *self.engine.scheduler.waiting]
        for request in requests:
            if not request.done:
                request.error = RuntimeError(f"{self.name} was closed before this answer was finished.")
        for request in (*self._aborted, *requests):
            if not self._unusable:
                self.engine.cancel(request)  # at which the drafter writes what `--remember` keeps
            request.context.sequence = None  # or a caller that holds the request would hold the whole cache
        while self._aborted:
            self._sinks.pop(self._aborted.popleft(), None)
        self._deliver()

    def abort(self, request: Request) -> None:
        """Never waits, since the collector may close a generator while this very thread is inside a pass."""
        self._aborted.append(request)

    def run_until(self, done: Callable[[], bool]) -> None:
        """Run passes on this thread, for every thread's requests, until `done` holds between two or none is left."""
        while True:
            # Only a bare `with` releases a lock wherever Ctrl-C may land. Queuing first keeps one busy thread from
            # taking the lock again and again.
            with self._queue, self._lock:
                pass
            with self._lock:
                if self.closed or not self._run_pass(done):
                    return

    def run_for_sinks(self, stop: Callable[[], bool]) -> None:
        """Until every request that has a sink has ended, or `stop` holds."""
        self.run_until(lambda: not self._sinks or stop())

    def _run_pass(self, done: Callable[[], bool]) -> bool:
        scheduler = self.engine.scheduler
        self._clear_aborted()
        if done() or not (scheduler.running or scheduler.waiting):
            return False
        try:
            self.engine.step()
        except Exception as error:  # The engine isolates what is running, so this came from the next in line.
            for request in list(scheduler.waiting)[:1] or list(scheduler.running):
                request.error = error
                self.engine.cancel(request)
        finally:  # After Ctrl-C too, since that fails other threads' requests.
            if self._sinks:
                self._deliver()
        return True

    def generate(
        self, requests: Iterable[Request], ordered: bool = True
    ) -> Generator[tuple[Request, Piece], None, None]:
        """Yield the pieces of one request after another or, unless `ordered`, as they come. Closing aborts the rest.

        A request is taken from `requests` only when a place comes free, so there may be any number.
        """
        with closing(self.outcomes(requests, ordered)) as outcomes:
            for request, made in outcomes:
                if isinstance(made, Exception):
                    raise made
                yield request, made

    def outcomes(
        self, requests: Iterable[Request], ordered: bool = True
    ) -> Generator[tuple[Request, Piece | Exception], None, None]:
        """As `generate`, but a request that fails yields its error, and the others go on."""
        source, places = iter(requests), self.config.concurrency
        running: list[Request] = []
        window: deque[Request] = deque()  # those that have pieces to yield or to make

        def has_news() -> bool:
            return not watched or any(r.pieces or r.error for r in watched) or any(r.done for r in running)

        try:
            while True:
                running = [request for request in running if not request.done]
                while len(running) < places and len(window) < _HELD_BACK * places and (new := next(source, None)):
                    running.append(new)
                    window.append(new)
                    self.submit(new)
                watched = list(islice(window, 1 if ordered else None))
                self.run_until(has_news)
                if not watched:
                    return
                for request in watched:
                    error = request.error  # read first, since another thread may add pieces and then fail it
                    while request.pieces:
                        if (piece := request.pieces.popleft()).result:
                            window.remove(request)
                        yield request, piece
                    if error and not request.result:
                        window.remove(request)
                        yield request, error
        finally:
            self._aborted.extend(request for request in running if not request.done)

    def results(self, requests: Sequence[Request]) -> list[Result]:
        with closing(self.generate(requests, ordered=False)) as pieces:
            finished = {request: piece.result for request, piece in pieces if piece.result}
        return [finished[request] for request in requests]

    def _deliver(self) -> None:
        for request, sink in list(self._sinks.items()):
            while request.pieces:
                sink(request.pieces.popleft())
            if request.done:
                del self._sinks[request]
                if request.error:
                    sink(request.error)

    def _clear_aborted(self) -> None:
        while self._aborted:
            self._sinks.pop(request := self._aborted[0], None)
            self.engine.cancel(request)
            self._aborted.popleft()  # last, so that an interruption cannot leave it running

    def _start_in_child(self, between_passes: bool) -> None:
        """The threads that held the locks, or waited for requests, have stayed in the parent."""
        self._lock, self._queue, self._closing = threading.RLock(), threading.Lock(), threading.RLock()
        self.on_close = ExitStack()  # The ranks are the parent's to dismiss.
        for request in (*self.engine.scheduler.running, *self.engine.scheduler.waiting):
            request.error = RuntimeError("This request was begun before a fork, and goes on only in the parent.")
            self.abort(request)
        if self.config.layout.ranks > 1:
            self._unusable = "its ranks answer only to the parent"
        elif self._target is None and self.backend.threads > 1:
            self._unusable = "ExecuTorch's threads do not survive that"
        elif not between_passes:
            self._unusable = "the fork came in the middle of a pass"


_drivers: WeakSet[Driver] = WeakSet()
_paused: list[tuple[int, Driver]] = []  # with the thread that is forking


def _pause_for_fork() -> None:
    """A child that began in the middle of another thread's pass would find the engine half changed, and locked."""
    for driver in list(_drivers):
        driver._lock.acquire()
        _paused.append((threading.get_ident(), driver))


def _resume_in_parent() -> None:
    for pause in [pause for pause in _paused if pause[0] == threading.get_ident()]:
        _paused.remove(pause)
        pause[1]._lock.release()


def _resume_in_child() -> None:
    for driver in _drivers:
        driver._start_in_child(between_passes=(threading.get_ident(), driver) in _paused)
    _paused.clear()


at_fork(before=_pause_for_fork, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child)
