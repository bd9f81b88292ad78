"""Answers from a model that this process has loaded."""

import time
from collections.abc import Sequence
from contextlib import closing

from stoker.chat.answer import Answer, engine_sampling
from stoker.chat.attachments import split_at_images
from stoker.chat.conversation import Conversation, Message
from stoker.chat.defaults import ChatDefaults
from stoker.chat.format import PreparedTurn
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.chat.parsing.events import Reasoning, Text
from stoker.chat.tokenizer import NoChatTemplateError
from stoker.cli.terminal.conversation import AnswerStream, Ending
from stoker.errors import StokerError
from stoker.llm import LLM, chat_format
from stoker.sampling import Sampling


class LocalModel:
    def __init__(self, llm: LLM, sampling: Sampling, defaults: ChatDefaults) -> None:
        self._llm = llm
        self._sampling = sampling
        self._format = chat_format(llm, "auto", defaults)

    def __call__(self, messages: Sequence[Message]) -> AnswerStream:
        turn = self._prepare(messages)
        answer, times, tokens = Answer(turn, self._sampling, streams=True), [time.perf_counter()], []
        with closing(self._llm.stream(turn.prompt, engine_sampling(turn, self._sampling))) as stream:
            for piece in map(answer.add, stream):
                times.append(time.perf_counter())
                tokens.append(len(piece.token_ids))
                yield from (event for event in answer.take_events() if isinstance(event, Reasoning | Text))
                if piece.finish_reason:
                    break
        is_full = piece.prompt_tokens + sum(tokens) >= self._llm.max_model_len
        yield Ending(
            prefill_tokens=piece.prompt_tokens - piece.cached_tokens,
            prefill_s=times[1] - times[0],
            decode_tokens=sum(tokens[1:]),
            decode_s=times[-1] - times[1],
            cut=None if piece.finish_reason != "length" else "context" if is_full else "limit",
        )

    def _prepare(self, messages: Sequence[Message]) -> PreparedTurn:
        try:
            return self._format.prepare(Conversation(messages), AnswerConstraints(), self._llm.max_model_len)
        except NoChatTemplateError:  # a base model continues plain text
            text = "\n".join(message.text for message in messages)
            if len(split_at_images(text)) > 1:
                raise StokerError("This model has no chat template, so it cannot be shown an image.") from None
            return PreparedTurn(self._llm.tokenize(text))
