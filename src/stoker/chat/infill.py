# ruff: noqa: RUF001
"""Writes prompts for fill-in-the-middle: the text before a gap, the text after it, and a marker that asks for the gap.

Only the markers become control tokens. A file that spells one stays text, as a chat's messages do.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from stoker.chat.tokenizer import Tokenizer
from stoker.errors import ContextLengthError, StokerError
from stoker.sampling import Sampling

_MARKERS = (  # the markers of the prefix, the suffix and the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_REPOSITORY, _FILE = "<|repo_name|>", "<|file_sep|>"  # Qwen's markers for a prompt of several files
# A chat model's checkpoint may list only the token that ends its turn, which is not the one that ends a gap.
_ENDS = "<|endoftext|>", "<|fim_pad|>", "<fim_pad>", _REPOSITORY, _FILE


class OtherFile(NamedTuple):
    name: str
    text: str


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._markers = next((ids for names in _MARKERS if len(ids := tokenizer.ids_of(names)) == len(names)), [])
        self._file_markers = tokenizer.ids_of([_REPOSITORY, _FILE])
        self._stop_ids = (*self._markers, *tokenizer.ids_of(_ENDS))

    def with_stop_ids(self, sampling: Sampling) -> Sampling:
        stop_ids = () if sampling.ignore_eos else self._stop_ids
        return replace(sampling, stop_token_ids=(*sampling.stop_token_ids, *stop_ids))

    def prompt(self, prefix: str | list[int], suffix: str) -> list[int]:
        return self._tokenizer.with_special_tokens(self._gap(prefix, suffix))

    def prompt_with_files(
        self, prefix: str, suffix: str, files: Sequence[OtherFile], room: int
    ) -> tuple[list[int], bool]:
        """Puts other files before the gap, and says whether the first had to go to leave `room` for the answer."""
        gap, (head, tail) = self._gap(prefix, suffix), self._frame()
        left = self._context - room - len(self._tokenizer.with_special_tokens(head + tail + gap))
        kept: list[list[int]] = []
        with suppress(ContextLengthError):  # that file alone is far beyond the context
            for file in reversed(files):
                if (left := left - len(ids := self._file(file))) < 0:
                    break
                kept.append(ids)
        before = [*head, *(token for ids in reversed(kept) for token in ids), *tail] if kept else []
        return self._tokenizer.with_special_tokens(before + gap), len(kept) < len(files)

    def _gap(self, prefix: str | list[int], suffix: str) -> list[int]:
        if not self._markers:
            raise StokerError("This model cannot fill in the middle, as a suffix asks: it has no tokens for that.")
        opening, between, asking = self._markers
        return [
            opening,
            *(self._text(prefix) if isinstance(prefix, str) else prefix),
            between,
            *self._text(suffix),
            asking,
        ]

    def _frame(self) -> tuple[list[int], list[int]]:
        """Returns what goes before and after the other files. A request names neither its project nor its own file."""
        if len(self._file_markers) < 2:
            return [], []
        repository, file = self._file_markers
        return [repository, *self._text("project\n")], [file, *self._text("current_file\n")]

    def _file(self, file: OtherFile) -> list[int]:
        if len(self._file_markers) < 2:
            return self._text(f"--- {file.name}\n{file.text}\n\n")
        return [self._file_markers[1], *self._text(f"{file.name}\n{file.text}")]

    def _text(self, text: str) -> list[int]:
        return self._tokenizer.encode_rendered(text, self._context)
