"""A training run from start to finish."""

import math
import random
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from outrider.backends.torch.backend import TorchBackend
from outrider.drafters.records import record_trained
from outrider.drafters.registry import known_drafter, name_of
from outrider.errors import InputError
from outrider.machine import format_size, physical_cores, processor_name
from outrider.models.registry import LoadedTarget
from outrider.text.terminal import counted
from outrider.text.training_prompts import read_training_prompts
from outrider.training import report
from outrider.training.folder import Measurement, RunFolder, RunState
from outrider.training.learner import Learner, Ranks
from outrider.training.lineage import Lineage
from outrider.training.options import TrainingOptions
from outrider.training.plan import Budget, Rates, make_plan, probe
from outrider.training.prompts import FilePrompts, InventedPrompts, PromptSource, digest_of, seed_for
from outrider.training.speculators import target_name, vllm_obstacle
from outrider.training.teacher import Example, Teacher
from outrider.training.writer import Writer

# Of the tokens written, at most. Only a time budget pays for writing these, and for measuring on them.
_HELD_OUT_SHARE, _TIMED_HELD_OUT_SHARE = 0.1, 0.03
_CLOSING_SHARE = 0.03  # of a time budget, kept for the last measurement and the report

MEASUREMENTS = 10
CHECKPOINT_SECONDS = 60.0
_LARGEST_WAVE = 256  # prompts
_MOST_UNUSABLE = 2000  # prompts, before any answer


def train(
    options: TrainingOptions, say: Callable[[str], None], show: Callable[[float, RunState], None]
) -> dict[str, Any] | None:
    """Returns the run's summary; on ranks other than the leader, None."""
    started = time.monotonic()
    ranks, folder = Ranks(options.device), RunFolder(options.output)
    try:
        if not ranks.leads:
            say, show = lambda text: None, lambda share, state: None
        return _train(options, ranks, folder, say, show, started)
    finally:
        folder.release()
        ranks.close()


def _train(
    options: TrainingOptions,
    ranks: Ranks,
    folder: RunFolder,
    say: Callable[[str], None],
    show: Callable[[float, RunState], None],
    started: float,
) -> dict[str, Any] | None:
    options = replace(options, recipe=folder.resumed(options.recipe))
    listed = read_training_prompts(options.prompts) if options.prompts else None
    settings = _settings(options, listed and digest_of(listed))
    folder.check(settings)
    lineage = Lineage(options)
    threads = options.target.threads or physical_cores(ranks.local_count)
    backend = TorchBackend(ranks.device, threads)
    target = replace(options.target, threads=threads)
    if options.device != "cpu":
        precision = "bfloat16" if target.precision == "auto" else target.precision
        target = replace(target, backend="torch", device=ranks.device, precision=precision)
    teacher = Teacher(target, lineage.choose_aux_layers)
    prompts: PromptSource = (
        FilePrompts(listed, teacher, options.recipe.held_out, options.seed)
        if listed
        else InventedPrompts(teacher, options.seed)
    )

    first = lineage.earlier.integer("next_prompt", 0, minimum=0)  # so that a continued run sees new prompts
    state, saved = folder.load_checkpoint() or (RunState(first_prompt=first, next_prompt=first), {})
    trial = Learner(lineage.throwaway_student(backend), options.recipe, ranks)
    if options.compact:
        lineage.check_compact(trial.student)
    rates = probe(teacher, trial, options, ranks.count)
    seconds = options.minutes and options.minutes * 60 * (1 - _CLOSING_SHARE)
    budget = Budget(options.tokens, seconds, options.recipe.epochs, Rates(*map(ranks.agree, vars(rates).values())))
    plan = make_plan(teacher, trial, options, budget, state)
    del trial
    say(f"Resuming at {budget.spent(state):.0%}. {plan}" if state.held_out else str(plan))
    if obstacle := vllm_obstacle(lineage.config):
        say(f"This drafter will run in outrider, but not properly in vLLM: {obstacle}.")
    if not state.held_out:
        _check_disk(options, plan.disk)
    ranks.wait()
    if ranks.leads:
        folder.claim(settings)

    writer = Writer(options, teacher, prompts, folder.buffer, ranks)
    trainer = Trainer(options, state, budget, ranks, folder, writer, lineage, backend, show, ticked_at=started)
    share = _HELD_OUT_SHARE if options.tokens else _TIMED_HELD_OUT_SHARE
    affordable = int(share * plan.tokens / options.recipe.answer_tokens)
    trainer.run(saved, held_out=min(options.recipe.held_out, max(affordable, 4)))
    if not ranks.leads:
        return None

    held_out = [example.tokens[: example.prompt_length].tolist() for example in map(writer.example, state.held_out)]
    processor = f"{processor_name()}, {counted(threads, 'thread')}"
    summary = {
        "method": lineage.method,
        "target": target_name(teacher.target.checkpoint),
        "precision": teacher.driver.precision,
        "machine": processor if options.device == "cpu" else options.device,
        "prompts": options.prompts and options.prompts.name,
        "recipe": asdict(options.recipe),
        "next_prompt": state.next_prompt,
        "total_written_tokens": state.written_tokens + int(lineage.earlier.number("total_written_tokens", 0)),
        "total_seconds": state.seconds + lineage.earlier.number("total_seconds", 0),
        "history": list(map(asdict, state.history)),
        "served": asdict(report.serve(target, folder.path, held_out, options.recipe.answer_tokens)),
    }
    report.write_card(folder.path, summary)
    report.plot_curve(folder.path, state.history)
    folder.finish(summary)
    say(_make_default(folder.path, teacher.target, str(target.lora) if target.lora else None))
    return summary


