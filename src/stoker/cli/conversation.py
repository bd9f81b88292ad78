"""Chats with a model in a terminal. Answers go to standard output, and everything else to standard error."""

import time
from contextlib import closing, suppress

import typer

from stoker.chat import conversation as chat
from stoker.chat.answer import Answer, engine_sampling
from stoker.chat.conversation import Message
from stoker.chat.defaults import ChatDefaults
from stoker.chat.format import PreparedTurn
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.chat.parsing.events import Event, Reasoning, Text
from stoker.chat.tokenizer import NoChatTemplateError
from stoker.errors import ContextLengthError, StokerError
from stoker.llm import LLM, chat_format
from stoker.output import Output
from stoker.sampling import Sampling


class TerminalChat:
    def __init__(self, llm: LLM, sampling: Sampling, system: str | None, defaults: ChatDefaults | None = None) -> None:
        self._llm = llm
        self._sampling = sampling
        self._format = chat_format(llm, "auto", defaults)
        self._opening = [Message("system", system)] if system else []
        self._turns: list[Message] = []

    def answer(self, text: str) -> None:
        """Streams the answer, then its speed. A turn that fails or is interrupted is left out of the history."""
        question = Message("user", text)
        turn = self._prepare([*self._opening, *self._turns, question])
        answer, screen = Answer(turn, self._sampling, streams=True), _Screen()
        pieces, times = [], [time.perf_counter()]
        with closing(self._llm.stream(turn.prompt, engine_sampling(turn, self._sampling))) as stream:
            for piece in map(answer.add, stream):
                times.append(time.perf_counter())
                pieces.append(piece)
                screen.show(answer.take_events())
                if piece.finish_reason:
                    break
        screen.end_reasoning()
        print(flush=True)
        _note(_speed(pieces, prefill_s=times[1] - times[0], decode_s=times[-1] - times[1]))
        self._turns += [question, Message("assistant", screen.text, screen.reasoning)]

    def clear(self) -> None:
        self._turns.clear()

    def _prepare(self, messages: list[Message]) -> PreparedTurn:
        try:
            return self._format.prepare(chat.Conversation(messages), AnswerConstraints(), self._llm.max_model_len)
        except NoChatTemplateError:  # a base model continues plain text
            return PreparedTurn(self._llm.tokenize("\n".join(message.text for message in messages)))


class _Screen:
    """Prints one answer, with its reasoning dimmed on standard error, and keeps what it has printed."""

    def __init__(self) -> None:
        self.text = self.reasoning = ""
        self._is_reasoning = False

    def show(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Reasoning):
                self.reasoning, self._is_reasoning = self.reasoning + event.text, True
                typer.secho(event.text, err=True, dim=True, nl=False)
            elif isinstance(event, Text):
                self.end_reasoning()
                self.text += event.text
                print(event.text, end="", flush=True)

    def end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            _note("\n")


def chat_in_terminal(conversation: TerminalChat) -> None:
    with suppress(ImportError):  # not every Python is built with readline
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
