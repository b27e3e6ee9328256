"""A model on the hub: use the cache when it is complete, and otherwise fetch only what is needed.

The hub client downloads, and writes the cache. We read the cache ourselves, because importing even the client's
`try_to_load_from_cache` would add a third to the start of a cached model. Its layout is shared by many programs:

models--OWNER--NAME/
  refs/REVISION            the commit that a branch or tag stood for
  snapshots/COMMIT/FILE    those of its files that were downloaded
  trees/COMMIT.json        the list of all its files, or, from older clients,
  .no_exist/COMMIT/FILE    a mark for each file that was asked for in vain
"""

import glob
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import parse_qs, unquote

from outrider.checkpoints.config import Config
from outrider.checkpoints.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    FolderCheckpoint,
    Layout,
    adapter_weights,
    find_layout,
    is_inside,
    local_layout,
    refuse_adapter,
)
from outrider.checkpoints.mask_embedding import MASK_EMBEDDING
from outrider.checkpoints.quantized.fp8 import MODELOPT_CONFIG, MODELSLIM_DESCRIPTION
from outrider.checkpoints.rotation import rotation_file
from outrider.checkpoints.tokenizer_data import TOKENIZER_FILES
from outrider.errors import InputError

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

_SITE = r"(https?://)?(www\.)?(huggingface|hf)\.co/|hf://"
_PAGE = r"([^/]+/[^/]+)/(tree|blob|resolve|commit)/(refs/\w+/\w+|[^/]+)(?:/(.+))?"
_NAME = r"((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?:/([^:@]+\.gguf))?(?:@([^:@]+))?(?::([^:@/][^:@]*))?(?:@([^:@]+))?"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    MODELOPT_CONFIG,
    MODELSLIM_DESCRIPTION,
    MASK_EMBEDDING,
    *TOKENIZER_FILES,
)
_LONGEST_NAME = 2000
_LOOKUP_SECONDS = 20
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_OTHER_DISK = "or set HF_HOME to a folder on another disk"


class HubName(NamedTuple):
    repo: str
    revision: str = "main"
    file: str = ""  # a GGUF file, or its tag, such as Q4_K_M

    @classmethod
    def parse(cls, name: str) -> "HubName | None":
        """OWNER/REPO, with :FILE and @REVISION in either order, or the address of the repository or a file in it."""
        if len(name) > _LONGEST_NAME or "\\" in name:  # C:\model is no tag of a repository C.
            return None
        if site := re.match(_SITE, name, re.IGNORECASE):
            path, _, query = name[site.end() :].partition("#")[0].partition("?")
            name = unquote(path).strip("/").removesuffix(".git")
            if page := re.fullmatch(_PAGE, name):
                repo, kind, revision, file = page.groups("")
                names_gguf = kind == "tree" or "/" in file or file.lower().endswith(".gguf")
                name = f"{repo}@{revision}" + (f":{file}" if file and names_gguf else "")
            elif shown := parse_qs(query).get("show_file_info"):
                name += f":{shown[0]}" if shown[0].endswith(".gguf") else ""
        if not (parts := re.fullmatch(_NAME, name, re.ASCII | re.IGNORECASE)) or re.search(r"--|\.\.", parts[1]):
            return None
        repo, path, before, file, after = parts.groups("")
        if (path and file) or (before and after) or not is_inside(revision := before or after or "main"):
            return None
        return cls(repo, revision, "" if file.lower() == "latest" else path or file)  # Ollama's word for the default


def open_cached(name: str, parsed: HubName, *, complete: bool) -> FolderCheckpoint | None:
    """If the weights are here. With `complete`, fetch what the program that downloaded them may have left out."""
    folder = cached_snapshot(parsed)
    if not folder or not has_weights(folder):
        return None
    if complete and _may_lack(folder, [*_SMALL_FILES, *_rotation(folder)]):
        with suppress(InputError):  # with the weights at hand, doubt about an optional file is no reason to stop
            remote = Remote(HubName(parsed.repo, folder.name))
            remote.download_small(_SMALL_FILES)
            remote.download(_rotation(folder))
    return FolderCheckpoint(name, folder)


