"""Picks one model from a hub repository that holds GGUF files of several quantisations."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from pathlib import Path, PurePosixPath

from huggingface_hub import try_to_load_from_cache

from stoker.checkpoint.gguf.file import PART_SUFFIX, parts_of
from stoker.checkpoint.hub import cached_snapshots, hub_path, list_files
from stoker.errors import StokerError

log = logging.getLogger("stoker")

QUANT = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[a-z0-9]+)*(?![a-z0-9])", re.I)
_DRAFTERS = "mtp", "dflash", "eagle3", "dspark"


def drafter_kind(name: str) -> str | None:
    """Returns the kind of drafter that a file holds, such as "mtp", or None. `name` is its path in the repository.

    A drafter's name begins with its kind, or it lies in the folder MTP. A whole model may have MTP elsewhere in its
    name, which says that it includes its head.
    """
    *folders, file = name.lower().split("/")
    return next((kind for kind in _DRAFTERS if file.startswith(f"{kind}-")), "mtp" if "mtp" in folders else None)


def is_model_file(name: str) -> bool:
    """Whether a file is a GGUF model or a part of one, and not a drafter or another of its companions."""
    file = PurePosixPath(name.lower()).name
    # "model-Q4_K_M-imatrix.gguf" was made with an importance matrix, whereas "model-BF16-imatrix.gguf" is one.
    is_quantised = any(re.search(r"q\d|fp4", quant) for quant in QUANT.findall(file))
    is_importance_matrix = file.startswith("imatrix") or ("imatrix" in file and not is_quantised)
    is_tower_or_table = "mmproj" in name.lower() or file.startswith("ple-")  # for images, and of n-grams
    return file.endswith(".gguf") and not (is_tower_or_table or is_importance_matrix or drafter_kind(name))


def name_words(file: Path, labels: Container[str]) -> list[str]:
    """Returns the words of the model's name in a file's name, which come before its quantisation."""
    words = re.findall("[a-z0-9]+", QUANT.split(file.name)[0].lower())
    return [word for word in words if word != "gguf" and word not in labels]


def weight_bits(file: Path) -> int:
    """Returns the bits of a weight, as the file's name gives them, or 16 if it names no quantisation."""
    return int(re.findall(r"\d{1,2}", (QUANT.findall(file.name) or ["16"])[-1])[0])


def find_gguf(repo: str, quant: str) -> Path:
    """Returns the first part of the model that `quant` names, by its quantisation or its file name.

    The path is local if all the parts are downloaded, and otherwise a hub path.
    """
    try:
        commit, names = list_files(repo)
    except StokerError:
        if not (downloaded := _newest_download(repo, quant)):
            raise
        log.info("The hub did not list the files of %s, so the downloaded %s is used", repo, downloaded.name)
        return downloaded
    models = _models_among(names)
    parts = models[_pick(repo, quant, models)]
    cached = [try_to_load_from_cache(repo, part, revision=commit) for part in parts]
    here = [Path(path) for path in cached if isinstance(path, str)]
    return here[0] if len(here) == len(parts) else hub_path(repo, commit, parts[0])


def find_companion(repo: str, pick: Callable[[list[Path]], Path | None]) -> Path | None:
    """Returns the hub path of the file that `pick` chooses among a repository's, such as a model's MTP head."""
    try:
        commit, names = list_files(repo)
    except StokerError:  # the model itself is then an earlier download
        return None
    found = pick(list(map(Path, names)))
    return found and hub_path(repo, commit, str(found))


def refuse_gguf_repository(repo: str) -> None:
    """Raises, with the types to choose from, if a repository that was named without one has only GGUF models."""
    _, names = list_files(repo)
    if (quants := _quants_of(_models_among(names))) and not any(name.endswith(".safetensors") for name in names):
        example = "Q4_K_M" if "Q4_K_M" in quants else quants[0]
        raise StokerError(f"{repo} holds GGUF files. Name one, as in {repo}:{example}. It has {', '.join(quants)}.")


def _newest_download(repo: str, quant: str) -> Path | None:
    """Looks for the model, with all its parts, in each commit that the hub's cache has files of."""
    found = []
    for folder in cached_snapshots(repo):
        models = _models_among(str(path.relative_to(folder)) for path in folder.rglob("*"))
        if _matching(quant, models):
            parts = parts_of(folder / models[_pick(repo, quant, models)][0])
            found += [parts[0]] if all(part.exists() for part in parts) else []
    return max(found, key=lambda path: path.lstat().st_mtime_ns, default=None)


def _models_among(names: Iterable[str]) -> dict[str, list[str]]:
    """Returns each model's parts, in order."""
    models = defaultdict(list)
    for name in sorted(filter(is_model_file, names)):
        models[_model_of(name)].append(name)
    return models


def _pick(repo: str, quant: str, models: dict[str, list[str]]) -> str:
    if not models:
        raise StokerError(f"{repo} holds no GGUF model. For its safetensors, leave out ':{quant}'.")
    if not (found := _matching(quant, models)):
        lack = f"{quant} is a drafter, not a model" if drafter_kind(quant) else f"{repo} has no GGUF {quant!r}"
        raise StokerError(f"{lack}. It has {', '.join(_quants_of(models))}.")
    if len(found) > 1:
        raise StokerError(f"{repo} has several {quant} models. Put one of these after the colon: {', '.join(found)}.")
    return found[0]


def _matching(quant: str, models: dict[str, list[str]]) -> list[str]:
    wanted = _model_of(quant).lower()
    found = [model for model in models if wanted in (model.lower(), _quant_of(model).lower())]
    return found or [model for model in models if _quant_of(model).lower() == f"ud-{wanted}"]


def _model_of(name: str) -> str:
    """Returns a file's name without its part number and extension, which is the same for all parts of a model."""
    return re.sub(r"(?i)\.gguf$", "", PART_SUFFIX.sub("", name))


def _quant_of(model: str) -> str:
    """Returns the last quantisation that the model's path mentions, or else the whole path."""
    return (QUANT.findall(model) or [model])[-1]


def _quants_of(models: Iterable[str]) -> list[str]:
    return sorted(set(map(_quant_of, models)))
