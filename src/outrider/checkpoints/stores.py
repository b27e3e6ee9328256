"""The models that the hub client, llama.cpp, LM Studio and Ollama keep on this machine. They are only ever read."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from outrider.checkpoints.config import Config
from outrider.checkpoints.file_names import choose_gguf, model_files, parts_of, tag_of
from outrider.checkpoints.hub import HubName, cache_root, cached_snapshot, has_weights, snapshot_in
from outrider.checkpoints.tensor import some_of
from outrider.errors import InputError

OLLAMA = "ollama:"

_OLLAMA_DEFAULTS = re.compile(r"^registry\.ollama\.ai/(library/)?|^library/")
_LAYER = "application/vnd.ollama.image."

Files = dict[str, Path]  # by their names in the repository


class StoredModel(NamedTuple):
    name: str  # which opens it
    store: str
    files: list[Path]
    is_gguf: bool = True


def find_gguf(name: HubName) -> tuple[str, Files] | None:
    """The file that is meant, and those around it, in the first copy of the repository that has all its parts."""
    for files in _copies(name):
        if (file := choose_gguf(name.repo, files, name.file)) and all(part in files for part in parts_of(file)):
            return file, files
    return None


def find_in_ollama(name: str) -> Path:
    """The weights of `ollama:NAME[:TAG]`."""
    wanted = _OLLAMA_DEFAULTS.sub("", name[len(OLLAMA) :].removeprefix("//").lower())
    wanted += "" if ":" in wanted else ":latest"
    manifests = _ollama_manifests()
    for own, manifest in manifests.items():
        if own.lower() == wanted:
            return _ollama_weights(manifest)
    same = [own for own in manifests if own.lower().startswith(wanted.partition(":")[0] + ":")]
    known = (
        f"It has {some_of(same or list(manifests))}" if manifests else "If it keeps models elsewhere, set OLLAMA_MODELS"
    )
    raise InputError(f"Ollama has not downloaded {wanted}. {known}. To get this one, run `ollama pull {wanted}`.")


def stored_models() -> Iterator[StoredModel]:
    """By the names of their files, none of which is opened but Ollama's manifests."""
    seen: set[str] = set()
    for store, repo, folders in _repositories():
        snapshot = cached_snapshot(HubName(repo))
        if snapshot and snapshot in folders and has_weights(snapshot):
            yield StoredModel(repo, store, _other_files(snapshot), is_gguf=False)
        for folder in folders:
            if folder != snapshot and store == "hub" and has_weights(folder):
                yield StoredModel(f"{repo}@{folder.name}", store, _other_files(folder), is_gguf=False)
            files = _gguf_files(folder)
            for file in model_files(files):
                if (real := os.path.realpath(files[file])) not in seen:  # snapshots share what did not change
                    seen.add(real)
                    parts = [files[part] for part in parts_of(file) if part in files]
                    yield StoredModel(_shortest_name(repo, file, files[file]), store, parts)
    files = _older_llama_cpp_files()
    for file in model_files(files):
        yield StoredModel(str(files[file]), "llama.cpp", [files[part] for part in parts_of(file) if part in files])
    for name, manifest in _ollama_manifests().items():
        weights = []
        with suppress(InputError):  # which opening it will tell
            weights = [_ollama_weights(manifest)]
        yield StoredModel(OLLAMA + name, "Ollama", weights)


def _shortest_name(repo: str, file: str, path: Path) -> str:
    for name in (f"{repo}:{tag_of(file)}", f"{repo}:{file}"):
        with suppress(InputError):
            if (parsed := HubName.parse(name)) and (found := find_gguf(parsed)) and found[1][found[0]] == path:
                return name
    return str(path)


def _copies(name: HubName) -> Iterator[Files]:
    repo = name.repo.lower()
    for store, own, folders in _repositories():
        if own.lower() == repo:
            yield from map(_gguf_files, _of_revision(store, folders, name.revision))
    if name.revision == "main":
        prefix = f"{repo.replace('/', '_')}_"
        yield {
            own[len(prefix) :]: path for own, path in _older_llama_cpp_files().items() if own.lower().startswith(prefix)
        }
        for own, manifest in _ollama_manifests().items():
            if pulled := re.fullmatch(rf"(?:hf|huggingface)\.co/{re.escape(repo)}:(.+)", own, re.IGNORECASE):
                with suppress(InputError):
                    if os.path.isfile(weights := _ollama_weights(manifest)):  # noqa: PTH113
                        yield {f"{pulled[1].removesuffix('.gguf')}.gguf": weights}


