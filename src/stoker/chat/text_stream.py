"""Detokenizes an answer token by token, and ends its text at a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from stoker.chat.stop_strings import StopStrings
from stoker.chat.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4  # some tokenizers spell a token differently at the start of a text
_MAX_UNDECODED = 32  # the decoder reads all undecoded tokens again for each new token
_MAX_PARTIAL_TOKENS = 3  # an unfinished UTF-8 character has at most this many bytes, and so tokens


class TextStream:
    """An incremental detokenizer. It holds back text that is part of a character or could become a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        kept: Sequence[str] = (),
        includes_stop: bool = False,
    ) -> None:
        """Special tokens are left out of the text, except for those in `kept`."""
        self._kept = {token: marker for marker in kept for token in tokenizer.ids_of([marker])}
        self._tokenizer, self._special_ids = tokenizer.backend, tokenizer.special_ids
        self._stops = StopStrings(stops, includes_stop)
        context = list(prompt[-_CONTEXT_TOKENS:])
        self._decoder = DecodeStream([] if tokenizer.decode(context).endswith("\ufffd") else context, True)
        self._undecoded: list[int] = []

    def add(self, token: int, may_stop: bool = True) -> str:
        """Returns the text that can now be sent. Without `may_stop`, a stop string that ends here is plain text."""
        if (new := self._decode(token)) is None:
            return ""
        return self._stops.add(new, may_stop)

    def finish(self) -> str:
        return self._stops.flush() + self._tokenizer.decode(self._undecoded)

    @property
    def stop_text(self) -> str | None:
        """The stop string that ended the text, if any."""
        return self._stops.found

    @property
    def is_inside_character(self) -> bool:
        return bool(self._undecoded)

    @property
    def stopped(self) -> bool:
        return self.stop_text is not None

    def _decode(self, token: int) -> str | None:
        text: str | None
        if token in self._kept:
            if self._undecoded:
                self._decoder = DecodeStream([], True)
            text = self._tokenizer.decode(self._undecoded) + self._kept[token]
        elif token in self._special_ids:
            return None
        else:
            self._undecoded.append(token)
            try:
                text = self._decoder.step(self._tokenizer, token)
            except Exception:  # a stray byte token has changed how the bytes before it decode
                self._decoder = DecodeStream([], True)
                text = self._tokenizer.decode(self._undecoded)
        if text is None:
            return self._decode_head() if len(self._undecoded) > _MAX_UNDECODED else None
        self._undecoded.clear()
        return text

    def _decode_head(self) -> str | None:
        """Decodes the start of a long run that never ends on a whole character, unless that would change its text."""
        head, tail, decode = (
            self._undecoded[:-_MAX_PARTIAL_TOKENS],
            self._undecoded[-_MAX_PARTIAL_TOKENS:],
            self._tokenizer.decode,
        )
        if (text := decode(head)) + decode(tail) != decode(self._undecoded) or not decode(tail).endswith("\ufffd"):
            return None
        self._decoder, self._undecoded = DecodeStream([], True), tail
        self._decoder.step(self._tokenizer, tail)
        return text