def open_remote(name: str, remote: "Remote") -> FolderCheckpoint:
    """The configs and the tokenizer come at once, and the weights on first use."""
    if "config.json" not in remote.files:
        refuse_adapter(name, remote.files)
        raise InputError(f"{name} has no config.json on the hub. Name a model in the transformers format, or a GGUF.")
    remote.download_small(_SMALL_FILES)

    def fetch_weights() -> Layout:
        layout = find_layout(name, remote.files, lambda index: remote.download([index])[0])
        remote.download([*layout.files, *(file for file in _rotation(remote.folder) if file in remote.files)])
        return layout

    return FolderCheckpoint(name, remote.folder, fetch_weights)


def open_adapter(parsed: HubName) -> Path:
    """Return a folder with the adapter's config and weights."""
    folder = cached_snapshot(parsed)
    if folder and _has(folder, ADAPTER_CONFIG) and any(_has(folder, name) for name in ADAPTER_WEIGHTS):
        return folder
    remote = Remote(parsed)
    weights = adapter_weights(parsed.repo, remote.files)
    remote.download_small([ADAPTER_CONFIG])
    remote.download([weights])
    return remote.folder


def update(parsed: HubName) -> None:
    """Bring what the cache holds of a branch up to date. The older commit stays in use until the newer is whole."""
    old = cached_snapshot(parsed)
    if old and old.name != parsed.revision and (remote := Remote(parsed)).folder != old:
        held = [name for name in remote.files if _has(old, name)]
        if has_weights(old):
            held += find_layout(parsed.repo, remote.files, lambda index: remote.download([index])[0]).files
        if held:
            remote.download(set(held))
            remote.record(held)


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def go_offline() -> None:
    """For the rest of the process."""
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True


def cache_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def cached_snapshot(parsed: HubName) -> Path | None:
    return snapshot_in(_repo_folder(parsed.repo), parsed.revision)


def snapshot_in(repo_folder: Path, revision: str) -> Path | None:
    with suppress(OSError, ValueError):
        commit = revision if _COMMIT.fullmatch(revision) else (repo_folder / "refs" / revision).read_text().strip()
        if _COMMIT.fullmatch(commit):
            return repo_folder / "snapshots" / commit
    return None


def cached_listing(parsed: HubName) -> Collection[str]:
    return _listing(folder) if (folder := cached_snapshot(parsed)) else ()


def has_weights(folder: Path) -> bool:
    with suppress(InputError):
        return all(_has(folder, name) for name in ("config.json", *local_layout("", folder).files))
    return False


class Remote:
    """One commit on the hub, whose files can be brought into `folder`."""

    def __init__(self, parsed: HubName) -> None:
        from huggingface_hub import HfApi, constants

        repo, revision = self._repo, self._revision = parsed.repo, parsed.revision
        with _explained(repo):
            info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=_LOOKUP_SECONDS)
        if not info.sha or not _COMMIT.fullmatch(info.sha):
            raise InputError(f"{constants.ENDPOINT} names no commit for {repo}. Check HF_ENDPOINT and any proxy.")
        self.folder = _repo_folder(repo) / "snapshots" / info.sha
        self.files = {file.rfilename: file.size or 0 for file in info.siblings or () if is_inside(file.rfilename)}

    def download_small(self, patterns: Iterable[str]) -> None:
        """This also notes the commit and its listing in the cache, so that the next start need not ask."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with _explained(self._repo), disable_progress_bars():
            self.folder = Path(snapshot_download(self._repo, revision=self._revision, allow_patterns=list(patterns)))

    def record(self, downloaded: Iterable[str]) -> None:
        self.download_small(map(glob.escape, downloaded))

    def download(self, names: Collection[str]) -> list[Path]:
        """One at a time, because `snapshot_download` uses threads, for which Ctrl-C would have to wait."""
        from huggingface_hub import hf_hub_download

        if missing := [name for name in names if name not in self.files]:
            raise InputError(f"The file {missing[0]!r} is missing from {self._repo} on the hub. Tell its publisher.")
        wanted = [name for name in names if not _has(self.folder, name)]
        with _explained(self._repo):
            _require_space(self._repo, sum(self.files[name] for name in wanted))
            for name in wanted:
                path = Path(hf_hub_download(self._repo, name, revision=self.folder.name))
                if self.files[name] not in (0, path.stat().st_size):  # it linked to a damaged copy in the cache
                    hf_hub_download(self._repo, name, revision=self.folder.name, force_download=True)
        return [self.folder / name for name in names]


def _repo_folder(repo: str) -> Path:
    return cache_root() / f"models--{repo.replace('/', '--')}"


def _has(folder: Path, name: str) -> bool:
    return os.path.isfile(folder / name)  # noqa: PTH113 - Path.is_file raises when access is denied


def _listing(folder: Path) -> Collection[str]:
    """The names of all the commit's files on the hub. Empty if the cache does not know them."""
    with suppress(InputError):
        return Config.read(folder.parents[1] / "trees" / f"{folder.name}.json").section("files").values.keys()
    return ()


