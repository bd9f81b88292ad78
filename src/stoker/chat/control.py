"""Keeps a client's text from becoming control tokens.

A chat template or a dialect that writes a control token on purpose puts a nonce, a secret random string, before it.
When the prompt is tokenized, the nonces are removed, and only the markers that had one become control tokens. The
client's text is never changed, so it does not matter how a marker in it is spelt or split. A template that searches a
message for a marker searches for the marker with its nonce, and so finds none.
"""

import re
import secrets
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

from tokenizers import AddedToken, Tokenizer

# The nonce never leaves the process, and no token id depends on it. Being ASCII, it passes through JSON unchanged.
NONCE = secrets.token_hex(16)

_TAG = re.compile(r"<[^<>]+>")
_MARKUP = re.compile(r"[<\[|\uff5c◁].+[>\]|\uff5c▷]", re.DOTALL)
_HTML = re.compile(  # Gemma's vocabulary has these as added tokens
    r"</?(?:a|b|bbox|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|s|span|strong|sub"
    r"|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
_TYPED_SWITCHES = ("/nothink",)  # GLM's switch, which users type at the end of a message
# Templates search messages for these, whether or not the vocabulary has them.
_SEARCHED_TAGS = ("<think>", "</think>", "<tool_response>", "</tool_response>")


def as_control_tokens(markup: str) -> str:
    """Makes each tag in `markup` a control token, if the vocabulary has it. Never pass it a client's text."""
    return _TAG.sub(lambda tag: NONCE + tag[0], markup)


def without_nonces(prompt: str) -> str:
    return prompt.replace(NONCE, "")


class ControlTokens:
    """The control tokens of a tokenizer: the added tokens that give a prompt its structure."""

    def __init__(self, backend: Tokenizer, template: str) -> None:
        self._backend = backend
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self._ids = {token.content: id_ for id_, token in self._added.items() if _is_control(token, template)}
        self._id_set = frozenset(self._ids.values())
        self._markers = {*self._ids, *_SEARCHED_TAGS}
        self._lengths = sorted(set(map(len, self._markers)), reverse=True)
        self._first_character = re.compile("|".join({re.escape(marker[0]) for marker in self._markers}))

    def add_nonces(self, text: str) -> str:
        """Puts a nonce before every marker in a template's own text."""
        starts = [start for start, _ in self._markers_in(text)]
        return NONCE.join(text[start:end] for start, end in pairwise([0, *starts, len(text)]))

    def tokens_without_nonce(self, prompt: str) -> set[str]:
        """Returns the control tokens that `prompt` spells with no nonce before them."""
        found = {marker for start, marker in self._markers_in(prompt) if not prompt.endswith(NONCE, 0, start)}
        return found & self._ids.keys()

    def corrected_ids(self, prompt: str, ids: list[int]) -> list[int]:
        """Returns the prompt's tokens, given the `ids` that the model's tokenizer made of it without its nonces.

        Those are right unless a marker without a nonce became a control token. Only then is it tokenized again.
        """
        first, *parts = prompt.split(NONCE)
        meant = [self._ids.get(self._marker_at(part, 0)) for part in parts]
        if [id_ for id_ in ids if id_ in self._id_set] == [id_ for id_ in meant if id_ is not None]:
            return ids
        text = first + "".join(part if id_ is None else NONCE + part for part, id_ in zip(parts, meant, strict=True))
        [encoding] = self._strict.encode_batch([text], add_special_tokens=False)
        return [id_ for own in map(self._model_ids, encoding.tokens, encoding.ids) for id_ in own]

    def _markers_in(self, text: str) -> Iterator[tuple[int, str]]:
        end = 0
        for match in self._first_character.finditer(text):
            if match.start() >= end and (marker := self._marker_at(text, match.start())):
                yield match.start(), marker
                end = match.start() + len(marker)

    def _marker_at(self, text: str, start: int) -> str:
        candidates = (text[start : start + length] for length in self._lengths)
        return next((marker for marker in candidates if marker in self._markers), "")

    @cached_property
    def _strict(self) -> Tokenizer:
        """A tokenizer that shares the model's vocabulary, but recognises a control token only after a nonce."""
        strict = Tokenizer(self._backend.model)
        strict.normalizer, strict.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        strict.add_tokens(
            [
                AddedToken(NONCE + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                if id_ in self._id_set
                else token
                for id_, token in self._added.items()
            ]
        )
        return strict

    @cached_property
    def _ordinary_ids(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self._added.items() if id_ not in self._id_set}

    def _model_ids(self, token: str, id_: int) -> list[int]:
        """Returns the model's ids for a token of the strict tokenizer, which numbers added tokens differently."""
        if NONCE in token:
            return [self._ids[without_nonces(str(self._strict.id_to_token(id_)))]]
        model = self._backend.model
        if token in self._ids and token != getattr(model, "unk_token", None):  # ordinary merges produced this token
            return [part.id for character in token for part in model.tokenize(character)]
        return [self._ordinary_ids.get(token, id_)]


def _is_control(token: AddedToken, template: str) -> bool:
    """Many control tokens are not marked special, so any added token that looks like markup counts, except HTML."""
    text = token.content
    if not text.strip() or text in _TYPED_SWITCHES:
        return False
    return bool(token.special or (_MARKUP.fullmatch(text) and (not _HTML.fullmatch(text) or text in template)))
