"""Finds the `mmproj` file that holds a GGUF model's vision tower."""

from collections.abc import Iterable
from pathlib import Path

from stoker.checkpoint.gguf.repository import find_companion, is_model_file, name_words, weight_bits
from stoker.checkpoint.hub import is_on_hub

_LABELS = "mmproj", "model"


def find_mmproj_file(model: Path, repo: str | None) -> Path | None:
    """Looks in the model's folder, and then in the one above it. For a model from `repo`, it may return a hub path."""
    if not is_on_hub(model):
        for folder in model.absolute().parents[:2]:
            if found := _best(model, folder.glob("*")):
                return found
    return find_companion(repo, lambda files: _best(model, files)) if repo else None


def _best(model: Path, files: Iterable[Path]) -> Path | None:
    """Two models' towers may have the same shapes, so one is taken only if its name or its folder ties it to this one.

    Among those, 16 bits are preferred: 32 add nothing, and fewer cost accuracy but save no RAM.
    """
    ggufs = [file for file in files if file.suffix.lower() == ".gguf"]
    words = name_words(model, _LABELS)
    is_alone = all(name_words(file, _LABELS) == words for file in ggufs if is_model_file(file.name))

    def is_its_tower(file: Path) -> bool:
        own = name_words(file, _LABELS)
        return "mmproj" in file.name.lower() and (words[: len(own)] == own if own else is_alone)

    def preference(file: Path) -> tuple[int, bool, int, Path]:
        return -len(name_words(file, _LABELS)), weight_bits(file) != 16, -weight_bits(file), file

    return min(filter(is_its_tower, ggufs), key=preference, default=None)