def _make_default(drafter: Path, target: LoadedTarget, adapter: str | None) -> str:
    """Returns what to tell the user, since the drafter that gives way may be the better one."""
    former = known_drafter(target.outline, target.backend, "auto", [adapter] if adapter else [], download=False)
    try:
        record_trained(drafter, target.checkpoint, adapter)
    except OSError as error:
        return f"Warning: cannot note the drafter for `auto` ({error}). Name it with --drafter {drafter}."
    taken = "From now on --drafter auto takes it for this model, as long as it stays in that folder."
    if not former or former.name == str(drafter.resolve()):
        return taken
    name = name_of(former, target.checkpoint)
    return f"{taken} Until now it took {name}, which may be faster: give each to `outrider bench --drafter`."


def _settings(options: TrainingOptions, prompts: object) -> dict[str, Any]:
    """What a resumed run must share with its first part. The budget and the learning rate may be changed."""
    recipe = {name: value for name, value in asdict(options.recipe).items() if name != "learning_rate"}
    target = options.target
    named = {"model": target.model, "precision": target.precision, "lora": target.lora, "init": options.init}
    plain = {"method": options.method, "seed": options.seed, "compact": options.compact, "prompts": prompts or None}
    return {**{name: value and str(value) for name, value in named.items()}, **plain, **recipe}


