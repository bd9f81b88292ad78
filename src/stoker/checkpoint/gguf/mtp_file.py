"""Finds the file of a GGUF model's MTP head, where that is published apart from the model."""

import re
from collections.abc import Iterable
from pathlib import Path

from stoker.checkpoint.gguf.file import parts_of
from stoker.checkpoint.gguf.repository import QUANT, drafter_kind
from stoker.checkpoint.hub import hub_path, is_on_hub, list_files
from stoker.errors import StokerError

_LABELS = "mtp", "shared", "gguf"  # a "shared" head's file has no copy of the embedding and the LM head


def find_mtp_file(model: Path, repo: str | None) -> Path | None:
    """Looks in the model's folder, in the one above it, and in a folder MTP inside either.

    If the model came from the hub's `repo` and no head has been downloaded, the result may be a hub path.
    """
    if not is_on_hub(model):
        model = model.absolute()
        places = [place for folder in model.parents[:2] for place in (folder, *folder.glob("[Mm][Tt][Pp]"))]
        if found := _best(model, (file for place in places for file in place.glob("*"))):
            return found
    if not repo:
        return None
    try:
        commit, names = list_files(repo)
    except StokerError:  # the model itself is then an earlier download
        return None
    files = list(map(Path, names))
    found = _best(next((file for file in files if file.name == model.name), model), files)
    return found and hub_path(repo, commit, str(found))


def _best(model: Path, files: Iterable[Path]) -> Path | None:
    """Among the heads that are named after the model, picks the one whose quantisation is nearest to the model's."""
    folders, words = model.parents[:2], _words(model)

    def is_its_head(file: Path) -> bool:
        folder = file.parent.parent if file.parent.name.lower() == "mtp" else file.parent
        is_head = file.suffix.lower() == ".gguf" and drafter_kind(file.relative_to(folder).as_posix()) == "mtp"
        return is_head and folder in folders and file not in parts_of(model) and _begins(words, _words(file))

    def preference(file: Path) -> tuple[int, int, bool, Path]:
        return -len(_words(file)), abs(_bits(file) - _bits(model)), "shared" not in file.name.lower(), file

    return min(filter(is_its_head, files), key=preference, default=None)


def _words(file: Path) -> list[str]:
    """Returns the words of the model's name in a file's name, which come before its quantisation."""
    return [word for word in re.findall("[a-z0-9]+", QUANT.split(file.name)[0].lower()) if word not in _LABELS]


def _begins(words: list[str], start: list[str]) -> bool:
    return words[: len(start)] == start


def _bits(file: Path) -> int:
    """Returns the bits of a weight, as the file's name gives them, or 16 if it names no quantisation."""
    return int(re.findall(r"\d{1,2}", (QUANT.findall(file.name) or ["16"])[-1])[0])
