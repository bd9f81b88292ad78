"""Picks one model from a hub repository that holds GGUF files of several quantisations."""

import re
from collections import defaultdict
from pathlib import Path

from huggingface_hub import model_info, try_to_load_from_cache

from stoker.checkpoint.gguf.file import PART_SUFFIX
from stoker.checkpoint.hub import asking_hub, hub_path
from stoker.errors import StokerError

_QUANT = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[a-z0-9]+)*(?![a-z0-9])", re.I)


def find_gguf(repo: str, quant: str) -> Path:
    """Returns the first part of the model that `quant` names, by its quantisation or its file name.

    The path is local if all the parts are downloaded, and otherwise a hub path.
    """
    with asking_hub(repo, "Offline, name a downloaded .gguf file by its path."):
        listing = model_info(repo)
    models: dict[str, list[str]] = defaultdict(list)
    for name in (file.rfilename for file in listing.siblings or ()):
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower():
            models[_model_of(name)].append(name)
    parts, commit = sorted(models[_pick(repo, quant, sorted(models))]), listing.sha or "main"
    cached = [try_to_load_from_cache(repo, part, revision=commit) for part in parts]
    here = [Path(path) for path in cached if isinstance(path, str)]
    return here[0] if len(here) == len(parts) else hub_path(repo, commit, parts[0])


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
    """Returns a file's name without its part number and extension, which is the same for all parts of a model."""
    return re.sub(r"(?i)\.gguf$", "", PART_SUFFIX.sub("", name))


def _quant_of(model: str) -> str:
    """Returns the last quantisation that the model's path mentions, or else the whole path."""
    return (_QUANT.findall(model) or [model])[-1]