def _may_lack(folder: Path, names: Iterable[str]) -> bool:
    """Whether the hub may have one of these files, and the cache has not."""
    absent = {name for name in names if not _has(folder, name)}
    if listing := _listing(folder):
        return not absent.isdisjoint(listing)
    marks = folder.parents[1] / ".no_exist" / folder.name
    # No client marks the two rare kinds of template.
    return not all(_has(marks, name) for name in absent if "*" not in name and name != "chat_template.json")


def _rotation(folder: Path) -> list[str]:
    with suppress(InputError):  # reported when a drafter needs the file
        if name := rotation_file(folder / MODELSLIM_DESCRIPTION):
            return [name]
    return []


def _require_space(repo: str, needed: int) -> None:
    """The client would only warn, and then fill the disk."""
    cache = cache_root()
    cache.mkdir(parents=True, exist_ok=True)
    disk = shutil.disk_usage(cache)
    if disk.total and needed > disk.free:  # some network file systems report no size at all
        raise InputError(
            f"Not enough disk space for {repo}: it needs {needed / 1e6:,.0f} MB more, and {cache} "
            f"has {disk.free / 1e6:,.0f} MB free. Free some space, {_OTHER_DISK}."
        )


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    """Put the client's failures in the user's terms."""
    from huggingface_hub import errors

    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The client's releases use different HTTP libraries, which share no narrower base.
        # Refused by the hub, the client looks in the cache, and then reports only that the file is not there.
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        raise InputError(_explanation(repo, cause)) from error


def _explanation(repo: str, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    match error:
        case errors.OfflineModeIsEnabled():
            return (
                f"{repo} is not a folder and is not fully downloaded, and offline mode is on. "
                "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it, or name a local folder."
            )
        case errors.HFValidationError():
            return f"{repo} is neither a folder nor a hub name such as owner/model. Check it."
        case errors.RevisionNotFoundError():
            return f"{repo} has no such branch, tag or commit on the hub. Check what follows the @."
        case errors.HfHubHTTPError():
            return _refusal(repo, error)
        case OSError() if error.errno:
            return (
                f"Cannot save {repo} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                f"Make sure that it is writable and has free space, {_OTHER_DISK}."
            )
    return (
        f"Cannot reach {constants.ENDPOINT} to download {repo} ({str(error) or type(error).__name__}). "
        "Check the network connection and run again, or name a local folder."
    )


def _refusal(repo: str, error: "HfHubHTTPError") -> str:
    from huggingface_hub import constants, errors, get_token
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    status, headers, page = error.response.status_code, error.response.headers, f"{constants.ENDPOINT}/{repo}"
    reason = f" The hub says: {error.server_message[:300].rstrip('.')}." if error.server_message else ""
    if status == 429:
        limit = parse_ratelimit_headers(headers)
        wait = str(limit.reset_in_seconds) if limit and not limit.remaining else headers.get("Retry-After", "")
        return (
            f"The hub is limiting requests from here (status 429), so {repo} cannot be fetched now. Run again in "
            f"{f'{wait} seconds' if wait.isdecimal() else 'a few minutes'}; the files that have come are kept."
            + ("" if get_token() else f" For a higher limit, {_LOG_IN}.")
        )
    if isinstance(error, errors.GatedRepoError):
        if status == 403:
            return f"{repo} is gated, and your account has no access yet.{reason} Request it, or check on it, at {page}"
        stale = " The hub did not accept your present token." if get_token() else ""
        return f"{repo} is gated. Request access at {page}, then {_LOG_IN}.{stale}"
    if status == 403:
        return (
            f"Access to {repo} is forbidden (status 403).{reason} "
            f"Check that your token may read it and gated models, at {constants.ENDPOINT}/settings/tokens"
        )
    if status in (401, 404):
        unowned = f"Write OWNER/{repo} for the hub, or ollama:{repo} for Ollama's copy."
        mend = f"Check the spelling; if it is private, {_LOG_IN}." if "/" in repo else unowned
        return f"{repo} is not a folder, and was not found on the hub. {mend}"
    return f"The hub answered with status {status} for {repo}. Try again later."
