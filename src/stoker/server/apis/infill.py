"""llama-server's `/infill`, through which editor plug-ins such as llama.vim complete the code at the cursor."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from stoker.chat.conversation import Json
from stoker.chat.grammar.spec import AnswerConstraints, GrammarSpec
from stoker.chat.infill import InfillFormat, OtherFile
from stoker.errors import EngineError
from stoker.output import Output, join
from stoker.sampling import Sampling
from stoker.server.activity.timings import PromptProgress
from stoker.server.body import Fields, Items, at_most
from stoker.server.errors import describe
from stoker.server.fields import unsupported
from stoker.server.fields.format import FormatFields
from stoker.server.fields.sampling import SamplingFields
from stoker.server.generation import Generation, start_generation
from stoker.server.grammar import with_grammar
from stoker.server.limits import cost
from stoker.server.reply import Reply, data_event
from stoker.server.served_model import ServedModel

MAX_FILES = 1024
_MAX_NAMES = 256
_USUAL_ROOM = 128  # the tokens that other files must leave free, if the request sets no limit on its answer
# The settings that turn off each of llama-server's samplers, for a request whose list leaves it out.
_SAMPLERS_OFF: dict[str, Json] = {
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "temperature": {"temperature": 1.0},
    "penalties": {"repeat_last_n": 0},
}


class ExtraFile(Fields):
    filename: str = "file"
    text: str


class InfillFields(SamplingFields, FormatFields):
    unsupported: ClassVar = unsupported.INFILL

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[ExtraFile], at_most(MAX_FILES)] = Field(default_factory=list)
    prompt: str = ""  # follows the prefix. Plug-ins send the cursor's line here
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = -1
    samplers: Annotated[Items[str], at_most(_MAX_NAMES)] | None = None
    response_fields: Annotated[Items[str], at_most(_MAX_NAMES)] = Field(default_factory=list)
    stream: bool = False
    return_progress: bool = False

    def settings(self) -> Json:
        settings = super().settings()
        if self.samplers is not None:
            for name in _SAMPLERS_OFF.keys() - set(self.samplers):
                settings |= _SAMPLERS_OFF[name]
            if "infill" in self.samplers:  # that sampler keeps only the few likeliest tokens, and nearly always one
                settings["temperature"] = 0.0
        return settings


class LineLimits:
    """Ends an answer at a line that is indented too little, or at the first line break after its time is up."""

    calls = reasoning_tokens = 0
    may_parse_slowly = False

    def __init__(self, least_indent: int, milliseconds: float) -> None:
        self._least_indent, self._seconds = least_indent, milliseconds / 1000
        self._indent: int | None = None  # of the current line, while it has only white space
        self._started: float | None = None

    def add(self, output: Output) -> Output:
        self._started = self._started or time.perf_counter()
        is_late = 0 < self._seconds < time.perf_counter() - self._started
        for at, character in enumerate(output.text):
            is_outdented = self._indent is not None and character not in " \t" and self._indent < self._least_indent
            if is_outdented or (is_late and character == "\n"):
                return replace(
                    output, text=output.text[: at + (not is_outdented)], finish_reason="length", stop_text=""
                )
            is_indent = self._indent is not None and character in " \t"
            self._indent = 0 if character == "\n" else (self._indent or 0) + 1 if is_indent else None
        return output


class InfillReply(Reply):
    def __init__(self, generation: Generation, model_name: str, fields: InfillFields, is_truncated: bool) -> None:
        super().__init__(generation, fields.return_progress)
        self._model_name, self._wanted, self._is_truncated = model_name, fields.response_fields, is_truncated

    def full_body(self, answers: list[list[Output]]) -> Json:
        return self._last(join(answers[0]))

    def start_events(self) -> Iterator[bytes]:
        return iter(())

    def piece_events(self, index: int, piece: Output) -> Iterator[bytes]:
        yield data_event(self._chunk(piece.text))
        if piece.finish_reason:
            yield data_event(self._last(replace(piece, text="")))

    def progress_events(self, progress: PromptProgress) -> Iterator[bytes]:
        yield data_event(self._chunk("") | progress.field())

    def keep_alive_events(self) -> Iterator[bytes]:
        yield b": working\n\n"

    def end_events(self) -> Iterator[bytes]:
        return iter(())

    def error_events(self, error: EngineError) -> Iterator[bytes]:
        yield data_event(describe(error)[1])

    def _chunk(self, text: str) -> Json:
        usage = self._generation.usage
        counts = {"tokens_predicted": usage.answer_tokens, "tokens_evaluated": usage.prompt_tokens}
        return {"index": 0, "content": text, "stop": False, **counts}

    def _last(self, output: Output) -> Json:
        body = self._chunk(output.text) | self._timings()
        body |= {
            "stop": True,
            "model": self._model_name,
            "stop_type": "limit" if output.finish_reason == "length" else "word" if output.stop_text else "eos",
            "stopping_word": output.stop_text or "",
            "tokens_cached": self._generation.usage.cached_tokens,
            "truncated": self._is_truncated,
        }
        picked = {path: _at(body, path) for path in self._wanted}
        return {path: value for path, value in picked.items() if value is not None} if picked else body


def _at(value: Any, path: str) -> Any:
    """Returns the value at a path such as "timings/prompt_n", or None."""
    for key in path.split("/", 2):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def routes(served: ServedModel) -> APIRouter:
    router, context = APIRouter(), served.llm.max_model_len
    form = InfillFormat(served.chat_format.tokenizer, context)

    def prepare(fields: InfillFields) -> tuple[list[int], bool, Sampling]:
        sampling = fields.sampling(served.llm.sampling_defaults)
        files = [OtherFile(each.filename, each.text) for each in fields.input_extra]
        room = min(sampling.max_tokens or _USUAL_ROOM, context // 4)
        prompt, is_truncated = form.prompt_with_files(
            fields.input_prefix + fields.prompt, fields.input_suffix, files, room
        )
        return served.llm.tokenize(prompt), is_truncated, form.with_stop_ids(sampling)

    @router.post("/infill")
    async def infill(request: Request) -> Response:
        fields = await InfillFields.read(request)
        arrived = time.perf_counter()
        prompt, is_truncated, sampling = await asyncio.to_thread(prepare, fields)
        sampling = cost.admit([prompt], sampling, 1, context, fields.stream)
        constraints = AnswerConstraints(**fields.answer_format())
        sampling = await with_grammar(served, sampling, GrammarSpec(constraints) if constraints.has_format else None)
        generation = await start_generation(served, [prompt], sampling, 1, arrived)
        generation.answers = [LineLimits(fields.n_indent, fields.t_max_predict_ms)]
        return await InfillReply(generation, served.name, fields, is_truncated).respond(request, fields.stream)

    return router
