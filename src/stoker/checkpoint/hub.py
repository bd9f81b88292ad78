"""Reads from the Hugging Face hub. A file that is not downloaded yet has the path `hub:owner/model@commit/name`."""

import glob
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from huggingface_hub import HfFileSystem, snapshot_download

from stoker.checkpoint.file_version import FileVersion
from stoker.errors import StokerError

T = TypeVar("T")

_PREFIX = "hub:"


def hub_path(repo: str, commit: str, name: str) -> Path:
    return Path(f"{_PREFIX}{repo}@{commit}/{name}")


def is_on_hub(path: Path | str) -> bool:
    return str(path).startswith(_PREFIX)


@contextmanager
def asking_hub(repo: str, advice: str = "") -> Iterator[None]:
    """Turns any failure of the hub client into a `StokerError` that ends with `advice`."""
    try:
        yield
    except StokerError:
        raise
    except Exception as error:  # the hub client lets through whatever its HTTP library or the disk raises
        reason = " ".join(str(error).split())[:300]
        raise StokerError(
            f"{repo} is not a folder here, and could not be downloaded from the hub: {reason} {advice}".strip()
        ) from None


def read_start(path: Path, parse: Callable[[BinaryIO, FileVersion], T], chunk_bytes: int) -> T:
    """Calls `parse` with the open file and its version. From the hub, only the chunks that it reads are fetched."""
    if is_on_hub(path):
        with asking_hub(_split(path)[0]):
            try:
                remote = HfFileSystem().open(str(path).removeprefix(_PREFIX), cache_type="none")
            except FileNotFoundError:
                raise StokerError(f"{path} is missing from its repository. Pick another.") from None
            with io.BufferedReader(remote, chunk_bytes) as file:
                return parse(file, FileVersion(str(path), size=remote.size))
    try:
        with path.open("rb") as file:
            return parse(file, FileVersion.of(str(path), os.fstat(file.fileno())))
    except FileNotFoundError:
        raise StokerError(f"{path} is missing. Check the name, or download the model again.") from None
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
