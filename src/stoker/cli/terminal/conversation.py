"""A conversation with a model, wherever that runs."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from stoker.chat.conversation import Message
from stoker.chat.parsing.events import Reasoning, Text
from stoker.cli.terminal.screen import Screen, note

_CUTS = {
    "limit": "The answer was cut at the token limit. --max-tokens raises it.",
    "context": "The answer was cut, since the context is full. Start a new conversation, or raise --max-model-len.",
}


@dataclass(frozen=True)
class Ending:
    """How an answer ended, and how fast it came."""

    prefill_tokens: int  # without the cached ones
    prefill_s: float
    decode_tokens: int  # without the first, which comes out of prefill
    decode_s: float
    cut: Literal["limit", "context"] | None

    def __str__(self) -> str:
        phases = ("Prefill", self.prefill_tokens, self.prefill_s), ("Decode", self.decode_tokens, self.decode_s)
        speeds = " ".join(
            f"{phase}: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tok/s."
            for phase, tokens, seconds in phases
            if tokens and seconds
        )
        return f"{speeds}\n{_CUTS[self.cut]}" if self.cut else speeds


# An answer ends with an `Ending`, or raises. Closing it early cancels the request.
AnswerStream = Generator[Reasoning | Text | Ending, None, None]
Model = Callable[[Sequence[Message]], AnswerStream]


class TerminalChat:
    def __init__(self, model: Model, system: str | None, images: Sequence[str] = ()) -> None:
        """`images` are texts from `image_text`, with which each new conversation begins."""
        self._model, self._images = model, images
        self._opening = [Message("system", system)] if system else []
        self._turns: list[Message] = []

    def answer(self, text: str) -> None:
        """Streams the answer, then its speed. A turn that fails or is interrupted is left out of the history."""
        question = Message("user", text if self._turns else "\n".join([*self._images, text]))
        with closing(Screen()) as screen, closing(self._model([*self._opening, *self._turns, question])) as stream:
            while not isinstance(event := next(stream), Ending):
                screen.show(event)
            screen.show(Text(""))  # even an empty answer ends its line
        note(str(event))
        self._turns += [question, Message("assistant", screen.text, screen.reasoning)]

    def clear(self) -> None:
        self._turns.clear()
