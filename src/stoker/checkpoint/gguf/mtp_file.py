"""Finds the file of a GGUF model's MTP head, where that is published apart from the model."""

from collections.abc import Iterable
from pathlib import Path

from stoker.checkpoint.gguf.file import parts_of
from stoker.checkpoint.gguf.repository import drafter_kind, find_companion, name_words, weight_bits
from stoker.checkpoint.hub import is_on_hub

_LABELS = "mtp", "shared"  # a "shared" head's file has no copy of the embedding and the LM head


def find_mtp_file(model: Path, repo: str | None) -> Path | None:
    """Looks in the model's folder, in the one above it, and in a folder MTP inside either.

    If the model came from the hub's `repo` and no head has been downloaded, the result may be a hub path.
    """
    if not is_on_hub(model):
        model = model.absolute()
        places = [place for folder in model.parents[:2] for place in (folder, *folder.glob("[Mm][Tt][Pp]"))]
        if found := _best(model, (file for place in places for file in place.glob("*"))):
            return found

    def pick(files: list[Path]) -> Path | None:
        return _best(next((file for file in files if file.name == model.name), model), files)

    return find_companion(repo, pick) if repo else None


def _best(model: Path, files: Iterable[Path]) -> Path | None:
    """Among the heads that are named after the model, picks the one whose quantisation is nearest to the model's."""
    folders, words = model.parents[:2], _words(model)

    def is_its_head(file: Path) -> bool:
        folder = file.parent.parent if file.parent.name.lower() == "mtp" else file.parent
        is_head = file.suffix.lower() == ".gguf" and drafter_kind(file.relative_to(folder).as_posix()) == "mtp"
        return is_head and folder in folders and file not in parts_of(model) and _begins(words, _words(file))

    def preference(file: Path) -> tuple[int, int, bool, Path]:
        return -len(_words(file)), abs(weight_bits(file) - weight_bits(model)), "shared" not in file.name.lower(), file

    return min(filter(is_its_head, files), key=preference, default=None)


def _words(file: Path) -> list[str]:
    return name_words(file, _LABELS)


def _begins(words: list[str], start: list[str]) -> bool:
    return words[: len(start)] == start
