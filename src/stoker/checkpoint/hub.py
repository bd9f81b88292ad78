"""Downloads from the Hugging Face hub."""

import glob
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download

from stoker.checkpoint.gguf.file import PART_SUFFIX
from stoker.errors import StokerError

_QUANT = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[a-z0-9]+)*(?![a-z0-9])", re.I)


def ask_hub(repo: str, function: Any, advice: str = "", **arguments: Any) -> Any:
    try:
        return function(repo, **arguments)
    except Exception as error:  # the hub client lets through whatever its HTTP library or the disk raises
        reason = " ".join(str(error).split())[:300]
        raise StokerError(
            f"{repo} is not a folder here, and could not be downloaded from the hub: {reason} {advice}".strip()
        ) from None


def download_gguf(repo: str, quant: str) -> Path:
    """Fetches the one model that `quant` names, by its type or its file's name, and returns its first part."""
    models: dict[str, list[str]] = defaultdict(list)
    for name in ask_hub(repo, list_repo_files, "Offline, name a downloaded .gguf file by its path."):
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower():
            models[_model_of(name)].append(name)
    parts = sorted(models[_pick(repo, quant, sorted(models))])
    return Path(ask_hub(repo, snapshot_download, allow_patterns=[glob.escape(part) for part in parts])) / parts[0]


def _pick(repo: str, quant: str, models: list[str]) -> str:
    if not models:
        raise StokerError(f"{repo} holds no GGUF model. For its safetensors, leave out ':{quant}'.")
    wanted = _model_of(quant).lower()
    found = [model for model in models if wanted in (model.lower(), _quant_of(model).lower())]
    found = found or [model for model in models if _quant_of(model).lower() == f"ud-{wanted}"]
    if not found:
        raise StokerError(f"{repo} has no GGUF {quant!r}. It has {', '.join(sorted(set(map(_quant_of, models))))}.")
    if len(found) > 1:
        raise StokerError(f"{repo} has several {quant} models. Put one of these after the colon: {', '.join(found)}.")
    return found[0]


def _model_of(name: str) -> str:
    """What all the parts of a model have in common."""
    return re.sub(r"(?i)\.gguf$", "", PART_SUFFIX.sub("", name))


def _quant_of(model: str) -> str:
    """The last type that its path mentions, else the whole path."""
    return (_QUANT.findall(model) or [model])[-1]
