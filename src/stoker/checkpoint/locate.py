"""Finds a model's files, downloading them if it is named by a hub id."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from stoker.checkpoint.hub import ask_hub, download_gguf
from stoker.checkpoint.lfs import refuse_lfs_pointer
from stoker.errors import StokerError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_REPO_AND_QUANT = re.compile(r"(\w[\w.-]*/[\w.-]+):(.*)")


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StokerError(f"{path} is missing. Download the model again.") from None
    except (OSError, ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise StokerError(f"{path} cannot be read as JSON ({error}). Download the model again.") from None
    if not isinstance(content, dict):
        raise StokerError(f"{path} does not hold a JSON object. Download the model again.")
    return content


@dataclass(frozen=True)
class Location:
    config: Path  # JSON, or a GGUF file
    folder: Path | None  # None for a bare config file, and for GGUF
    repo: str | None = None

    @classmethod
    def find(cls, model: str) -> "Location":
        """Fetches only the config, so that a model we cannot run is refused before its weights are downloaded.

        A GGUF file is its own config, and is fetched whole.
        """
        model = model.strip()
        path = Path(model).expanduser()
        if model and path.is_dir():
            if not (path / "config.json").exists() and (gguf := min(path.glob("*.[gG][gG][uU][fF]"), default=None)):
                raise StokerError(f"{path} has no config.json. To run a GGUF file, name the file, such as {gguf}.")
            return cls(path / "config.json", path)
        if (match := _REPO_AND_QUANT.fullmatch(model)) and not path.exists():
            return cls(download_gguf(match[1], match[2]), None, match[1])
        if path.suffix.lower() == ".gguf":
            return cls(path, None)
        if path.suffix.lower() == ".safetensors":
            raise StokerError(f"{model} is a weight file. Name a folder or hub id with config.json and safetensors.")
        if path.is_file():
            return cls(path, path.parent if path.name == "config.json" else None)
        repo = model.rstrip("/")
        if repo.count("/") != 1 or repo.startswith((".", "/", "~")) or path.suffix == ".json":
            raise StokerError(f"There is no folder or file {model!r}, and it is not a hub id such as owner/model.")
        advice = f"If it holds GGUF files, name one, as in {repo}:BF16."
        config = Path(ask_hub(repo, hf_hub_download, advice, filename="config.json"))
        return cls(config, config.parent, repo)

    @property
    def is_gguf(self) -> bool:
        return self.config.suffix.lower() == ".gguf"

    def fetch_small_files(self) -> None:
        self._fetch(_SMALL_FILES, tqdm_class=_NoBar)

    def weight_files(self) -> list[Path]:
        """Only the files that the index names: some repositories hold a second copy in another layout."""
        if self.folder is None:
            raise StokerError(f"{self.config} is only a config. Name a model's folder, or add --random-weights.")
        names = [SINGLE]
        if (self.folder / INDEX).exists():
            shards = read_json(self.folder / INDEX).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise StokerError(f"{self.folder / INDEX} has no weight_map. Download the model again.")
            names = sorted({str(name) for name in shards.values()})
        if not all((self.folder / name).exists() for name in names):
            self._fetch(names)
        return [self.folder / name for name in names]

    def _fetch(self, patterns: list[str], **arguments: Any) -> None:
        if self.repo and self.folder:  # the folder's name is the commit that the config came from
            ask_hub(self.repo, snapshot_download, revision=self.folder.name, allow_patterns=patterns, **arguments)
