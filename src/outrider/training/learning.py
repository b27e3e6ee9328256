"""One attempt to learn from what `--remember` has kept: read it, train, and adopt the drafter if it is faster."""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from outrider.backends.torch.backend import TorchBackend
from outrider.cache.paged import pages_for
from outrider.checkpoints import Checkpoint, open_checkpoint
from outrider.drafters.learned import Gain, Shelf, is_learned
from outrider.drafters.mtp.checkpoint import BuiltInHead
from outrider.drafters.registry import paired
from outrider.drafters.traffic import FEWEST_TAUGHT, USUALLY_ENOUGH, Exchange, split
from outrider.engine.config import EngineConfig
from outrider.engine.loading import CheckpointInfo, load_checkpoint, resolve_checkpoint
from outrider.errors import InputError
from outrider.machine import available_memory, format_size, physical_cores
from outrider.models.registry import LoadedTarget
from outrider.training import fitting, trial
from outrider.training.folder import RunFolder, WriteError
from outrider.training.learner import SPARE_BYTES, Diverged, Learner, Ranks, working_type
from outrider.training.lineage import Lineage, MtpLineage
from outrider.training.options import Recipe, TrainingOptions
from outrider.training.student import EXPERTS
from outrider.training.teacher import Example, Teacher
from outrider.training.texts import can_read, general_texts, text_of

_FROM_NOTHING = Recipe(epochs=8)
_CONTINUED = Recipe(epochs=4, learning_rate=1.5e-3)
_WIDTH = 960  # for which that rate was chosen. A wider layer's weights are smaller, and so must its steps be.
_KEPT_CHANGE = 0.7  # of what training does to a drafter. The rest would add little, and cause most of the forgetting.
# The shares of the time by which the traffic and the general texts have been read, and the drafter has been trained.
_TRAFFIC_READ, _GENERAL_READ, _TRAINED = 0.25, 0.4, 0.8
_MEMORY_SHARE = 0.75  # of what is available
_SLACK = 1 << 30  # bytes, by which PyTorch grows as it meets answers of every length
_MOST_EXAMPLES, _LEAST_EXAMPLES = 4 << 30, 64 << 20  # bytes


def learn(
    config: EngineConfig, minutes: float, say: Callable[[str], None], clock: Callable[[], float] = time.monotonic
) -> str:
    """Returns what came of it, in a sentence. The `minutes` are counted by the `clock`."""
    started = clock()
    config = replace(config, drafter="auto", remember=False, concurrency=4, threads=config.threads or physical_cores())
    info = resolve_checkpoint(config)
    shelf = info.shelf
    exchanges = shelf.traffic.read()
    if not (parts := split([exchange for exchange in exchanges if can_read(info.prompts, exchange)])):
        raise InputError(
            f"--remember has kept {len(exchanges)} different answers of {info.prompts.name}"
            f"{' with these adapters' if info.adapters else ''}, which is too few to learn from and to judge by. "
            f"Use it with --remember for {USUALLY_ENOUGH} different prompts or more."
        )
    taught, held_out = parts
    with _working(shelf) as check_not_cleared:

        def spent() -> float:
            check_not_cleared()
            return (clock() - started) / (60 * minutes)

        teacher, lineage = _teacher(info, shelf.work)
        with closing(teacher.driver):
            examples = _train(teacher, lineage, taught, shelf.work, spent, say)
            say("Timing it on held-out prompts.")
            drafter = paired(open_checkpoint(shelf.work / "drafter"), info.target.checkpoint)
            assert isinstance(drafter, Checkpoint)
            rivals = [info, info.drafting_with(drafter)]
            rivals += [info.chosen_anew(learned=False)] if is_learned(info.config.drafter) else []
            with ExitStack() as loaded:
                drivers = [
                    loaded.enter_context(closing(load_checkpoint(_beside(teacher, rival), like=teacher.driver)))
                    for rival in rivals
                ]
                for driver in drivers:
                    trial.rehearse(driver, examples[:0:-1])  # in the order of their coming, but for the warm-up
                old, new, *unlearned = trial.compare(drivers, taught[0], held_out, lambda: spent() < 1)
        first = unlearned[0] if unlearned else old
        figures = new.speed_up(first), new.tokens_per_round, first.tokens_per_round
        gain = Gain(info.prompts.name, first.driver.drafter_name, *figures)
        check_not_cleared()
        if adopted := all(new.beats(rival) for rival in (old, *unlearned)):
            shelf.adopt(shelf.work / "drafter", gain)
        shelf.note_attempt(exchanges, adopted=adopted)
    verdict = "From now on --drafter auto takes it." if adopted else "That is no sure gain, so nothing changes."
    return (
        f"On {len(new.seconds)} held-out prompts the new drafter decodes {new.speed_up(old):.2f} times as fast as the "
        f"one in use ({old.driver.drafter_name}), with {new.tokens_per_round:.2f} tokens a round against "
        f"{old.tokens_per_round:.2f}. {verdict}"
    )


@contextmanager
def _working(shelf: Shelf) -> Iterator[Callable[[], None]]:
    """Have the shelf's folder of work alone. Yields a check that what is being learned has not been cleared since."""
    mark = shelf.work / "begun"

    def check() -> None:
        if not mark.exists():
            raise InputError("The cache has been cleared meanwhile, so what was learned is dropped too.")

    try:
        with FileLock(shelf.lock, blocking=False, mode=0o600):
            shutil.rmtree(shelf.work, ignore_errors=True)  # a killed process's
            try:
                shelf.path.mkdir(mode=0o700, exist_ok=True)
                shelf.work.mkdir()
                mark.touch()
                yield check
            finally:
                shutil.rmtree(shelf.work, ignore_errors=True)
    except Timeout:
        raise InputError(
            "Another process is learning for this model, such as an idle server. Leave it to that, or stop it."
        ) from None
    except Diverged:
        raise InputError("The new drafter's loss is not finite, so it is dropped. The one in use is intact.") from None
    except (OSError, WriteError) as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        raise InputError(
            f"Cannot learn in {shelf.path.parent} ({getattr(cause, 'strerror', None) or cause}). The drafter in use is "
            "intact. Set OUTRIDER_CACHE to a writable folder with room."
        ) from None


