"""The texts that a drafter learns from in use: its model's traffic, and general ones."""

import random
from collections.abc import Iterator

from outrider.drafters.recycle.seed import passages
from outrider.drafters.traffic import Exchange
from outrider.engine.prompts import PromptReader
from outrider.training.teacher import Text

_REQUEST = "Answer a question of your own choosing, on any subject."
_LEAD = 6  # tokens of a passage that only set its subject
_LONGEST_PASSAGE = 128  # tokens. Many subjects keep more from being forgotten than long answers do.


def can_read(reader: PromptReader, exchange: Exchange) -> bool:
    tokens = exchange.tokens
    return len(tokens) < reader.longest and bool(0 <= tokens.min() <= tokens.max() < reader.vocab_size)


def text_of(exchange: Exchange) -> Text:
    return Text(exchange.tokens.tolist(), exchange.prompt_length, exchange.adapter)


def general_texts(reader: PromptReader, seed: int, adapter: int = -1) -> Iterator[Text]:
    """The answers that come with `recycle`. Whoever wrote them, it is the target's probabilities that are learned."""
    if not (tokenizer := reader.tokenizer):
        return
    asked = [{"role": "user", "content": _REQUEST}]
    prompt = tokenizer.encode_chat(asked) if tokenizer.has_chat_template else tokenizer.encode("")
    random.Random(seed).shuffle(shuffled := passages())
    for passage in shuffled:
        tokens = [*prompt, *tokenizer.encode(passage, special_tokens=False)[:_LONGEST_PASSAGE]][: reader.longest - 1]
        if len(tokens) > len(prompt) + 2 * _LEAD and max(tokens) < reader.vocab_size:
            yield Text(tokens, len(prompt) + _LEAD, adapter)