def _check_disk(options: TrainingOptions, needed: int) -> None:
    existing = next(path for path in (options.output.absolute(), *options.output.absolute().parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise InputError(
            f"The run needs about {format_size(needed)} of disk, but {existing} has {format_size(free)} free. "
            "Lower --max-disk, or free some space."
        )


@dataclass
class Trainer:
    """The target fills the buffer, the drafter learns from it, and so on until the budget is spent."""

    options: TrainingOptions
    state: RunState
    budget: Budget
    ranks: Ranks
    folder: RunFolder
    writer: Writer
    lineage: Lineage
    backend: TorchBackend
    show: Callable[[float, RunState], None]
    ticked_at: float  # when `state.seconds` was last right
    _learner: Learner | None = field(default=None, init=False)
    _saved_at: float = field(default=0.0, init=False)

    def run(self, saved: dict[str, Tensor], held_out: int) -> None:
        state = self.state
        if saved:
            self.learner.restore(saved)
            saved.clear()  # for its memory
        if not state.held_out:
            self.writer.write_held_out(state, held_out)
        self._tick()
        while not state.finished:
            if state.cycle_full:
                self._learn()
            else:
                self._write()
            self.show(self.budget.spent(state), state)
            if state.finished or state.seconds - self._saved_at >= CHECKPOINT_SECONDS:
                self._save()

    @property
    def learner(self) -> Learner:
        """Made when the first cycle has been written, since a new drafter's vocabulary is chosen from that."""
        if self._learner is None:
            numbers = sorted(self.state.cycle)
            own = (example for _, example in self._own(numbers))
            student = self.lineage.student(
                self.folder, own, map(self.writer.example, numbers), self.backend, self.ranks
            )
            self._learner = Learner(student, self.options.recipe, self.ranks)
        return self._learner

    def _write(self) -> None:
        state, recipe = self.state, self.options.recipe
        typical = state.written_tokens / state.written_answers if state.written_answers else recipe.answer_tokens
        count = math.ceil(self.budget.tokens_to_write(state) / typical)
        if state.cycle and count < (1 if self.budget.tokens else recipe.batch):
            state.cycle_full = state.cycle_is_last = True
            return
        if not state.written_answers and state.next_prompt - state.first_prompt > _MOST_UNUSABLE:
            raise InputError("None of the training prompts can be used: they are too long. Give shorter prompts.")
        written = 0

        def on_answer(tokens: int) -> None:
            nonlocal written
            written += tokens
            self.show(self.budget.spent(state, written, time.monotonic() - self.ticked_at), state)

        # A time budget starts small, until it knows the real rate.
        largest = _LARGEST_WAVE if self.budget.tokens or state.written_answers else _LARGEST_WAVE // 4
        self.writer.write_wave(state, max(min(count, largest), 1), on_answer)
        state.writing_seconds += self._tick()

    def _learn(self) -> None:
        state, recipe, learner = self.state, self.options.recipe, self.learner
        if not state.history:
            self._measure()
        steps_per_epoch = math.ceil(len(state.cycle) / recipe.batch)
        epoch, index = divmod(state.cycle_steps, steps_per_epoch)
        order = sorted(state.cycle)
        random.Random(seed_for(self.options.seed, f"order {order[0]}", epoch)).shuffle(order)
        batch = order[index::steps_per_epoch]
        tokens = sum(state.cycle[number] for number in batch)
        seeded = ((seed_for(self.options.seed, f"step {state.steps}", n), example) for n, example in self._own(batch))
        state.loss_sum += learner.step(seeded, tokens, state.steps + 1, self._progress())
        state.loss_tokens += tokens
        state.trained_tokens += tokens
        state.steps += 1
        state.cycle_steps += 1
        state.training_seconds += self._tick()

        cycle_done = state.cycle_steps >= recipe.epochs * steps_per_epoch
        if cycle_done:  # Learning may have been quicker than foreseen, and have left time for more answers.
            least = 1 if self.budget.tokens else recipe.batch * recipe.answer_tokens
            state.cycle_is_last = self.budget.tokens_to_write(state) < least
        # Under a time budget, the last cycle is simply repeated for as long as there is time.
        state.finished = cycle_done and state.cycle_is_last if self.budget.tokens else self._progress() >= 1
        if state.finished or self._progress() >= state.next_measurement:
            self._measure()
        if cycle_done and not state.cycle_is_last and not state.finished:
            state.cycle, state.cycle_bytes, state.cycle_steps, state.cycle_full = {}, 0, 0, False
            self._save()  # first, so that no checkpoint names answers that are gone
            self.writer.buffer.keep_from(state.next_prompt)

    def _measure(self) -> None:
        state, best = self.state, self.state.best
        found = self.learner.acceptance(example for _, example in self._own(state.held_out))
        if self.ranks.leads and (best is None or found.tokens_per_round > best.tokens_per_round):
            self.lineage.save(self.learner.student, self.folder.path)
        self._tick()
        loss = state.loss_sum / state.loss_tokens if state.loss_tokens else None
        state.history.append(
            Measurement(
                state.trained_tokens,
                state.written_tokens,
                state.seconds,
                loss,
                found.tokens_per_round,
                found.first_guess,
            )
        )
        state.loss_sum, state.loss_tokens = 0.0, 0
        following = (math.floor(self._progress() * MEASUREMENTS) + 1) / MEASUREMENTS
        state.next_measurement = following if following < 1 else 2.0  # the end has its own
        self._save()

    def _own(self, numbers: list[int]) -> Iterator[tuple[int, Example]]:
        return ((number, self.writer.example(number)) for number in numbers if self.ranks.owns(number))

    def _progress(self) -> float:
        return self.budget.progress(self.state)

    def _tick(self) -> float:
        """Every rank takes the leader's clock, so that all make the same decisions."""
        now = time.monotonic()
        seconds, self.ticked_at = self.ranks.agree(now - self.ticked_at), now
        self.state.seconds += seconds
        return seconds

    def _save(self) -> None:
        if self.ranks.leads:
            self.folder.save_checkpoint(self.state, self._learner.tensors if self._learner else {})
        self._tick()
        self._saved_at = self.state.seconds
