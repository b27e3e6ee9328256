"""The Python API."""

import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, overload

from outrider import progress as bars
from outrider.chat.plain_request import plain_request, rendered
from outrider.chat.replies import Delta, Reply, ReplyReader, chat_request
from outrider.chat.turn import start
from outrider.engine.config import EngineConfig
from outrider.engine.loading import load, meet, resolve
from outrider.engine.prompts import Prompt
from outrider.engine.request import Request
from outrider.engine.results import Piece, Result
from outrider.engine.sampling import SamplingParams
from outrider.errors import InputError

if TYPE_CHECKING:  # Only those who use asyncio should wait for its import.
    from outrider.engine.asynchronous import AsyncDriver

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]
EachParams = SamplingParams | Sequence[SamplingParams] | None


class ChatOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str
    reasoning: bool | str | None


class LLM:
    """A model and its drafter, ready to generate. Calls from several threads or tasks are batched together.

    Each method that generates has a twin for asyncio, such as `achat`. Cancelling that aborts its requests.

    Args:
        model: `OWNER/REPO[:QUANT][@REVISION]`, a folder, a GGUF file or `ollama:NAME`. By default the target that the
            drafter names, or SmolLM2-360M-Instruct.
        drafter: `auto`, `none`, `recycle`, `ngram`, `bundled`, `mtp`, or a drafter or a small model, named likewise.
        draft_tokens: Switches the planner off, and drafts one chain of this length every round.
        precision: `auto`, `int8`, `int4`, `bfloat16` or `float32`, which rounds nothing anywhere.
        drafter_precision: The same for the drafter. It affects only the speed.
        backend: `native`, `triton` or `torch`. By default the first on a CPU, the second on one GPU, else the last.
        device: `cpu`, or a PyTorch device such as `cuda`.
        threads: By default, one for each performance core that the process may use.
        max_context: The most tokens of prompt and answer together; by default, the model's own limit.
        kv_memory: The size of the KV cache, in bytes or as text such as `2GiB`.
        concurrency: The most requests in one pass.
        kv_precision: `auto`, `float32`, `float16`, `k16v8` (16-bit keys and 8-bit values), `int8` or `float8`.
        lora: A PEFT adapter for all requests, or several by name, of which `SamplingParams.lora` chooses.
        drafter_options: Corrections to the drafter's config, as `outrider inspect` suggests them.
        remember: Keep the prompt cache, and what drafting learns, on disk for later processes.
        compile: Fuse the torch back end's ops with `torch.compile`.
        tensor_parallel: Split each layer over this many ranks.
        pipeline_parallel: Split the layers into this many stages.
        expert_parallel: Give each rank of `tensor_parallel` whole experts.

    Raises:
        InputError: If anything is wrong with these or with the files that they name.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        drafter: str | os.PathLike[str] = "auto",
        *,
        draft_tokens: int | None = None,
        precision: str = "auto",
        drafter_precision: str = "auto",
        backend: str | None = None,
        device: str = "cpu",
        threads: int | None = None,
        max_context: int | None = None,
        kv_memory: int | str | None = None,
        concurrency: int = 16,
        kv_precision: str = "auto",
        lora: str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None = None,
        drafter_options: Mapping[str, Any] | None = None,
        remember: bool = False,
        compile: bool = False,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
        expert_parallel: bool = False,
    ) -> None:
        config = EngineConfig(**{name: value for name, value in locals().items() if name != "self"})
        meet(config)
        self._driver = load(resolve(config))

    def generate(
        self, prompts: str | Sequence[Prompt], params: EachParams = None, *, progress: bool = True
    ) -> list[Result]:
        """Answer each prompt: raw text, chat messages, token ids, or an array of embeddings. All are checked first.

        With `progress`, several prompts get a bar, if this is the main thread and standard error is a terminal.
        """
        requests = self._requests(prompts, params)
        with closing(self._run(requests, progress)) as pieces:
            results = {request: piece.result for request, piece in pieces if piece.result}
        return [results[request] for request in requests]

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Generator[Piece, None, None]:
        """Yield one answer token by token. Closing the iterator cancels the rest."""
        return self._stream(self._request(prompt, params), lambda piece: piece)

    @overload
    def chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Reply: ...
    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        params: EachParams = None,
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]: ...
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: EachParams = None,
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> Reply | list[Reply]:
        """The assistant's next turn in a conversation, or in each of a list of them.

        Args:
            messages: In OpenAI's form. Append a reply's `message` to go on.
            params: For all conversations, or one for each.
            progress: As in `generate`.
            tools: In OpenAI's form, or only the functions inside that.
            tool_choice: `auto`, `none`, `required`, or the name of the one tool to call.
            reasoning: Whether to think, or an effort such as `low`. By default, as the model's template has it.
        """
        readers, replies = self._readers(messages, params, options), {}
        with closing(self._run(list(readers), progress)) as pieces:
            for request, piece in pieces:
                if reply := readers[request].feed(piece).reply:
                    replies[request] = reply
        return [replies[request] for request in readers] if _are_several(messages) else replies.popitem()[1]

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Generator[Delta, None, None]:
        """Yield one reply token by token. Closing the iterator cancels the rest."""
        reader = self._reader(messages, params, options)
        return self._stream(reader.request, reader.feed)

    async def agenerate(self, prompts: str | Sequence[Prompt], params: EachParams = None) -> list[Result]:
        requests = await _on_a_thread(lambda: self._requests(prompts, params))
        async with aclosing(self._async.generate(requests)) as pieces:
            results = {request: piece.result async for request, piece in pieces if piece.result}
        return [results[request] for request in requests]

    async def astream(self, prompt: Prompt, params: SamplingParams | None = None) -> AsyncGenerator[Piece, None]:
        request = await _on_a_thread(lambda: self._request(prompt, params))
        async with aclosing(self._async.generate([request])) as pieces:
            async for _, piece in pieces:
                yield piece

    @overload
    async def achat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> Reply: ...
    @overload
    async def achat(
        self, messages: Sequence[Messages], params: EachParams = None, **options: Unpack[ChatOptions]
    ) -> list[Reply]: ...
    async def achat(
        self, messages: Messages | Sequence[Messages], params: EachParams = None, **options: Unpack[ChatOptions]
    ) -> Reply | list[Reply]:
        readers, replies = await _on_a_thread(lambda: self._readers(messages, params, options)), {}
        async with aclosing(self._async.generate(readers)) as pieces:
            async for request, piece in pieces:
                if reply := readers[request].feed(piece).reply:
                    replies[request] = reply
        return [replies[request] for request in readers] if _are_several(messages) else replies.popitem()[1]

    async def astream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Delta, None]:
        reader = await _on_a_thread(lambda: self._reader(messages, params, options))
        async with aclosing(self._async.generate([reader.request])) as pieces:
            async for _, piece in pieces:
                yield reader.feed(piece)

    def close(self) -> None:
        """Fail what is unfinished, write what `remember` keeps, and give back the memory, threads and ranks."""
        (self._async if "_async" in vars(self) else self._driver).close()

    async def aclose(self) -> None:
        await _on_a_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    @cached_property
    def _async(self) -> "AsyncDriver":
        from outrider.engine.asynchronous import AsyncDriver

        return AsyncDriver(self._driver)

    def _run(self, requests: Sequence[Request], progress: bool) -> Generator[tuple[Request, Piece], None, None]:
        shown = progress and len(requests) > 1 and threading.current_thread() is threading.main_thread()
        with (
            bars.progress("Generating", len(requests), shown=shown) as advance,
            closing(self._driver.generate(requests, ordered=False)) as pieces,
        ):
            for request, piece in pieces:
                if piece.result:
                    advance(1)
                yield request, piece

    def _stream(self, request: Request, read: Callable[[Piece], T]) -> Generator[T, None, None]:
        """Apart from its callers, so that they check their prompts at once."""
        with closing(self._driver.generate([request])) as pieces:
            for _, piece in pieces:
                yield read(piece)

    def _requests(self, prompts: str | Sequence[Prompt], params: EachParams) -> list[Request]:
        if isinstance(prompts, str):
            prompts = [prompts]
        if not isinstance(prompts, Sequence) or any(isinstance(prompt, Mapping | int) for prompt in prompts):
            raise InputError("generate takes a list of prompts. Put a lone conversation or list of ids inside a list.")
        return [self._request(prompt, own) for prompt, own in _paired(prompts, params)]

    def _request(self, prompt: Prompt, params: object) -> Request:
        checked = _checked(params)
        return plain_request(self._driver, *rendered(self._driver.prompts, prompt), checked)

    def _readers(
        self, messages: Sequence[object], params: EachParams, options: ChatOptions
    ) -> dict[Request, ReplyReader]:
        pairs = _paired(messages if _are_several(messages) else [messages], params)
        return {reader.request: reader for reader in (self._reader(each, own, options) for each, own in pairs)}

    def _reader(self, messages: object, params: object, options: ChatOptions) -> ReplyReader:
        if unknown := options.keys() - ChatOptions.__annotations__:
            raise TypeError(
                f"chat takes no keyword {min(unknown)!r}, but {', '.join(ChatOptions.__annotations__)}. "
                "Sampling settings and json_schema go in a SamplingParams."
            )
        [turn] = start(self._driver, chat_request(messages, _checked(params), **options))
        return ReplyReader(turn)


def _are_several(messages: object) -> bool:
    return isinstance(messages, list | tuple) and (not messages or isinstance(messages[0], list | tuple))


def _paired(prompts: Sequence[T], params: EachParams) -> Iterable[tuple[T, object]]:
    each = params if isinstance(params, Sequence) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise InputError(f"There are {len(prompts)} prompts but {len(each)} SamplingParams. Give one, or one each.")
    return zip(prompts, each, strict=True)


def _checked(params: object) -> SamplingParams:
    if params is not None and not isinstance(params, SamplingParams):
        raise InputError(f"params must be a SamplingParams, not {type(params).__name__}.")
    return params or SamplingParams()


async def _on_a_thread(work: Callable[[], T]) -> T:
    """A template, a long prompt or a schema can take a while."""
    import asyncio

    return await asyncio.to_thread(work)
