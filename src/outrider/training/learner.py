"""One optimiser step over a batch of answers, on any number of threads and ranks."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, distributed

from outrider.errors import InputError
from outrider.training.objective import Acceptance, acceptance_of, loss_of
from outrider.training.options import Recipe
from outrider.training.student import Student
from outrider.training.teacher import Example

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Jordan et al., "Muon: an optimizer for hidden layers in neural networks"
_ADAM_BETAS = 0.9, 0.99

SPARE_BYTES = 2 << 30  # for the gradients of answers that are worked on side by side


class Diverged(InputError):
    """The loss is not finite."""


class Ranks:
    """The processes of a data-parallel run. Started without `torchrun`, there is one."""

    def __init__(self, device: str) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", "1"))
        self.own = int(os.environ.get("RANK", "0"))
        self.local_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if device == "cuda" else device
        if self.count > 1 and not distributed.is_initialized():
            # Small CPU tensors keep the ranks in step even when the gradients are on GPUs.
            distributed.init_process_group("cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo")

    @property
    def leads(self) -> bool:
        return self.own == 0

    def owns(self, number: int) -> bool:
        """Whether this rank writes and learns from that prompt's answer."""
        return number % self.count == self.own

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """In place."""
        if self.count > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)

    def totals(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.long)
        self.add_up([tensor])
        return tensor.tolist()

    def agree(self, value: float) -> float:
        """The leader's value, for anything that a clock decides."""
        tensor = torch.tensor([value if self.leads else 0], dtype=torch.float64)
        self.add_up([tensor])
        return tensor.item()

    def wait(self) -> None:
        self.agree(0)

    def close(self) -> None:
        if self.count > 1:
            distributed.destroy_process_group()


