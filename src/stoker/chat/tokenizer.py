"""A model's tokenizer and chat template."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import transformers

from stoker.chat.control import ControlTokens, without_nonces
from stoker.chat.gguf_tokenizer import gguf_tokenizer
from stoker.chat.grammar.compiler import Grammars
from stoker.chat.slices import SLICE_CHARACTERS, joined_tokens, slices
from stoker.chat.template import ChatTemplate, Messages
from stoker.chat.tiktoken_file import TIKTOKEN_FILE, tiktoken_tokenizer
from stoker.chat.turn_cache import TurnCache
from stoker.checkpoint.gguf.metadata import Metadata
from stoker.checkpoint.lfs import refuse_lfs_pointer
from stoker.checkpoint.locate import read_json
from stoker.errors import StokerError
from stoker.options import read_text_file

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# The files that people edit by hand, and that may therefore start with a byte order mark.
_EDITED_FILES = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_QUESTION = "stoker_question"
_QUICKLY_DECODED = 4096  # this many tokens are decoded too quickly for the GIL to matter


class NoChatTemplateError(StokerError):
    def __init__(self) -> None:
        super().__init__("This model has no chat template. Send it plain text, as a completion.")


class Tokenizer:
    """Converts between text and tokens, and renders chats.

    A model without tokenizer files still takes token ids, and its text is their numbers. If its weights are random, no
    text means anything, so it also takes text, with one token for each byte.
    """

    def __init__(
        self,
        source: Path | Metadata | None,
        vocab_size: int,
        end_ids: set[int],
        random_weights: bool,
        template_file: str | None = None,
    ) -> None:
        """`source` is a model's folder, or a GGUF file's metadata. `template_file` replaces its chat template."""
        self.vocab_size = vocab_size
        self._random_weights = random_weights
        if isinstance(source, Metadata):
            self._loaded, self._why_missing = gguf_tokenizer(source), f"{source.path} has no vocabulary"
        else:
            self._loaded, self._why_missing = _folder_tokenizer(source), f"{source} has no tokenizer.json"
        if template_file:
            self._use_template(template_file)
        elif self._loaded is not None and not self.chat_template:
            self._loaded.chat_template = _bundled_template(source)
        self.end_ids = frozenset(end_ids | {self._loaded.eos_token_id} if self._loaded is not None else end_ids)
        backend = None if self._loaded is None else self.backend
        self.grammars = Grammars(backend, vocab_size, sorted(self.end_ids - {None}))

    def _use_template(self, path: str) -> None:
        """Takes the chat template from a file, and tries it out, so that a mistake is found before the weights load."""
        if self._loaded is None:
            raise StokerError(f"{self._why_missing}, so it cannot use --chat-template-file.")
        self._loaded.chat_template = read_text_file("chat_template_file", path)
        try:
            shows_question = _QUESTION in self.render([{"role": "user", "content": _QUESTION}], [], True)
        except NoChatTemplateError:
            shows_question = False
        except StokerError as error:
            raise StokerError(f"{path} does not work as a chat template. {error}") from None
        if not shows_question:
            raise StokerError(f"{path} is not a chat template in Jinja: it does not show a user's message.")

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        if self._loaded is not None:
            return self._loaded.backend_tokenizer
        return tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id_): id_ for id_ in range(self.vocab_size)}))

    @property
    def marker_ids(self) -> frozenset[int]:
        """The added tokens, with which templates open turns, reasoning and tool calls."""
        return frozenset(() if self._loaded is None else self.backend.get_added_tokens_decoder())

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The added tokens that are marked special, which an answer's text leaves out."""
        return frozenset(id_ for id_, token in self.backend.get_added_tokens_decoder().items() if token.special)

    @property
    def chat_template(self) -> str:
        """The template's source, for searching. If the model has several templates, this holds all of them."""
        return str((self._loaded is not None and self._loaded.chat_template) or "")

    @property
    def named_tokens(self) -> Mapping[str, Any]:
        """The tokens that templates know by name, such as `bos_token`."""
        return {} if self._loaded is None else self._loaded.special_tokens_map

    def ids_of(self, tokens: Iterable[str]) -> list[int]:
        """Returns the ids of these tokens, and skips any that the vocabulary lacks."""
        return [id_ for token in tokens if (id_ := self.backend.token_to_id(token)) is not None]

    def encode(self, text: str, context: int, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenizes raw text, in which whatever spells a control token becomes one. It stops well beyond `context`."""
        if len(text) <= SLICE_CHARACTERS:
            return self._encode(text, add_special_tokens)
        encode = partial(self._encode, add_special_tokens=False)
        ids = joined_tokens(slices(text, encode, context), encode, context)
        return self.with_special_tokens(ids) if add_special_tokens else ids

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            raw = text.encode()
        except UnicodeEncodeError as error:
            raise StokerError(f"The prompt is not valid Unicode: it has {text[error.start]!a}.") from None
        if self._loaded is not None:
            # The batch call releases the GIL, so a long prompt does not stall the engine's thread.
            return self.checked(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        if not self._random_weights:
            raise StokerError(f"{self._why_missing}, so it cannot read text. Add it, or send token ids.")
        return [byte % self.vocab_size for byte in raw]

    def encode_chat(self, messages: Messages, context: int) -> list[int]:
        return self.encode_rendered(self.render_chat(messages), context)

    def render_chat(self, messages: Messages) -> str:
        """Renders messages that are in the template's own form, as `LLM` takes them."""
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise StokerError('Each message needs a role, as in {"role": "user", "content": "Hello"}.')
        if self._loaded is not None:
            messages = list(map(self._template.with_inline_reasoning, messages))
        return self.render(messages, [], True)

    def render(self, messages: Messages, tools: list[dict[str, Any]], opens_answer: bool, /, **variables: Any) -> str:
        """Returns the prompt for `encode_rendered`. It has a nonce before each control token: never show a client."""
        if self._loaded is None:
            return "\n".join(str(message.get("content")) for message in messages)
        return self._template.render(messages, tools, opens_answer, variables)

    def encode_rendered(self, prompt: str, context: int) -> list[int]:
        """Tokenizes a rendered prompt. Only the markers that follow a nonce become control tokens."""
        return self._turn_cache.encode(prompt, context)

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """Adds the tokens that the tokenizer puts around raw text, such as a start token."""
        if self._loaded is None:
            return ids
        sample = self.backend.encode("a")
        start, length = sample.sequence_ids.index(0), sample.sequence_ids.count(0)
        return [*sample.ids[:start], *ids, *sample.ids[start + length :]]

    def _encode_with_nonces(self, prompt: str) -> list[int]:
        ids = self._encode(without_nonces(prompt), add_special_tokens=False)
        return ids if self._loaded is None else self._control.corrected_ids(prompt, ids)

    @cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self.backend, self.chat_template)

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._loaded is None or not self._loaded.chat_template:
            raise NoChatTemplateError
        return ChatTemplate(self._loaded, self._control)

    @cached_property
    def _turn_cache(self) -> TurnCache:
        """Prompts are split only at the template's tokens that are tokenized alike whatever text surrounds them."""
        added = [] if self._loaded is None else self.backend.get_added_tokens_decoder().values()
        separators = [
            token.content
            for token in added
            if token.content in self.chat_template
            and not (token.lstrip or token.single_word or token.normalized)
            and sum(token.content in other.content for other in added) == 1
        ]
        return TurnCache(self._encode_with_nonces, separators)

    def decode(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) > _QUICKLY_DECODED:  # only the batch call releases the GIL
            return self.backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return self.backend.decode(token_ids, skip_special_tokens=False)

    def checked(self, token_ids: Iterable[Any]) -> list[int]:
        """Returns the ids as a list, or raises if one is not a whole number within the model's vocabulary."""
        try:
            ids = list(map(operator.index, token_ids))
        except TypeError:
            raise StokerError("A prompt is text, a list of whole token ids, or a list of messages.") from None
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_size:
                raise StokerError(f"Token id {token} is outside the model's vocabulary, 0 to {self.vocab_size - 1}.")
        return ids


