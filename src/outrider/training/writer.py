"""Has the target answer numbered prompts into a buffer of bounded size on disk."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save

from outrider.engine.sampling import SamplingParams
from outrider.errors import InputError
from outrider.machine import format_size
from outrider.training.folder import RunState, write_atomically
from outrider.training.learner import Ranks
from outrider.training.options import TrainingOptions
from outrider.training.prompts import PromptSource, digest_of, seed_for
from outrider.training.teacher import TOP_TOKENS, Example, Teacher

_HEADER_BYTES = 4096  # and the slack of a file system's block


def stored_bytes(prompt_length: int, answer_length: int, feature_width: int) -> int:
    """At most."""
    return (
        (prompt_length + answer_length) * (2 * feature_width + 4) + answer_length * TOP_TOKENS * 8 + 2 * _HEADER_BYTES
    )


class Buffer:
    """One file for each example, named by its prompt's number."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, number: int, example: Example) -> None:
        write_atomically(self._path(number), save(vars(example)), durable=False)

    def get(self, number: int) -> Example | None:
        """None if it is missing or damaged, in which case it can be made again."""
        try:
            tensors = load(self._path(number).read_bytes())
            return Example(*(tensors[field.name] for field in fields(Example)))
        except (FileNotFoundError, SafetensorError, KeyError):
            return None

    def keep_from(self, first: int) -> None:
        """Remove the training examples before that one. Held-out ones have negative numbers, and stay."""
        for path in self._folder.glob("*.safetensors"):
            if path.stem.isdigit() and int(path.stem) < first:
                path.unlink(missing_ok=True)

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.safetensors"


class Writer:
    """All ranks call each method together, and come to the same state."""

    def __init__(
        self, options: TrainingOptions, teacher: Teacher, prompts: PromptSource, folder: Path, ranks: Ranks
    ) -> None:
        self._options = options
        self._teacher = teacher
        self._prompts = prompts
        self.buffer = Buffer(folder)
        self._ranks = ranks

    def write_held_out(self, state: RunState, count: int) -> None:
        numbers = range(-min(count, self._prompts.held_out_limit()), 0)
        lengths, state.held_out_bytes, _ = self._write(state, numbers, self._options.max_disk // 4, lambda tokens: None)
        state.held_out = list(lengths)
        if not lengths:
            raise InputError("None of the held-out prompts can be used: they are too long. Give shorter prompts.")

    def write_wave(self, state: RunState, count: int, on_answer: Callable[[int], None]) -> None:
        """Add up to `count` answers to the cycle, and mark it full if one might not have fitted."""
        room = self._options.max_disk - state.held_out_bytes - state.cycle_bytes
        numbers = range(state.next_prompt, state.next_prompt + count)
        lengths, size, state.next_prompt = self._write(state, numbers, room, on_answer, may_be_full=bool(state.cycle))
        state.cycle |= lengths
        state.cycle_bytes += size
        # Answers are mostly shorter than the room that was set aside for them, so only a wave that adds none ends it.
        state.cycle_full = state.next_prompt == numbers.start
        state.written_answers += len(lengths)
        state.written_tokens += sum(lengths.values())

    def example(self, number: int) -> Example:
        """For this rank alone. One that was lost, as in a power cut, is written again."""
        if (example := self.buffer.get(number)) is None:
            [(_, example)] = self._teacher.answer(self._prompts.tokens([number]), [self._params(number)])
            self.buffer.put(number, example)
        return example

    def _write(
        self, state: RunState, numbers: range, room: int, on_answer: Callable[[int], None], *, may_be_full: bool = False
    ) -> tuple[dict[int, int], int, int]:
        """The answers' lengths by number, their size on disk, and the first number that was left for lack of room."""
        own = [number for number in numbers if self._ranks.owns(number)]
        prompts = dict(zip(own, self._prompts.tokens(own), strict=True))
        sizes = dict(zip(numbers, self._ranks.totals([len(prompts.get(n, ())) for n in numbers]), strict=True))
        digests = self._ranks.totals([digest_of(prompts[n]) if prompts.get(n) else 0 for n in numbers])
        # A model with little to say may invent nothing new, and then repeats must do.
        seen = set(state.seen)
        repeats = self._prompts.repeats or all(digest in seen for digest in digests if digest)

        chosen: list[int] = []
        end, width = numbers.stop, self._teacher.feature_width
        for number, digest in zip(numbers, digests, strict=True):
            if not digest or (digest in seen and not repeats):
                continue
            if (needed := stored_bytes(sizes[number], self._options.recipe.answer_tokens, width)) > room:
                if not chosen and not may_be_full:
                    raise InputError(
                        f"--max-disk is {format_size(self._options.max_disk)}, but one answer alone may take "
                        f"{format_size(needed)}. Raise it to at least ten times that."
                    )
                end = number
                break
            room -= needed
            chosen.append(number)
            if not repeats:
                seen.add(digest)
                state.seen.append(digest)

        lengths = self._answer([number for number in chosen if number in prompts], prompts, on_answer)
        lengths = dict(zip(chosen, self._ranks.totals([lengths.get(number, 0) for number in chosen]), strict=True))
        return lengths, sum(stored_bytes(sizes[number], length, width) for number, length in lengths.items()), end

    def _answer(
        self, numbers: Sequence[int], prompts: dict[int, list[int]], on_answer: Callable[[int], None]
    ) -> dict[int, int]:
        # A run that was stopped in the middle of a wave has left some of these behind.
        lengths = {number: found.answer_length for number in numbers if (found := self.buffer.get(number))}
        missing = [number for number in numbers if number not in lengths]
        for index, example in self._teacher.answer([prompts[n] for n in missing], list(map(self._params, missing))):
            self.buffer.put(missing[index], example)
            lengths[missing[index]] = example.answer_length
            on_answer(example.answer_length * self._ranks.count)
        return lengths

    def _params(self, number: int) -> SamplingParams:
        params = self._options.recipe.sampling(seed_for(self._options.seed, "answer", number))
        return replace(params, temperature=0) if number < 0 else params
