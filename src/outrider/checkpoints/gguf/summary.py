"""What a GGUF's header says of it, whether or not it can be run."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Literal

from outrider.checkpoints.config import Config
from outrider.checkpoints.gguf.architectures import DRAFTERS
from outrider.checkpoints.gguf.container import Container, read_container
from outrider.checkpoints.gguf.hybrids import is_lone_head
from outrider.checkpoints.gguf.ollama import as_llama_cpp_writes
from outrider.checkpoints.gguf.tensors import text_tensors, type_name

# By `general.file_type`. The commonest type would not do: rows that are no multiple of 256 fall back to other types.
_MIXTURES = {
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    21: "Q2_K_S",
    25: "IQ4_NL",
    30: "IQ4_XS",
    38: "MXFP4",
}
_REPOSITORY_KEYS = ("source.repo_url", "source.url", "source.huggingface.repository")
_REPOSITORY = re.compile(r"(?:https?://(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)/?")


def role_of(path: Path) -> Literal["model", "drafter", "other"]:
    """Other files are adapters, vision towers, vocabularies and the like."""
    container = as_llama_cpp_writes(read_container(path))
    keys, tensors = container.keys, text_tensors(container)
    architecture = keys.text("general.architecture", "")
    is_model = bool(tensors) and keys.text("general.type", "model") == "model" and architecture != "clip"
    is_drafter = architecture in DRAFTERS or is_lone_head(container)
    return "other" if not is_model else "drafter" if is_drafter else "model"


def quantisation(container: Container) -> str:
    """As the file's name would give it, such as Q4_K_M or F16."""
    weights: Counter[int] = Counter()
    for tensor in text_tensors(container):
        weights[tensor.type] += math.prod(tensor.shape)
    commonest = type_name(weights.most_common(1)[0][0]) if weights else ""
    return _MIXTURES.get(container.keys.integer("general.file_type", 0, minimum=0), commonest)


def original_names(keys: Config) -> tuple[str, ...]:
    """What the model may have been called before it was converted, the likeliest first. They are only hints.

    `general.base_model` is not among them, since it often names the model that this one was tuned from.
    """

    def text(key: str) -> str:
        value = keys.values.get(f"general.{key}")
        return value if isinstance(value, str) else ""

    def repository(key: str) -> str:
        return match[1] if (match := _REPOSITORY.fullmatch(text(key))) else ""

    names = [
        *map(repository, _REPOSITORY_KEYS),
        text("name"),
        "-".join(filter(None, map(text, ("basename", "size_label", "finetune")))) if text("basename") else "",
    ]
    return tuple(dict.fromkeys(name.replace(" ", "-") for name in names if name))