def _bundled_template(source: Path | Metadata | None) -> str | None:
    """Returns our own template for DeepSeek-V4, whose prompt is published only as Python that we never run."""
    if isinstance(source, Metadata):
        is_ours, is_0731 = source.architecture == "deepseek4", False
    elif source and (source / "config.json").exists():
        config, encoder = read_json(source / "config.json"), source / "encoding" / "encoding_dsv4.py"
        is_ours = config.get("model_type") == "deepseek_v4"
        # The encoder's text tells the releases apart. Without that file, only the later one has a DSpark draft head.
        is_0731 = b"Beyond maximum" in encoder.read_bytes() if encoder.is_file() else "dspark_block_size" in config
    else:
        return None
    template = Path(__file__).with_name("deepseek_v4.jinja").read_text("utf-8")
    return f"{{%- set is_0731 = {is_0731} -%}}\n{template}" if is_ours else None


def _has_plain_tokenizer(folder: Path) -> bool:
    """Whether transformers can load the folder's tokenizer without running the checkpoint's code."""
    return (folder / "tokenizer.json").exists() and "auto_map" not in read_json(folder / "tokenizer_config.json")


def _auto_tokenizer(folder: Path) -> "transformers.PreTrainedTokenizerFast":
    """Loads the tokenizer from a copy of the folder that has no byte order marks.

    Some editors save such a mark. transformers refuses it in JSON, and copies it from a template into every prompt.
    """
    with TemporaryDirectory() as clean:
        for path in folder.resolve().iterdir():
            if path.name in _EDITED_FILES:
                Path(clean, path.name).write_text(path.read_text("utf-8-sig"), "utf-8")
            else:
                Path(clean, path.name).symlink_to(path)
        return transformers.AutoTokenizer.from_pretrained(clean, trust_remote_code=False)


def _folder_tokenizer(folder: Path | None) -> "transformers.PreTrainedTokenizerFast | None":
    if folder and (folder / TIKTOKEN_FILE).exists() and not _has_plain_tokenizer(folder):
        return tiktoken_tokenizer(folder)
    if not folder or not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return None
    try:
        return _auto_tokenizer(folder)
    except Exception as error:  # the Rust side raises plain Exception
        for name in (*_VOCABULARY_FILES, "merges.txt", "tokenizer_config.json"):
            refuse_lfs_pointer(folder / name)
        raise StokerError(f"The tokenizer in {folder} cannot be read ({error}).") from None
