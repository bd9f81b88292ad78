"""`LLM`: a loaded model, for Python programs and for the server."""

import os
import queue
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Self, cast, overload

from stoker.chat.defaults import ChatDefaults
from stoker.chat.format import ChatFormat
from stoker.chat.grammar.compiler import STACK_BYTES, Grammars
from stoker.chat.images import ImageMarks
from stoker.engine.constraint import Constraint, grammar_of
from stoker.engine.core import Engine
from stoker.engine.group import Group, SharedPrompt
from stoker.engine.loop import EngineLoop
from stoker.engine.prompt_images import PromptImages
from stoker.engine.reasoning_budget import ReasoningCounter
from stoker.engine.request import Request, stop_ids_of
from stoker.engine.status import read_status
from stoker.errors import ContextLengthError, EngineError, StokerError
from stoker.experts.stats.totals import DecodeTotals
from stoker.hardware.threads import DaemonExecutor
from stoker.options import Options, parse_size
from stoker.output import Output, join
from stoker.planning.plan import Plan
from stoker.sampling import Sampling
from stoker.startup.build import build_engine
from stoker.vision.prompt import ImagePrompt

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages

_MASK_THREADS = 2


class LLM:
    """Loads `model`, a hub id, a folder or a GGUF. `options` are the command line's engine flags, as keywords.

    Any thread may call it; requests that overlap share batches. `close`, or dropping it, frees its memory.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        engine = build_engine(os.fspath(model), given := Options.from_keywords(options))
        self._model = os.fspath(model)
        self.max_model_len = engine.plan.max_model_len
        self.sampling_defaults: dict[str, Any] = engine.sampling_defaults
        self._mask_threads = DaemonExecutor("mask", _MASK_THREADS, stack_bytes=STACK_BYTES)
        self._tokenizer, self._images = engine.tokenizer, engine.images
        self._plan, self._scheduler = engine.plan, engine.scheduler
        self._occupancy = engine.model_runner.resizer.occupancy
        self._statistics = engine.recorder.statistics if engine.recorder else None
        self._loop = EngineLoop(engine, given.sleep_idle_seconds if given.sleep_idle_seconds >= 0 else None)
        self._close = weakref.finalize(self, _close, self._loop, self._mask_threads, self._tokenizer.grammars)

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling | Sequence[Sampling] | None = None
    ) -> list[Output]:
        """Returns one answer for each prompt. A prompt is text, token ids or chat messages."""
        if isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], Integral | Mapping)):
            prompts = [cast(Prompt, prompts)]
        samplings = sampling if isinstance(sampling, Sequence) else [sampling] * len(prompts)
        if len(samplings) != len(prompts):
            raise StokerError(f"There are {len(prompts)} prompts but {len(samplings)} sampling settings.")
        group = Group()
        requests = [self._request(prompt, own, group) for prompt, own in zip(prompts, samplings, strict=True)]
        with ExitStack() as cleanup:
            streams = [_output_iterator(request, may_pause=False) for request in requests]
            for request in requests:
                cleanup.callback(request.cancel)
            self._loop.add(requests)
            return [join(stream) for stream in streams]

    @overload
    def chat(self, messages: Messages, sampling: Sampling | None = None) -> Output: ...
    @overload
    def chat(self, messages: Sequence[Messages], sampling: Sampling | None = None) -> list[Output]: ...
    def chat(self, messages: Any, sampling: Sampling | None = None) -> Output | list[Output]:
        """Returns the next turn of one conversation, or of each in a list of conversations."""
        if isinstance(messages, str) or not messages:
            raise StokerError('chat needs a list of messages, such as [{"role": "user", "content": "Hello"}].')
        outputs = self.generate(messages, sampling)
        return outputs[0] if isinstance(messages[0], Mapping) else outputs

    def stream(self, prompt: Prompt, sampling: Sampling | None = None) -> Generator[Output, None, None]:
        """Yields the answer as it is generated, one `Output` for each token.

        Closing or dropping the iterator cancels the request. While many outputs are unread, the request is paused.
        """
        return self._stream(self._request(prompt, sampling, Group(self._loop.notify)))

    def _stream(self, request: Request) -> Generator[Output, None, None]:
        outputs = _output_iterator(request, may_pause=True)
        try:
            self._loop.add([request])
            yield from outputs
        finally:
            request.cancel()

    def submit(
        self, prompt: Prompt, sampling: Sampling | None, deliver: Callable[[Output | EngineError], None]
    ) -> Callable[[], None]:
        """Starts a request without waiting, and returns a function that cancels it.

        `deliver` runs on the engine's thread and must not block. It gets an `Output` for each token, and the last one
        has a finish reason. If the request fails, it gets an `EngineError` instead, and nothing after that.
        """
        request = self._request(prompt, sampling)
        request.deliver = deliver
        self._loop.add([request])
        return request.cancel

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Returns the token ids that the model reads for `prompt`. Raises if they are invalid, empty or too many."""
        if isinstance(prompt, str):
            ids = self._tokenizer.encode(prompt, self.max_model_len)
        elif len(prompt) and isinstance(prompt[0], Mapping):
            marks = ImageMarks(self._tokenizer, self._images, self.max_model_len)
            ids = marks.encode(self._tokenizer.render_chat(marks.in_template_messages(cast(Messages, prompt))))
        elif isinstance(prompt, ImagePrompt):
            ids = ImagePrompt(self._tokenizer.checked(prompt), prompt.spans)
        else:
            ids = self._tokenizer.checked(prompt)
        if not ids:
            raise StokerError("The prompt is empty; it needs at least one token.")
        if len(ids) >= self.max_model_len:
            raise ContextLengthError(len(ids), self.max_model_len)
        return ids

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Returns the text of these tokens, special ones included."""
        return self._tokenizer.decode(self._tokenizer.checked(token_ids))

    def status(self) -> dict[str, Any]:
        """Returns the state of the queue and the KV pool, and the memory plan. It does not wait for the engine."""
        status = read_status(self._plan, self._scheduler, self._occupancy, stopped=self.error is not None)
        return status | {"is_sleeping": self.is_sleeping}

    def gpu_memory(self) -> dict[str, int]:
        """Returns the budget, how much of it is in use, and how many experts the cache can hold at this moment."""
        budget, slots = self._occupancy.budget, self._occupancy.slots
        return {"limit_bytes": budget.limit_bytes, "used_bytes": budget.used_bytes, "expert_slots": slots}

    def set_gpu_memory(self, size: int | str) -> dict[str, int]:
        """Shrinks the expert cache to fit `size`, or lets it grow back, while requests go on. Returns `gpu_memory`."""
        nbytes = parse_size("gpu_memory", size)
        if refusal := self._loop.call(lambda engine: engine.wake() or engine.runner.set_budget(nbytes)):
            raise StokerError(refusal)
        return self.gpu_memory()

    def sleep(self) -> None:
        """Frees the GPU's memory until the next request, which still finds its prefix cached. Raises if it cannot."""
        if refusal := self._loop.call(Engine.sleep):
            raise StokerError(refusal)

    def wake_up(self) -> None:
        """Takes the GPU's memory back ahead of a request. Raises `EngineError` if too little is free."""
        if refusal := self._loop.call(Engine.wake):
            raise EngineError(refusal)

    @property
    def is_sleeping(self) -> bool:
        return self._loop.is_asleep

    def decode_miss_stats(self) -> dict[str, Any]:
        """Returns the expert cache's figures for the latest window of decode steps. It needs `moe_collect_stats`."""
        return self._decode_totals().misses()

    def decode_miss_stats_per_layer(self) -> dict[str, Any]:
        """Returns the latest window's figures for each MoE layer, under "per_layer"."""
        return self._decode_totals().layers()

    def decode_routing_stats(self) -> dict[str, Any]:
        """Returns the routing of all decode steps so far, and the miss rates that other cache sizes would have had."""
        return self._decode_totals().routing()

    @property
    def error(self) -> EngineError | None:
        """Why the engine has stopped, or None while it is healthy."""
        return self._loop.error

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _decode_totals(self) -> DecodeTotals:
        if self._plan.is_dense:
            raise StokerError("This model is dense, so it has no statistics of experts.")
        if not (totals := self._statistics and self._statistics.wait_for_totals()):
            raise StokerError("No statistics are collected. Pass moe_collect_stats=True, or --moe-collect-stats.")
        return totals

    def _share(self, prompts: Sequence[Prompt], sampling: Sampling, group: Group) -> list[SharedPrompt]:
        """Tokenizes and checks the prompts, once for all of their choices. Raises if any cannot be answered."""
        try:
            self._tokenizer.checked(sampling.logit_bias)
        except StokerError as error:
            raise StokerError(f"logit_bias needs token ids. {error}") from None
        stop_ids = stop_ids_of(sampling, self._tokenizer)
        return [SharedPrompt(ids, group, stop_ids, self._images_of(ids)) for ids in map(self.tokenize, prompts)]

    def _images_of(self, ids: list[int]) -> PromptImages | None:
        return PromptImages(ids.spans, self._images) if self._images and isinstance(ids, ImagePrompt) else None

    def _request(self, prompt: Prompt, sampling: Sampling | None, group: Group | None = None) -> Request:
        sampling = sampling or Sampling(**self.sampling_defaults)
        if not isinstance(prompt, SharedPrompt):
            [prompt] = self._share([prompt], sampling, group or Group())
        request = Request(prompt, sampling, self.max_model_len, self._tokenizer)
        grammar = None
        if sampling.has_grammar:
            grammar = Constraint(grammar_of(sampling, self._tokenizer.grammars), self._mask_threads)
        if sampling.reasoning_budget:
            request.reasoning = ReasoningCounter(sampling.reasoning_budget, self._tokenizer.vocab_size, grammar)
        request.constraint = request.reasoning.constraint() if request.reasoning else grammar
        return request