class WorkerPool:
    """Gives each thread an answer of its own.

    Threads that share every op wait for each other thousands of times a step, and all stall when one core is busy.
    """

    def __init__(self, threads: int, most: int) -> None:
        self._size = max(size for size in range(1, max(min(threads, most), 1) + 1) if threads % size == 0)
        self._threads = threads
        self._pool = ThreadPoolExecutor(
            self._size, initializer=torch.set_num_threads, initargs=(threads // self._size,)
        )

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """In order, so that sums of the results do not depend on timing. Only a few are held at once."""
        if self._size == 1:
            yield from map(work, items)
            return
        pending: deque[Future[_Result]] = deque()
        torch.set_num_threads(1)  # for what the caller does with the results meanwhile
        try:
            for item in items:
                pending.append(self._pool.submit(work, item))
                if len(pending) > 2 * self._size:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
            torch.set_num_threads(self._threads)


class Optimiser:
    """Muon for the layers' matrices, and Adam for the rest.

    PyTorch's own Muon always works in bfloat16, which most CPUs only emulate, and on whole matrices, which at our batch
    sizes would cost half as much again as the gradients.
    """

    def __init__(self, parameters: Mapping[str, Tensor], recipe: Recipe) -> None:
        self._parameters = parameters
        self._recipe = recipe
        # The weights as well, since bfloat16 would round small steps away.
        self.state = {name: tensor.detach().float() for name, tensor in parameters.items()}
        for name, tensor in list(self.state.items()):
            moments = ("mean",) if self._is_layer_matrix(name, tensor) else ("mean", "square")
            self.state |= {f"{name}/{moment}": torch.zeros_like(tensor) for moment in moments}

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in (*self.state.items(), *self._parameters.items()):
            tensor.copy_(saved[name])

    def _is_layer_matrix(self, name: str, tensor: Tensor) -> bool:
        return tensor.ndim == 2 and min(tensor.shape) > 1 and "markov_w" not in name

    @torch.no_grad()
    def update(self, name: str, gradient: Tensor, number: int, progress: float) -> None:
        """`number` counts from 1, and `progress` runs from 0 to 1 over the whole budget."""
        recipe = self._recipe
        rate = recipe.learning_rate * max(min(1, progress / recipe.warm_up, (1 - progress) / recipe.cool_down), 0.02)
        weights, mean, square = self._parameters[name], self.state[f"{name}/mean"], self.state.get(f"{name}/square")
        if square is None:
            mean.lerp_(gradient, 1 - recipe.momentum)
            update = _orthogonalised(gradient.lerp_(mean, recipe.momentum).to(weights.dtype), recipe.muon_block)
        else:
            mean.lerp_(gradient, 1 - _ADAM_BETAS[0])
            square.lerp_(gradient.square(), 1 - _ADAM_BETAS[1])
            unbiased = square / (1 - _ADAM_BETAS[1] ** number)
            update = mean / (1 - _ADAM_BETAS[0] ** number) / unbiased.sqrt_().add_(1e-8)
            if "markov_w" in name:
                update *= 10  # a row of these tables is seldom touched
        weights.copy_(self.state[name].sub_(update, alpha=rate))


def _orthogonalised(update: Tensor, block: int) -> Tensor:
    """Bring all singular values near one, in bands of about `block` rows, and scale to the size of Adam's steps."""
    tall = update.shape[0] > update.shape[1]
    x = update.T if tall else update
    bands = max(n for n in range(1, max(len(x) // block, 1) + 1) if len(x) % n == 0)
    x = x.reshape(bands, -1, x.shape[1])
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-20)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    x = x.flatten(0, 1) * (0.2 * math.sqrt(x.shape[2]))
    return x.T if tall else x


def working_type(device: torch.device) -> torch.dtype:
    """That of a student's matrices."""
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


class Learner:
    def __init__(self, student: Student, recipe: Recipe, ranks: Ranks) -> None:
        self.student = student
        self._recipe = recipe
        self._ranks = ranks
        self._device = student.tokens.device
        self._parameters = student.parameters
        self._optimiser = Optimiser(self._parameters, recipe)
        self._mixed = any(tensor.dtype == torch.bfloat16 for tensor in self._parameters.values())
        # A thread holds its gradients, a level's more while they are summed, and those of two answers that wait.
        affordable = SPARE_BYTES // (4 * sum(tensor.nbytes for tensor in self._parameters.values()))
        most = min(affordable, recipe.batch // ranks.count // 2) if self._device.type == "cpu" else 1
        self._pool = WorkerPool(torch.get_num_threads(), most)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that changes from step to step."""
        return self._optimiser.state

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self._optimiser.restore(saved)

    def step(self, examples: Iterable[tuple[int, Example]], tokens: int, number: int, progress: float) -> float:
        """Learn from this rank's (seed, example) pairs of a batch that has `tokens` in all. Returns the summed loss."""
        total = torch.zeros(1, device=self._device)
        gradients = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in self._parameters.values()]
        for found in self._pool.map(partial(self._loss_and_gradients, tokens), examples):
            for tensor, part in zip((total, *gradients), found, strict=False):
                if part is not None:
                    tensor += part
        self._ranks.add_up([total, *gradients])
        if not math.isfinite(total.item() + sum(gradient.sum().item() for gradient in gradients)):
            raise Diverged(
                f"The loss is not finite at step {number}. The last good checkpoint is intact: "
                "repeat the command with a lower --learning-rate to go on from it."
            )
        named = sorted(zip(self._parameters, gradients, strict=True), key=lambda pair: -pair[1].numel())
        list(self._pool.map(lambda pair: self._optimiser.update(pair[0], pair[1], number, progress), named))
        return total.item()

    def _loss_and_gradients(self, tokens: int, seeded: tuple[int, Example]) -> tuple[Tensor | None, ...]:
        seed, example = seeded
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._mixed):
            loss = loss_of(self.student, example.to(self._device), self._recipe, torch.Generator().manual_seed(seed))
        if loss is None:
            return ()
        return loss.detach(), *torch.autograd.grad(loss / tokens, list(self._parameters.values()), allow_unused=True)

    def acceptance(self, examples: Iterable[Example]) -> Acceptance:
        """Over all ranks' examples."""
        own = sum(self._pool.map(self._acceptance, examples), Acceptance())
        return Acceptance(*self._ranks.totals([own.tokens, own.rounds, own.first_hits]))

    def _acceptance(self, example: Example) -> Acceptance:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._mixed):
            return acceptance_of(self.student, example.to(self._device))
