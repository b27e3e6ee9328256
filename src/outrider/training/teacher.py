"""The target writes or reads answers through the batched engine, and hands over its features in the same passes."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.checkpoints.matrices import Floats
from outrider.checkpoints.rotation import read_rotation
from outrider.drafters.protocol import Context, Drafter, LoadedDrafter
from outrider.engine.config import EngineConfig
from outrider.engine.loading import load_checkpoint, resolve_checkpoint
from outrider.engine.request import Request
from outrider.engine.sampling import SamplingParams
from outrider.models.registry import LoadedTarget

TOP_TOKENS = 20

FEATURE_TYPE = torch.bfloat16  # float16 would overflow on the outliers of some models
_SHARED_TOKENS = 1024  # at most, of the system prompt that all prompts start with


@dataclass(frozen=True)
class Example:
    """An answer of the target, with what it computed on the way."""

    tokens: Tensor  # the prompt and then the answer
    features: Tensor  # of every position but the last
    top_tokens: Tensor  # [answer length, TOP_TOKENS]: what the target thought likeliest for each token of the answer
    top_logprobs: Tensor

    @property
    def answer_length(self) -> int:
        return len(self.top_tokens)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.answer_length

    def to(self, device: torch.device) -> "Example":
        """In the types that training computes with."""
        tokens, top_tokens = self.tokens.to(device, torch.long), self.top_tokens.to(device, torch.long)
        return Example(tokens, self.features.to(device, torch.float32), top_tokens, self.top_logprobs.to(device))


class Text(NamedTuple):
    """An answer that exists already."""

    tokens: list[int]  # the prompt, of at least one token, and then the answer
    prompt_length: int
    adapter: int = -1


class _Recorder(Drafter):
    """Never proposes; only collects."""

    def __init__(self) -> None:
        self.features: dict[Context, list[Floats]] = {}
        self.shared: dict[bytes, tuple[list[int], Floats]] = {}  # by salt: an earlier prompt's start, and its features

    def start(self, context: Context, reusable: Sequence[int]) -> int:
        if context not in self.features:
            return reusable[-1]
        # Where the target skips a prefix, its features must come from an earlier request.
        tokens, features = self.shared.get(context.salt, ([], np.empty((0, 0), np.float32)))
        length = max(n for n in reusable if n <= len(tokens) and context.tokens[:n] == tokens[:n])
        self.features[context] = [features[:length]] if length else []
        return length

    def observe(self, context: Context, features: Floats) -> None:
        if context in self.features:
            self.features[context].append(features)


class Teacher:
    def __init__(self, options: EngineConfig, choose_aux_layers: Callable[[LoadedTarget], Sequence[int]]) -> None:
        self._recorder = _Recorder()

        def recorder(target: LoadedTarget) -> LoadedDrafter:
            self._recorder.aux_layers = choose_aux_layers(target)
            return LoadedDrafter(lambda cache: self._recorder)

        self.driver = load_checkpoint(resolve_checkpoint(replace(options, drafter="none")), recorder)
        self.target = self.driver.target
        self.feature_width = len(self._recorder.aux_layers) * self.target.model.hidden_size
        self._rotation = read_rotation(self.target.checkpoint, self.target.model.hidden_size)

    def write(self, prompts: Sequence[list[int]], params: Sequence[SamplingParams]) -> list[list[int]]:
        """Only the tokens."""
        requests = [self.driver.request(prompt, own) for prompt, own in zip(prompts, params, strict=True)]
        return [result.token_ids for result in self.driver.results(requests)]

    def answer(self, prompts: Iterable[list[int]], params: Iterable[SamplingParams]) -> Iterator[tuple[int, Example]]:
        """Yield each prompt's index and example, as they finish. The order does not affect their contents."""
        top = min(TOP_TOKENS, self.target.model.vocab_size)
        indices: dict[Request, int] = {}

        def requests() -> Iterator[Request]:
            """Made and dropped as they go, so that memory depends on the concurrency alone."""
            for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
                indices[request := self.driver.request(prompt, replace(own, top_logprobs=top))] = index
                self._recorder.features[request.context] = []
                yield request

        for request, piece in self.driver.generate(requests(), ordered=False):
            if piece.result:
                yield indices.pop(request), self._example(request, request.tokens, piece.result.top_logprobs)

    def read(self, texts: Iterable[Text]) -> Generator[tuple[int, Example], None, None]:
        """The same from existing answers, by prefill alone. Each must leave room in the context for one more token."""
        params = SamplingParams(max_tokens=1, top_logprobs=min(TOP_TOKENS, self.target.model.vocab_size))
        taken: dict[Request, tuple[int, Text]] = {}

        def requests() -> Iterator[Request]:
            for index, text in enumerate(texts):
                taken[request := self.driver.request(text.tokens, params)] = index, text
                self.driver.choose_adapter(request, text.adapter)
                # The prompt's own tokens count as scored, so the head skips them and the cache may supply them.
                request.prompt_scores = [(0.0, {})] * (text.prompt_length - 1)
                self._recorder.features[request.context] = []
                yield request

        with closing(self.driver.generate(requests(), ordered=False)) as pieces:
            for request, _ in pieces:
                index, text = taken.pop(request)
                alternatives = [top for _, top in (request.prompt_scores or ())[text.prompt_length - 1 :]]
                yield index, self._example(request, text.tokens, alternatives)

    def _example(self, request: Request, tokens: list[int], alternatives: Sequence[Mapping[int, float]]) -> Example:
        features = np.concatenate(self._recorder.features.pop(request.context))[: len(tokens) - 1]
        shared = min(_SHARED_TOKENS, len(features))
        self._recorder.shared[request.context.salt] = tokens[:shared], features[:shared].copy()
        if self._rotation:  # Drafters are kept unrotated, so that they fit the original model too.
            features = self._rotation.undo(features.reshape(-1, len(self._rotation.q))).reshape(features.shape)
        return Example(
            tokens=torch.tensor(tokens, dtype=torch.int32),
            features=torch.from_numpy(features).to(FEATURE_TYPE),
            top_tokens=torch.tensor([list(row) for row in alternatives], dtype=torch.int32),
            top_logprobs=torch.tensor([list(row.values()) for row in alternatives]),
        )
