"""Finds a model's files, on this machine or on the hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from stoker.checkpoint.gguf.file import parts_of
from stoker.checkpoint.gguf.repository import find_gguf, is_model_file, refuse_gguf_repository
from stoker.checkpoint.hub import asking_hub, download, download_matching, hub_path, id_from_address, is_on_hub
from stoker.checkpoint.lfs import refuse_lfs_pointer
from stoker.errors import StokerError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "tiktoken.model", "merges.txt", "encoding/encoding_dsv4.py"]
_REPO_AND_QUANT = re.compile(r"(\w[\w.-]*/[\w.-]+):(.*)")


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StokerError(f"{path} is missing. Name the folder that holds all the model's files.") from None
    except OSError as error:
        raise StokerError(f"{path} cannot be read ({error.strerror}).") from None
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise StokerError(f"{path} cannot be read as JSON ({error}). It is cut short, or was edited wrongly.") from None
    if not isinstance(content, dict):
        raise StokerError(f"{path} does not hold a JSON object.")
    return content


@dataclass(frozen=True)
class Location:
    config: Path  # a JSON file, or a GGUF file that may still be on the hub
    folder: Path | None  # None for a bare config file, and for GGUF
    repo: str | None = None
    is_gguf: bool = False

    @classmethod
    def find(cls, model: str) -> "Location":
        """Resolves a path or hub id. Only the config is fetched, so a model can be refused before its weights are."""
        model = model.strip()
        try:
            return cls._on_disk(model) or cls._on_hub(id_from_address(model))
        except OSError as error:  # such as a folder of Ollama's, which belongs to another user
            raise StokerError(f"{model} cannot be read ({error.strerror}).") from None

    @classmethod
    def _on_disk(cls, model: str) -> "Location | None":
        path = Path(model).expanduser()
        if model and path.is_dir():
            ggufs = (file for file in sorted(path.glob("*")) if is_model_file(file.name))
            if not (path / "config.json").exists() and (gguf := next(ggufs, None)):
                raise StokerError(f"{path} has no config.json. To run a GGUF file, name the file, such as {gguf}.")
            return cls(path / "config.json", path)
        if not path.exists() and _REPO_AND_QUANT.fullmatch(id_from_address(model)):
            return None
        if path.suffix.lower() == ".safetensors":
            raise StokerError(f"{model} is a weight file. Name a folder or hub id with config.json and safetensors.")
        if path.suffix.lower() == ".gguf" or (path.is_file() and _holds_gguf(path)):
            return cls(path, None, is_gguf=True)
        return cls(path, path.parent if path.name == "config.json" else None) if path.is_file() else None

    @classmethod
    def _on_hub(cls, model: str) -> "Location":
        if match := _REPO_AND_QUANT.fullmatch(model):
            return cls(find_gguf(match[1], match[2]), None, match[1], is_gguf=True)
        repo = model.rstrip("/")
        if repo.count("/") != 1 or repo.startswith((".", "/", "~")) or repo.endswith(".json"):
            raise StokerError(f"There is no folder or file {model!r}, and it is not a hub id such as owner/model.")
        config = _fetch_config(repo)
        return cls(config, config.parent, repo)

    def fetch_small_files(self) -> None:
        if self.repo and self.folder:  # in the hub's cache, the folder is named after the config's commit
            download_matching(self.repo, self.folder.name, _SMALL_FILES, tqdm_class=_NoBar)

    def weight_files(self) -> list[Path]:
        """Returns the weight files' local paths, or hub paths for those that are not downloaded yet."""
        if self.is_gguf:
            return parts_of(self.config)
        if self.folder is None:
            raise StokerError(f"{self.config} is only a config. Name a model's folder, or add --random-weights.")
        if self.repo and not any((self.folder / name).exists() for name in (INDEX, SINGLE)):
            refuse_gguf_repository(self.repo)  # many of them have a config.json
        paths = {name: self.folder / name for name in _shard_names(self.folder)}
        return [
            hub_path(self.repo, self.folder.name, name) if self.repo and not path.exists() else path
            for name, path in paths.items()
        ]

    def download(self) -> Path:
        """Fetches the weights that are still on the hub, and returns the model's path."""
        missing = [path for path in self.weight_files() if is_on_hub(path)]
        first = download(missing) if missing else self.config
        return self.folder or first


def _fetch_config(repo: str) -> Path:
    with asking_hub(repo):
        try:
            return Path(hf_hub_download(repo, "config.json"))
        except RemoteEntryNotFoundError:
            refuse_gguf_repository(repo)
            raise StokerError(f"{repo} has no config.json, which a model in safetensors needs.") from None


def _holds_gguf(path: Path) -> bool:
    """Tells a GGUF file from a config by its first bytes, since Ollama's blobs have no suffix. Refuses other files."""
    with path.open("rb") as file:
        start = file.read(1024)
    if start.startswith(b"GGUF"):
        return True
    if path.suffix.lower() == ".json" or start.decode(json.detect_encoding(start), "replace").lstrip().startswith("{"):
        return False
    refuse_lfs_pointer(path)
    raise StokerError(f"{path} is neither a GGUF file nor a config. Name one of those, a model's folder or a hub id.")


def _shard_names(folder: Path) -> list[str]:
    """Returns only the files that the index names, since some repositories hold a second copy in another layout."""
    if not (folder / INDEX).exists() and not (folder / SINGLE).exists():
        if shard := min(folder.glob("*.safetensors"), default=None):
            raise StokerError(f"{folder / INDEX} is missing. Download it, or if {shard.name} is all, name it {SINGLE}.")
        if pickle := min(folder.glob("pytorch_model*.bin"), default=None):
            raise StokerError(f"{pickle} is a pickle, which we never open. Pick a checkpoint in safetensors or GGUF.")
    if not (folder / INDEX).exists():
        return [SINGLE]
    shards = read_json(folder / INDEX).get("weight_map")
    names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
    if not names or not all(name.endswith(".safetensors") and name.isprintable() for name in names):
        raise StokerError(f"{folder / INDEX} has no weight_map of safetensors files.")
    return sorted(names)
