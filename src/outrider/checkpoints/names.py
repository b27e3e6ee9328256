"""From what a user calls a model to its checkpoint. A path that exists comes before any other reading of a name."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from outrider.checkpoints import hub
from outrider.checkpoints.checkpoint import Checkpoint
from outrider.checkpoints.file_names import (
    choose_gguf,
    drafter_files,
    model_files,
    originals_of,
    parts_of,
    require_one_model,
    tag_of,
)
from outrider.checkpoints.folder import FolderCheckpoint, file_names, holds_only_gguf, require_config
from outrider.checkpoints.hub import HubName
from outrider.checkpoints.stores import OLLAMA, find_gguf, find_in_ollama
from outrider.checkpoints.tensor import reading, some_of
from outrider.errors import InputError

_CODEBOOKS = re.compile(r"(ud-)?(iq[123]|tq\d)_", re.IGNORECASE)


def open_checkpoint(name_or_path: str | os.PathLike[str], *, download: bool = True) -> Checkpoint:
    """Without `download`, nothing is asked of the hub, and a model that is not on this machine is an error."""
    name = os.fspath(name_or_path)
    refuse_program(name)
    if path := existing_path(name):
        return _open_folder(name, path) if path.is_dir() else _open_file(name, path)
    if name.lower().startswith(OLLAMA):
        # Its files are named by their hashes. A tag that is only a size stands for the model that chats.
        hint = name[len(OLLAMA) :].replace(":", "-")
        hints = [hint, f"{hint}-instruct"] if re.search(r":[\d.]+[bm]$", name, re.IGNORECASE) else [hint]
        return _open_gguf(name, find_in_ollama(name), None, hints, ())
    return _open_on_hub(name, hub_name(name), download)


def update_download(name: str) -> None:
    """If the name is that of a model in the hub's cache, fetch what has changed since."""
    if not existing_path(name) and (parsed := HubName.parse(name)) and not hub.is_offline():
        hub.update(parsed)


def is_program(name: str | os.PathLike[str] | None) -> bool:
    """Whether the name is that of an exported program, which is no checkpoint."""
    return name is not None and os.fspath(name).endswith(".pte") and not os.path.isdir(name)  # noqa: PTH112


def refuse_program(name: str | os.PathLike[str] | None) -> None:
    if is_program(name):
        raise InputError(f"{name} is an exported program, but this needs a checkpoint. Name the one it was made from.")


def existing_path(name: str) -> Path | None:
    if not name.strip():
        raise InputError("The model's name is empty. Give a folder, a GGUF file, or a hub name such as owner/model.")
    try:
        path = Path(name).expanduser().absolute()
        return path if path.exists() else None
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot open {name!r}: {error}. Check the path and its permissions.") from error


def hub_name(name: str) -> HubName:
    """For a name that is no existing path."""
    parsed, is_file = HubName.parse(name), name.lower().endswith(".gguf")
    # OWNER/REPO/FILE.gguf looks just like a path.
    has_tag = ":" in os.path.splitdrive(name)[1]
    if is_file and not has_tag and (not parsed or name.count("/") < 2 or Path(name.partition("/")[0]).is_dir()):
        raise InputError(f"The file {name} does not exist. Check the path.")
    if parsed and parsed.file and "/" not in parsed.repo:
        raise InputError(f"{name} has no owner. Write OWNER/{name} for the hub, or {OLLAMA}{name} for Ollama's copy.")
    if parsed:
        return parsed
    if re.match(r"https?://|(hf|huggingface)\.co/", name):
        raise InputError(
            f"{name} is not the address of a model on the hub. Give a hub name such as owner/model, "
            "or download the model and give its path."
        )
    raise InputError(f"The folder {name} does not exist. Check the path, or give a hub name such as owner/model.")


def named_on_hub(checkpoint: Checkpoint) -> HubName | None:
    is_local = checkpoint.local_path or checkpoint.name.lower().startswith(OLLAMA)
    return None if is_local else HubName.parse(checkpoint.name)


def is_same_hub_name(first: str, second: str) -> bool:
    """Whether they are two spellings of one, such as OWNER/REPO and hf.co/owner/repo."""
    parsed = HubName.parse(first.lower())
    return parsed is not None and "/" in parsed.repo and parsed == HubName.parse(second.lower())


