"""An answer's text, token by token, cut at a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from stoker.chat.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4  # some tokenizers spell a token differently at the start of a text


class TextStream:
    """Text is held back while it is half a character, or could become a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer.backend
        self._stops = stops
        context = list(prompt[-_CONTEXT_TOKENS:])
        self._decoder = DecodeStream([] if tokenizer.decode(context).endswith("\ufffd") else context, True)
        self._undecoded: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._undecoded.append(token)
        try:
            new = self._decoder.step(self._tokenizer, token)
        except Exception:  # a stray byte token has changed how the bytes before it read
            new, self._decoder = self._tokenizer.decode(self._undecoded), DecodeStream([], True)
        if new is None:
            return ""
        self._undecoded.clear()
        text = self._held + new
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.stopped = bool(found)
        certain = min(found) if found else min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = "" if found else text[certain:]
        return text[:certain]

    def finish(self) -> str:
        return self._held + self._tokenizer.decode(self._undecoded)


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    return next(at for at in range(max(0, len(text) - len(stop)), len(text) + 1) if stop.startswith(text[at:]))
