"""OpenAI Completions, which evaluation harnesses also use to score prompts."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar, Self

from fastapi import APIRouter, Request, Response
from pydantic import Field, field_validator, model_validator

from stoker.chat.conversation import Json
from stoker.chat.grammar.spec import AnswerConstraints, GrammarSpec
from stoker.chat.infill import InfillFormat
from stoker.output import Logprob, Output
from stoker.sampling import MAX_LOGPROBS, Sampling
from stoker.server.apis.openai import ChoicesReply, CommonFields, finite
from stoker.server.apis.token_text import TextOffsets, TokenText
from stoker.server.errors import RequestError
from stoker.server.fields import unsupported
from stoker.server.generation import Generation, start_generation
from stoker.server.grammar import with_grammar
from stoker.server.large_json import encoded_batches
from stoker.server.limits import cost
from stoker.server.served_model import ServedModel

MAX_CHOICES = 4096  # prompts times n
_DEFAULT_MAX_TOKENS = 16  # OpenAI's default


class CompletionFields(CommonFields):
    unsupported: ClassVar = unsupported.COMPLETIONS

    prompt: list[str | list[int]]
    suffix: str = ""  # the text that follows the answer
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @field_validator("prompt", mode="plain", json_schema_input_type=str | list[int] | list[str | list[int]])
    @classmethod
    def _prompt_list(cls, prompt: Any) -> Any:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
            return prompt
        raise ValueError("Input should be a string, a list of token ids, or a list of either")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.suffix and self.echo:
            raise RequestError("Give only one of suffix and echo.", param="suffix")
        if (choices := len(self.prompt) * self.n) > MAX_CHOICES:
            raise RequestError(
                f"The prompts times n make {choices} choices; the limit is {MAX_CHOICES}.", param="prompt"
            )
        return self


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


def _logprob_table(
    token_text: TokenText, tokens: Sequence[int], scores: Sequence[Logprob | None], offsets: Sequence[int]
) -> dict[str, Iterator[bytes]]:
    """Returns the columns of a choice's `logprobs`, each as batches of JSON."""

    def top(score: Logprob) -> dict[str, float]:
        """Lists the likeliest tokens and the chosen one. Of two with the same text, the likelier stays."""
        by_text: dict[str, float] = {}
        for token, logprob in [*score.top.items(), (score.token_id, score.logprob)]:
            by_text.setdefault(token_text.text(token), finite(logprob))
        return by_text

    return {
        "tokens": encoded_batches(map(token_text.text, tokens)),
        "token_logprobs": encoded_batches(score and finite(score.logprob) for score in scores),
        "top_logprobs": encoded_batches(score and top(score) for score in scores),
        "text_offset": encoded_batches(offsets),
    }


class EchoedPrompt:
    """A prompt that `echo` puts before its answers. Its table of logprobs is encoded once for all of its choices."""

    def __init__(self, token_text: TokenText, text: str, tokens: list[int]) -> None:
        self.text = text
        self._token_text, self._tokens = token_text, tokens
        self._table: dict[str, list[bytes]] = {}

    def table(self, prompt_logprobs: list[Logprob]) -> dict[str, list[bytes]]:
        if not self._table:
            scores = [None, *prompt_logprobs]  # nothing predicts the first token
            table = _logprob_table(self._token_text, self._tokens, scores, self._offsets())
            self._table = {name: list(column) for name, column in table.items()}
        return self._table

    def _offsets(self) -> list[int]:
        offsets = TextOffsets(self._token_text)
        starts = [offsets.advance(token) for token in self._tokens]
        added = max(offsets.end - len(self.text), 0)  # a BOS token is in the prompt's tokens but not in its text
        return [max(start - added, 0) for start in starts]


class ChoiceBuilder:
    """Turns one answer's pieces into the fields of a choice. The first piece also carries the echo, if there is one."""

    def __init__(self, token_text: TokenText, echo: EchoedPrompt | None, with_logprobs: bool) -> None:
        self._token_text = token_text
        self._echo = echo
        self._with_logprobs = with_logprobs
        self._offsets = TextOffsets(token_text, start=len(echo.text) if echo else 0)

    def add(self, piece: Output) -> Json:
        echo, self._echo = self._echo, None
        return {
            "text": echo.text + piece.text if echo else piece.text,
            "logprobs": self._table(echo, piece) if self._with_logprobs else None,
            "finish_reason": piece.finish_reason,
        }

    def _table(self, echo: EchoedPrompt | None, piece: Output) -> Json:
        tokens = [score.token_id for score in piece.logprobs]
        table = _logprob_table(self._token_text, tokens, piece.logprobs, list(map(self._offsets.advance, tokens)))
        if echo:
            return {name: chain(column, table[name]) for name, column in echo.table(piece.prompt_logprobs).items()}
        return table


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def __init__(
        self, generation: Generation, model_name: str, fields: CompletionFields, builders: list[ChoiceBuilder]
    ) -> None:
        super().__init__(generation, model_name, fields)
        self._builders = builders

    def full_choice(self, index: int, output: Output) -> Json:
        return self._builders[index].add(output)

    def empty_chunk_choice(self) -> Json:
        return {"text": "", "logprobs": None, "finish_reason": None}

    def chunk_choices(self, index: int, piece: Output) -> Iterator[Json]:
        yield self._builders[index].add(piece)


def routes(served: ServedModel) -> APIRouter:
    router = APIRouter()
    token_text = TokenText(served.llm)
    infill = InfillFormat(served.chat_format.tokenizer, served.llm.max_model_len)

    def prepare(fields: CompletionFields) -> tuple[list[list[int]], list[str | None], Sampling]:
        sampling = fields.sampling(
            {"max_tokens": _DEFAULT_MAX_TOKENS, **served.llm.sampling_defaults},
            logprobs=fields.logprobs,
            prompt_logprobs=fields.logprobs if fields.echo else None,
        )
        prompts: Iterable[str | list[int]] = fields.prompt
        if fields.suffix:
            prompts = (infill.prompt(prefix, fields.suffix) for prefix in fields.prompt)
            sampling = infill.with_stop_ids(sampling)
        return cost.tokenize_prompts(served.llm, prompts), echoes(fields), sampling

    def echoes(fields: CompletionFields) -> list[str | None]:
        if not fields.echo:
            return [None] * len(fields.prompt)
        return [prompt if isinstance(prompt, str) else served.llm.detokenize(prompt) for prompt in fields.prompt]

    @router.post("/v1/completions")
    async def create(request: Request) -> Response:
        fields = await CompletionFields.read(request)
        arrived = time.perf_counter()
        prompts, texts, sampling = await asyncio.to_thread(prepare, fields)
        cost.reserve_echoes(texts, fields.n)
        sampling = cost.admit(prompts, sampling, fields.n, served.llm.max_model_len, fields.stream)
        constraints = AnswerConstraints(**fields.answer_format())
        sampling = await with_grammar(served, sampling, GrammarSpec(constraints) if constraints.has_format else None)
        generation = await start_generation(served, prompts, sampling, fields.n, arrived)
        echoed = [
            None if text is None else EchoedPrompt(token_text, text, prompt)
            for text, prompt in zip(texts, generation.prompts, strict=True)
        ]
        with_logprobs = fields.logprobs is not None
        builders = [ChoiceBuilder(token_text, echo, with_logprobs) for echo in echoed for _ in range(fields.n)]
        return await CompletionReply(generation, served.name, fields, builders).respond(request, fields.stream)

    return router