def names_of(model: Checkpoint | str) -> list[str]:
    """What the model, or the one that it is a quantised copy of, may be called: in lower case, the likeliest first."""
    if not isinstance(model, str):
        hints = (str(model.local_path or model.name), *model.original_names)
        return [name for hint in hints for name in names_of(hint)]
    if parsed := HubName.parse(model):
        model = parsed.file if parsed.file.lower().endswith(".gguf") else parsed.repo
    path = Path(os.path.abspath(model))  # noqa: PTH100  (resolving a link would lose the name that it was given)
    if path.parent.name == "snapshots" and not model.lower().endswith(".gguf"):  # models--OWNER--NAME/snapshots/COMMIT
        path = path.parent.parent
    return originals_of(path.name.rpartition("--")[2])


def _open_folder(name: str, folder: Path) -> Checkpoint:
    names = file_names(folder)
    if holds_only_gguf(names) and (file := choose_gguf(str(folder), names, "")):
        require_one_model(name, model_files(names))
        return _open_file(name, folder / file)
    require_config(name, folder)
    return FolderCheckpoint(name, folder, local_path=folder)


def _open_file(name: str, path: Path) -> Checkpoint:
    with reading(path) as file:
        if file.read(4) != b"GGUF" and path.suffix.lower() != ".gguf":
            raise InputError(f"{name} is a file. Name the folder that holds the config and weights: {path.parent}")
    drafters: list[str] = []
    with suppress(InputError):
        drafters = [str(path.parent / own) for own in drafter_files(file_names(path.parent), path.name)]
    return _open_gguf(name, path, path, (), drafters)


def _open_on_hub(name: str, parsed: HubName, download: bool) -> Checkpoint:
    if not parsed.file and (checkpoint := hub.open_cached(name, parsed, complete=download)):
        return checkpoint
    listing = hub.cached_listing(parsed)
    found = find_gguf(parsed)
    # A bare name means the safetensors, where a repository has both.
    means_gguf = parsed.file or (holds_only_gguf(listing) if listing else "gguf" in parsed.repo.lower())
    if not (found and means_gguf):
        if not download:
            raise InputError(f"{name} is not on this machine. Download it with `outrider pull`.")
        try:
            remote = hub.Remote(parsed)
        except InputError:
            if not found or listing:
                raise
        else:
            if not parsed.file and not holds_only_gguf(remote.files):
                return hub.open_remote(name, remote)
            if found and ".gitattributes" in remote.files:  # for the listing that comes with any file
                remote.record([".gitattributes"])
            found, listing = found or _download_gguf(parsed, remote), remote.files
    file, files = found
    pinned = parsed.repo + ("" if parsed.revision == "main" else f"@{parsed.revision}")
    drafters = [f"{pinned}:{own}" for own in drafter_files({*files, *listing}, file)]
    return _open_gguf(name, files[file], None, [parsed.repo, PurePosixPath(file).name], drafters)


def _download_gguf(parsed: HubName, remote: hub.Remote) -> tuple[str, dict[str, Path]]:
    file = choose_gguf(parsed.repo, remote.files, parsed.file)
    tags = list(dict.fromkeys(map(tag_of, model_files(remote.files))))
    choices = some_of([tag for tag in tags if not _CODEBOOKS.match(tag)], 30)
    if file is None:
        mend = f"Choose among {choices}." if choices else "Name a repository that has them, often MODEL-GGUF."
        raise InputError(f"{parsed.repo} has no GGUF {'file for ' + parsed.file if parsed.file else 'model'}. {mend}")
    if _CODEBOOKS.match(tag_of(file)):  # said now, since the file itself would only tell after the download
        raise InputError(f"The GGUF type {tag_of(file)} is not supported. Choose {choices or 'Q4_K_M, for instance'}.")
    parts = parts_of(file)
    paths = remote.download(parts)
    remote.record(parts)
    return file, dict(zip(parts, paths, strict=True))


def _open_gguf(
    name: str, path: Path, local_path: Path | None, hints: Iterable[str], drafters: Iterable[str]
) -> Checkpoint:
    from outrider.checkpoints.gguf import GgufCheckpoint  # which other models need not wait for

    checkpoint = GgufCheckpoint(name, path, local_path)
    checkpoint.original_names = (*hints, *checkpoint.original_names)
    checkpoint.drafter_names = tuple(drafters)
    return checkpoint