def chat_format(llm: LLM, dialect: str, defaults: ChatDefaults | None = None) -> ChatFormat:
    """Returns the model's chat format. This and the next four are functions, since `LLM`'s methods are public."""
    return ChatFormat(llm._tokenizer, dialect, defaults, llm._images)


def model_and_plan(llm: LLM) -> tuple[str, Plan]:
    """Returns MODEL as it was given, and the plan under which it runs."""
    return llm._model, llm._plan


def new_group(llm: LLM) -> Group:
    """Returns a group for the requests of one call, which pauses them while their reader is far behind."""
    return Group(llm._loop.notify)


def share_prompts(llm: LLM, prompts: Sequence[Prompt], sampling: Sampling, group: Group) -> list[SharedPrompt]:
    """Returns the tokenized prompts, each of which the server passes to `submit` once for every choice."""
    return llm._share(prompts, sampling, group)


def while_gpu_idles(llm: LLM, work: Callable[[], None]) -> None:
    """Does `work` once the GPU has finished its queued steps, and queues none meanwhile. With no GPU, at once."""

    def between_steps(engine: Engine) -> None:
        engine.device.synchronize()
        work()

    if llm._plan.gpu:
        llm._loop.call(between_steps)
    else:
        work()


def _close(loop: EngineLoop, mask_threads: DaemonExecutor, grammars: Grammars) -> None:
    loop.close()
    mask_threads.shutdown(wait=False)
    grammars.close()


def _output_iterator(request: Request, may_pause: bool) -> Iterator[Output]:
    """Returns a blocking iterator over the request's outputs. With `may_pause`, a slow reader pauses the request."""
    inbox: queue.SimpleQueue[Output | EngineError] = queue.SimpleQueue()
    group = request.group

    def deliver(output: Output | EngineError) -> None:
        if may_pause:
            group.output_delivered()
        inbox.put(output)

    request.deliver = deliver

    def read() -> Iterator[Output]:
        while True:
            output = inbox.get()
            if may_pause:
                group.output_read()
            if isinstance(output, EngineError):
                raise EngineError(str(output))
            yield output
            if output.finish_reason:
                return

    return read()
