"""GGUF files, which hold a model's config, tokenizer, chat template and weights in one."""

from outrider.checkpoints.gguf.checkpoint import GgufCheckpoint
from outrider.checkpoints.gguf.summary import role_of

__all__ = ["GgufCheckpoint", "role_of"]
