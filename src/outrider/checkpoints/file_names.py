"""What names tell: which model a quantised copy was made from, and which of many GGUF files is meant."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePath, PurePosixPath

from outrider.checkpoints.tensor import some_of
from outrider.errors import InputError

# Any other ending, such as -Base or -Instruct, makes another model.
_QUANTISED = re.compile(
    r"[-_.](awq|gptq|quarot|quanti[sz]ed|dynamic|static|block|(nv|mx)?fp\d+(_moe)?|b?f(16|32)|int\d|w\d+(a\d+)?|\dbit"
    r"|g\d+|hf|gguf|[it]?q\d(_[a-z\d]{1,3})*|ud|i1|imat(rix)?|\d{5}-of-\d{5})$"
)
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_TAG = re.compile(r"[-_.]((?:ud-)?[it]?q\d(?:_[a-z\d]{1,3})*|b?fp?(?:16|32)|mxfp4(?:_moe)?)\.gguf$", re.IGNORECASE)
# Further on in a name, MTP means a whole model that has kept its head.
_DRAFTER = re.compile(r"^mtp(?=-)|(?:^|[-_.])(eagle3|dflash|dspark)(?=[-_.]|$)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|^\.|(^|[-_.])imatrix\.gguf$|^imatrix", re.IGNORECASE)
# When none is asked for. The first two are llama.cpp's choice.
_USUAL_TAGS = ("Q4_K_M", "Q8_0", "Q4_K_S", "Q4_0", "IQ4_XS", "MXFP4", "Q5_K_M", "Q6_K", "BF16", "F16", "")


def originals_of(name: str) -> list[str]:
    """A file's or repository's own name in lower case, and then without each ending that marks a quantised copy."""
    names = [PurePosixPath(name).name.lower()]
    while _QUANTISED.search(names[-1]):
        names.append(_QUANTISED.sub("", names[-1]))
    # Some quantisers write OWNER_MODEL.
    names += [own.partition("_")[2] for own in names if "_" in names[-1]]
    return [own.removeprefix("meta-") for own in names]


def model_files(names: Iterable[str]) -> list[str]:
    """The GGUF files that start a model: no drafters, vision towers or later parts of a split."""
    return [name for name in _first_files(names) if not _DRAFTER.search(PurePosixPath(name).name)]


def choose_gguf(source: str, names: Collection[str], wanted: str) -> str | None:
    """The first file of what is `wanted`: a file, a tag such as Q4_K_M, or by default the usual quantisation."""
    if wanted.lower().endswith(".gguf"):
        first = parts_of(wanted)[0].lower()
        found = [name for name in names if name.lower() == first]
        return _only(source, found or [name for name in names if name.lower().endswith(f"/{first}")])
    is_drafter = _DRAFTER.search(PurePath(source).name)
    files = _first_files(names) if is_drafter else model_files(names)
    for tag in [wanted] if wanted else _USUAL_TAGS:
        # A whole word, so that F16 is not BF16 and Q6_K is not Q6_K_L.
        word = re.compile(rf"(^|[-_./]){re.escape(tag)}[-./]" if tag else "", re.IGNORECASE)
        if found := list(filter(word.search, files)):
            return _only(source, found)
    return None


def require_one_model(source: str, files: Collection[str]) -> None:
    if len({originals_of(name)[-1] for name in files}) > 1:
        raise InputError(f"{source} holds several models: {some_of(sorted(files))}. Name one of these files.")


def drafter_files(names: Collection[str], model: str) -> list[str]:
    """The drafters that were published beside the file `model`: its makers' own first, then the cheapest to run."""
    own = originals_of(model)[-1]
    alone = all(originals_of(name)[-1] == own for name in model_files(names))
    found = []
    for name in _first_files(names):
        file = PurePosixPath(name).name
        kind, target = _DRAFTER.search(file), _DRAFTER.sub("", file).lstrip("-_.")
        if kind and name != model and (alone or own in originals_of(target)):
            rank = {"": 0, "eagle3": 1}.get((kind[1] or "").lower(), 2)
            found.append((rank, tag_of(name).upper() not in _USUAL_TAGS[:2], name))
    return [name for *_, name in sorted(found)]


def parts_of(name: str) -> list[str]:
    """All the files of a model that may be split."""
    if not (split := _SPLIT.search(name)) or not int(split[2]):
        return [name]
    return [f"{name[: split.start()]}-{number + 1:05}-of-{split[2]}{split[3]}" for number in range(int(split[2]))]


def tag_of(name: str) -> str:
    """The quantisation that a file's name gives or, if it gives none, the name."""
    return tag[1] if (tag := _TAG.search(_SPLIT.sub(r"\3", name))) else name


def _first_files(names: Iterable[str]) -> list[str]:
    files = (
        name for name in names if name.lower().endswith(".gguf") and not _NO_MODEL.search(PurePosixPath(name).name)
    )
    return sorted(name for name in files if not (split := _SPLIT.search(name)) or int(split[1]) == 1)


def _only(source: str, files: Collection[str]) -> str | None:
    """Of a model's files with one tag, the plainest: not the split copy, nor a variant such as UD-Q4_K_M."""
    require_one_model(source, files)
    return min(files, key=len, default=None)