def _teacher(info: CheckpointInfo, work: Path) -> tuple[Teacher, Lineage]:
    """The lineage goes on from the drafter in use if that can be trained, and otherwise starts from nothing."""
    options = TrainingOptions(info.config, work, minutes=1)
    init = None if isinstance(info.drafter, str) else info.drafter
    lineage = (MtpLineage if isinstance(init, BuiltInHead) else Lineage)(options, init)

    def choose_aux_layers(target: LoadedTarget) -> Sequence[int]:
        nonlocal lineage
        try:
            return lineage.choose_aux_layers(target)
        except InputError:
            lineage = Lineage(options)
            return lineage.choose_aux_layers(target)

    teacher = Teacher(info.config, choose_aux_layers)
    return teacher, lineage


def _train(
    teacher: Teacher,
    lineage: Lineage,
    taught: Sequence[Exchange],
    work: Path,
    spent: Callable[[], float],
    say: Callable[[str], None],
) -> list[Example]:
    """Saves the drafter. Returns the examples of the traffic, the newest first."""
    recipe, room = _FROM_NOTHING, _room_for_examples(teacher, lineage.init, taught)
    if lineage.init:
        rate = _CONTINUED.learning_rate * min(_WIDTH / teacher.target.model.hidden_size, 1)
        recipe = replace(_CONTINUED, learning_rate=rate)
    say(f"Reading the latest of {len(taught):,} answers.")
    own_room, in_time = room * 2 // 3, lambda: spent() < _TRAFFIC_READ
    served = fitting.read(teacher, map(text_of, taught), own_room, in_time, FEWEST_TAUGHT)
    asked = list(map(text_of, taught[: len(served)]))
    own = served + fitting.answer_again(teacher, asked, recipe, own_room - fitting.size_of(served), in_time)
    # Each is learned from about twice. The choice changes from one attempt to the next.
    wanted = math.ceil(len(own) * recipe.epochs * fitting.GENERAL_SHARE / 2)
    adapter = 0 if None in teacher.driver.config.adapters() else -1  # A lone one serves every request.
    texts = islice(general_texts(teacher.driver.prompts, len(taught), adapter), wanted)
    until = _GENERAL_READ + max(spent() - _TRAFFIC_READ, 0)  # Answers under way may have overrun.
    general = fitting.read(teacher, texts, room - fitting.size_of(own), lambda: spent() < until, 2)

    start = "a new drafter" if not lineage.init else "the drafter in use"
    sampled = f"{len(own) - len(served):,} other answers to their prompts"
    say(f"Training {start} on {len(served):,} of them, {sampled} and {len(general):,} general ones.")
    backend, ranks = TorchBackend("cpu", teacher.target.backend.threads), Ranks("cpu")
    student = lineage.student(RunFolder(work), iter(own + general), iter(own + general), backend, ranks)
    # If reading has overrun, training has its share all the same: otherwise all would have been for nothing.
    began = spent()
    share = max(_TRAINED - began, _TRAINED - _GENERAL_READ)
    with fitting.keeping(student, _KEPT_CHANGE if lineage.init else 1):
        fitting.fit(Learner(student, recipe, ranks), own, general, recipe, lambda: (spent() - began) / share)
    lineage.save(student, work / "drafter")
    return served


def _room_for_examples(teacher: Teacher, init: Checkpoint | None, taught: Sequence[Exchange]) -> int:
    """The memory that training leaves. Raises if it would not fit."""
    target, config = teacher.target, teacher.driver.config
    model = target.model
    tied = isinstance(init, BuiltInHead) and target.head_source is model.embedding_source
    learned, frozen = 14 * model.hidden_size**2, (1 if tied else 2) * model.vocab_size * model.hidden_size  # in weights
    if init:
        sizes = {name: math.prod(tensor.shape) for name, tensor in init.tensors.items()}
        frozen += sum(size for name, size in sizes.items() if EXPERTS in name)
        tables = (EXPERTS, "embed_tokens", "lm_head")
        learned = sum(size for name, size in sizes.items() if not any(part in name for part in tables))
    # The weights, the optimiser's state, the gradients and two copies; and answers worked on side by side.
    needed = 4 * 7 * learned + min(4 * 8 * learned, SPARE_BYTES) + _SLACK
    needed += working_type(torch.device("cpu")).itemsize * frozen
    page = sum(target.backend.page_bytes(kind, layers, "float16") for kind, layers in target.cache.counts.items())
    needed += config.kept_prefixes + config.concurrency * page * pages_for(max(len(each.tokens) for each in taught))
    needed += target.weight_bytes  # Being mapped, they count as available, but they must stay.
    room = int(_MEMORY_SHARE * (available := available_memory())) - needed
    if room < _LEAST_EXAMPLES:
        raise InputError(
            f"Learning needs about {format_size((needed + _LEAST_EXAMPLES) / _MEMORY_SHARE)} of free memory, and "
            f"{format_size(available)} is available. Close other programs, or use a larger machine."
        )
    return min(room, _MOST_EXAMPLES)


def _beside(teacher: Teacher, info: CheckpointInfo) -> CheckpointInfo:
    return replace(info, backend=teacher.target.backend, config=replace(info.config, concurrency=1))
