"""Presents a GGUF model as one table of tensors, however many parts it is split into."""

import re
from dataclasses import dataclass
from pathlib import Path

from stoker.checkpoint.file_version import FileVersion
from stoker.checkpoint.gguf.header import StoredTensor, read_header
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.errors import StokerError

PART_SUFFIX = re.compile(r"-\d{5}(-of-(\d{5})\.gguf)$", re.IGNORECASE)


@dataclass(frozen=True)
class GgufFile:
    metadata: Metadata
    tensors: dict[str, StoredTensor]
    parts: list[FileVersion]

    @classmethod
    def open(cls, path: Path) -> "GgufFile":
        """Reads the headers of all the parts. `path` may be any one of them."""
        paths = parts_of(path)
        headers = [read_header(part) for part in paths]
        tensors: dict[str, StoredTensor] = {}
        for index, (part, header) in enumerate(zip(paths, headers, strict=True)):
            split = Metadata(part, header.values)
            # a merged file has a count of 0
            number, count = split.get("split.no", int, 0), split.get("split.count", int, 0) or 1
            if (number, count) != (index, len(paths)):
                raise StokerError(
                    f"{part} is part {number + 1} of {count}, which its name does not say. "
                    f"Keep the parts in one folder, with names that end as in -{number + 1:05}-of-{count:05}.gguf."
                )
            for tensor in header.tensors:
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise StokerError(f"{part} repeats the tensor {tensor.name}. Are all parts of the same model?")
        return cls(Metadata(paths[0], headers[0].values), tensors, [header.version for header in headers])

    def has_kind(self, ending: str) -> bool:
        """Whether any block has a tensor whose name ends with `ending`."""
        return any(name.endswith(f".{ending}") for name in self.tensors)


def parts_of(path: Path) -> list[Path]:
    match = PART_SUFFIX.search(path.name)
    if not match or not int(match[2]):
        return [path]
    stem = path.name[: match.start()]
    return [path.with_name(f"{stem}-{number:05}{match[1]}") for number in range(1, int(match[2]) + 1)]
