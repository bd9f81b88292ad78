"""Typed access to a GGUF file's metadata."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from stoker.errors import StokerError

T = TypeVar("T")

# Bounds (exclusive, inclusive) for numbers by their key. Layers build tables from them before any tensor is checked.
_RANGES = (
    (re.compile("head_count"), 0, 1 << 10),
    (re.compile("key_length|value_length|dimension_count"), 0, 1 << 12),
    (re.compile("freq_base"), 1, 1e38),  # YaRN divides by its logarithm
    (re.compile(""), 1e-38, 1e38),  # the range of float32
)


@dataclass(frozen=True)
class Metadata:
    """A GGUF file's keys. Each value's type is checked as it is read, and a key without a default is required.

    `get` and `array` take whole keys. The other methods take keys without the architecture's prefix.
    """

    path: Path
    values: Mapping[str, Any]
    read_keys: set[str] = field(default_factory=set, compare=False)  # the keys that have been asked for so far

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    @property
    def layers(self) -> int:
        """The number of layers, without the multi-token prediction (MTP) blocks at the end."""
        blocks, drafting = self.size("block_count"), self.get(f"{self.architecture}.nextn_predict_layers", int, 0)
        if not 0 <= drafting < blocks:
            raise self.invalid(f"nextn_predict_layers is {drafting}, but block_count is {blocks}")
        return blocks - drafting

    def has(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.values

    def with_keys(self, added: Mapping[str, Any]) -> Self:
        return replace(self, values={**self.values, **{f"{self.architecture}.{key}": added[key] for key in added}})

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        self.read_keys.add(key)
        value = self.values.get(key, default)
        if value is None:
            raise self.invalid(f"it has no {key}")
        if not isinstance(value, kind):
            raise self.invalid(f"{key} is {type(value).__name__}, not {kind.__name__}")
        return value

    def array(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self.get(key, list, default)
        if values and not isinstance(values[0], kind):
            raise self.invalid(f"{key} holds {type(values[0]).__name__}, not {kind.__name__}")
        return values

    def size(self, key: str, default: int | None = None) -> int:
        """Returns a positive integer."""
        return self._positive(key, int, default)

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a positive real number."""
        return self._positive(key, float, default)

    def setting(self, key: str, default: T) -> T:
        """Returns any value of the default's type."""
        return self.get(f"{self.architecture}.{key}", type(default), default)

    def listed(self, key: str, kind: type[T], count: int) -> list[T]:
        """Returns a value for each of `count` layers. A single value in the file applies to all of them."""
        key = f"{self.architecture}.{key}"
        if not isinstance(self.values.get(key), list):
            return [self.get(key, kind)] * count
        if len(values := self.array(key, kind)) < count:
            raise self.invalid(f"{key} has {len(values)} entries for {count} layers")
        return values[:count]

    def require(self, key: str, only: object) -> None:
        """Refuses the file if it has this key with any value but `only`."""
        if (value := self.setting(key, only)) != only:
            raise self.invalid(f"{self.architecture}.{key} is {value}, and we can follow only {only}")

    def invalid(self, reason: str) -> StokerError:
        return StokerError(f"{self.path} is not a model that we can run: {reason}. Pick another GGUF file.")

    def _positive(self, key: str, kind: type, default: float | None) -> Any:
        key = f"{self.architecture}.{key}"
        above, most = next((above, most) for pattern, above, most in _RANGES if pattern.search(key))
        if not above < (value := self.get(key, kind, default)) <= most:
            raise self.invalid(f"{key} is {value}, and must be above {above} and at most {most}")
        return value
