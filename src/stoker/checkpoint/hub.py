"""Reads from the Hugging Face hub. A file that is not downloaded yet has the path `hub:owner/model@commit/name`."""

import glob
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import HfFileSystem, constants, model_info, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.file_download import repo_folder_name

from stoker.checkpoint.file_version import FileVersion
from stoker.errors import StokerError

T = TypeVar("T")

_PREFIX = "hub:"
_SITE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://", re.IGNORECASE)
_PAGE = re.compile(r"([^/]+/[^/:]+)(?::(.*)|/(tree|blob|resolve)/([^/]+)/?(.*))?")


def hub_path(repo: str, commit: str, name: str) -> Path:
    return Path(f"{_PREFIX}{repo}@{commit}/{name}")


def is_on_hub(path: Path | str) -> bool:
    return str(path).startswith(_PREFIX)


def id_from_address(name: str) -> str:
    """Turns the address of a hub page into `owner/model`, or `owner/model:FILE` for a GGUF. Other names are kept."""
    if not (site := _SITE.match(name)):
        return name
    address = urlsplit("/" + name[site.end() :].lstrip("/"))
    if not (page := _PAGE.fullmatch(unquote(address.path).strip("/"))):
        raise StokerError(f"{name} is not the address of a model, such as https://huggingface.co/owner/model.")
    repo, quant, view, revision, file = page.groups()
    if revision not in (None, "main"):
        raise StokerError(
            f"{name} names the revision {revision}, and Stoker downloads only main. "
            f"Fetch it with `hf download {repo} --revision {revision}`, and name the folder or file that it gives."
        )
    file = file or parse_qs(address.query).get("show_file_info", [""])[0]
    if file.lower().endswith(".gguf") or (file and view == "tree"):  # a folder is named after its quantisation
        quant = file
    return repo if quant is None else f"{repo}:{quant}"


@contextmanager
def asking_hub(repo: str) -> Iterator[None]:
    """Turns any failure of the hub client into a `StokerError`."""
    try:
        yield
    except StokerError:
        raise
    except GatedRepoError:
        raise StokerError(
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, "
            "and log in to that account with `hf auth login`, or set HF_TOKEN."
        ) from None
    except RepositoryNotFoundError:
        raise StokerError(
            f"{repo} is not a folder here, and the hub shows no such model. "
            "Check the name. If the model is private, log in with `hf auth login`."
        ) from None
    except Exception as error:  # the hub client lets through whatever its HTTP library or the disk raises
        reason = " ".join(str(error).split())[:300]
        raise StokerError(f"{repo} is not a folder here, and could not be downloaded from the hub: {reason}") from None


def list_files(repo: str) -> tuple[str, list[str]]:
    """Returns the repository's newest commit, and the paths of its files."""
    with asking_hub(repo):
        listing = model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return listing.sha or "main", [file.rfilename for file in listing.siblings or ()]


def cached_snapshots(repo: str) -> list[Path]:
    """Returns a folder for each commit of which the hub's cache has files."""
    return list(Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model")).glob("snapshots/*"))


def read_start(path: Path, parse: Callable[[BinaryIO, FileVersion], T], chunk_bytes: int) -> T:
    """Calls `parse` with the open file and its version. From the hub, only the chunks that it reads are fetched."""
    if is_on_hub(path):
        with asking_hub(_split(path)[0]):
            try:
                remote = HfFileSystem().open(str(path).removeprefix(_PREFIX), cache_type="none")
            except FileNotFoundError as error:
                if isinstance(error.__cause__, RepositoryNotFoundError):
                    raise error.__cause__ from None
                raise StokerError(f"{path} is missing from its repository. Pick another.") from None
            with io.BufferedReader(remote, chunk_bytes) as file:
                return parse(file, FileVersion(str(path), size=remote.size))
    try:
        with path.open("rb") as file:
            return parse(file, FileVersion.of(str(path), os.fstat(file.fileno())))
    except FileNotFoundError:
        raise StokerError(f"{path} is missing. Check the name, and that its download has ended.") from None
    except OSError as error:
        raise StokerError(f"{path} cannot be read ({error.strerror}).") from None


def download(paths: Sequence[Path]) -> Path:
    """Downloads hub paths of one commit, and returns the local path of the first."""
    repo, commit, first = _split(paths[0])
    return download_matching(repo, commit, [glob.escape(_split(path)[2]) for path in paths]) / first


def download_matching(repo: str, commit: str, patterns: list[str], **arguments: Any) -> Path:
    with asking_hub(repo):
        return Path(snapshot_download(repo, revision=commit, allow_patterns=patterns, **arguments))


def _split(path: Path) -> tuple[str, str, str]:
    repo, _, rest = str(path).removeprefix(_PREFIX).partition("@")
    commit, _, name = rest.partition("/")
    return repo, commit, name
