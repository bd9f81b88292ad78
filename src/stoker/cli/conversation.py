"""Turns with a model, in a terminal: answers go to standard output, and all else to standard error."""

import time
from contextlib import closing, suppress

import typer

from stoker.chat.tokenizer import NoChatTemplateError
from stoker.engine.llm import LLM
from stoker.engine.output import Output, join
from stoker.engine.sampling import Sampling
from stoker.errors import ContextLengthError, StokerError


class Conversation:
    def __init__(self, llm: LLM, sampling: Sampling, system: str | None) -> None:
        self._llm = llm
        self._sampling = sampling
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def answer(self, text: str) -> None:
        """Streams the answer, then its speed. A turn that fails or is interrupted is left out of the history."""
        question = {"role": "user", "content": text}
        prompt = self._tokenize([*self._opening, *self._turns, question])
        pieces, times = [], [time.perf_counter()]
        with closing(self._llm.stream(prompt, self._sampling)) as stream:
            for piece in stream:
                times.append(time.perf_counter())
                pieces.append(piece)
                print(piece.text, end="", flush=True)
        print(flush=True)
        _note(_speed(pieces, prefill_s=times[1] - times[0], decode_s=times[-1] - times[1]))
        self._turns += [question, {"role": "assistant", "content": join(pieces).text}]

    def clear(self) -> None:
        self._turns.clear()

    def _tokenize(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            return self._llm.tokenize(messages)
        except NoChatTemplateError:  # a base model continues plain text
            return self._llm.tokenize("\n".join(message["content"] for message in messages))


def chat_in_terminal(conversation: Conversation) -> None:
    with suppress(ImportError):  # not every Python is built with it
        import readline  # noqa: F401  (importing it gives `input` line editing and history)
    _note("Ctrl-C stops an answer, /clear forgets the conversation, and /exit or Ctrl-D leaves.")
    while (line := _read_line()) != "/exit":
        try:
            if line == "/clear":
                conversation.clear()
            elif line:
                conversation.answer(line)
        except KeyboardInterrupt:
            print()
        except ContextLengthError as error:
            _note(f"{error} /clear starts a new conversation.")
        except StokerError as error:
            _note(str(error))


def _read_line() -> str:
    try:
        return input("> ").strip()
    except EOFError:
        print()
        return "/exit"


def _speed(pieces: list[Output], prefill_s: float, decode_s: float) -> str:
    last = pieces[-1]
    computed = last.prompt_tokens - last.cached_tokens
    decoded = sum(len(piece.token_ids) for piece in pieces[1:])  # the first token comes out of prefill
    line = f"Prefill: {computed} tokens in {prefill_s:.2f} s, {computed / prefill_s:.1f} tok/s."
    if decoded:
        line += f" Decode: {decoded} tokens in {decode_s:.2f} s, {decoded / decode_s:.1f} tok/s."
    if last.finish_reason == "length":
        line += " The answer was cut at the token limit."
    return line


def _note(text: str) -> None:
    typer.secho(text, err=True, dim=True)