def _of_revision(store: str, folders: list[Path], revision: str) -> list[Path]:
    if store == "LM Studio" or not folders:  # which records none
        return folders if revision == "main" else []
    root = folders[0].parents[1]
    own = snapshot_in(root, revision)
    # Downloading one quantisation moves `main` on, and leaves the others in its earlier snapshots.
    branches = {snapshot_in(root, str(ref.relative_to(root / "refs"))) for ref in _glob(root, "refs/**/*")}
    return [folder for folder in folders if folder == own or (revision == "main" and folder not in branches)]


def _repositories() -> Iterator[tuple[str, str, list[Path]]]:
    """Each one's store, its name, and its folders, the current one first."""
    roots = {cache_root(): "hub"}  # which llama.cpp shares, unless it is told otherwise
    roots.setdefault(_from_environment("LLAMA_CACHE") or cache_root(), "llama.cpp")
    for root, store in roots.items():
        for folder in _glob(root, "models--*"):
            current = snapshot_in(folder, "main")
            snapshots = sorted(_glob(folder, "snapshots/*"), key=lambda snapshot: snapshot != current)
            yield store, folder.name.removeprefix("models--").replace("--", "/"), snapshots
    for folder in _glob(_expanded("~/.lmstudio/models"), "*/*"):
        yield "LM Studio", f"{folder.parent.name}/{folder.name}", [folder]


def _gguf_files(folder: Path) -> Files:
    paths = _glob(folder, "**/*.[gG][gG][uU][fF]")
    return {path.relative_to(folder).as_posix(): path for path in paths if os.path.isfile(path)}  # noqa: PTH113


def _other_files(folder: Path) -> list[Path]:
    return [path for path in _glob(folder, "*") if path.suffix.lower() != ".gguf"]


def _older_llama_cpp_files() -> Files:
    """It kept them in one folder, as OWNER_REPO_FILE."""
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    usual = _expanded("~/Library/Caches") if sys.platform == "darwin" else _from_environment(variable)
    folder = _from_environment("LLAMA_CACHE") or (usual or _expanded("~/.cache")) / "llama.cpp"
    return {path.name: path for path in _glob(folder, "*.gguf")}


def _ollama_manifests() -> Files:
    """By the names that `ollama list` gives."""
    chosen = _from_environment("OLLAMA_MODELS")
    manifests: Files = {}
    for root in [chosen] if chosen else [_expanded("~/.ollama/models"), Path("/usr/share/ollama/.ollama/models")]:
        for path in _glob(root, "manifests/*/*/*/[!.]*"):
            manifests.setdefault(_OLLAMA_DEFAULTS.sub("", "{}/{}/{}:{}".format(*path.parts[-4:])), path)
    return manifests


def _ollama_weights(manifest: Path) -> Path:
    layers = {layer.text("mediaType", ""): layer for layer in Config.read(manifest).groups("layers")}
    if f"{_LAYER}adapter" in layers:
        raise InputError(f"{manifest} adds a GGUF adapter to its model, which is not supported. Name a merged model.")
    digest = layers[f"{_LAYER}model"].text("digest") if f"{_LAYER}model" in layers else ""
    if not re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
        raise InputError(f"{manifest} names no GGUF weights. Choose a model that Ollama runs from a GGUF file.")
    return manifest.parents[4] / "blobs" / digest.replace(":", "-")


def _from_environment(variable: str) -> Path | None:
    return _expanded(value) if (value := os.environ.get(variable)) else None


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path.expanduser raises without a home


def _glob(folder: Path, pattern: str) -> list[Path]:
    """Another program's folder may be absent, or closed to us."""
    with suppress(OSError):
        return sorted(folder.glob(pattern))
    return []
