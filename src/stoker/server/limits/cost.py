"""Bounds the cost of a request's choices, which is a product of its fields, before they are submitted."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from stoker.chat.cancellation import stop_if_cancelled
from stoker.chat.conversation import Message
from stoker.chat.size import characters, image_characters
from stoker.llm import LLM, Prompt
from stoker.sampling import Sampling
from stoker.server.body import BASE64_BYTES, CHARACTER_BYTES
from stoker.server.errors import RequestError
from stoker.server.limits.admission import current_reservation

MAX_PROMPT_TOKENS = 2**21  # of all prompts
MAX_CHOICE_TOKENS = 2**24  # prompt tokens times n, since each choice has its own list of them
MAX_ECHOED_CHARACTERS = 2**24
MAX_LOGPROBS_HELD = 2**20
MAX_TOKEN_SETTINGS = 2**19  # the entries of logit_bias and stop_token_ids, for all choices

# Estimates of the memory that each token, logprob and setting takes until the response has ended.
_TOKEN_BYTES, _CHOICE_TOKEN_BYTES, _LOGPROB_BYTES, _SETTING_BYTES = 40, 8, 400, 100


def tokenize_prompts(llm: LLM, prompts: Iterable[Prompt]) -> list[list[int]]:
    """Tokenizes the prompts, up to a limit on their total. It is slow, so keep it off the event loop."""
    result, tokens = [], 0
    for prompt in prompts:
        stop_if_cancelled()
        result.append(llm.tokenize(prompt))
        tokens += len(result[-1])
        _check("The number of tokens in the prompts", tokens, MAX_PROMPT_TOKENS, "prompt")
    return result


async def admit_history(history: Sequence[Message]) -> None:
    """Charges for a stored conversation that a request refers to, as if the request had sent it."""
    size, in_images = sum(map(characters, history)), sum(map(image_characters, history))
    current_reservation().reserve((size - in_images) * CHARACTER_BYTES + in_images * BASE64_BYTES)
    await current_reservation().start_preparing(size)


def reserve_echoes(echoes: Sequence[str | None], n: int) -> None:
    size = n * sum(len(echo) for echo in echoes if echo)
    _check("With echo, the number of characters in the prompts times n", size, MAX_ECHOED_CHARACTERS, "echo")
    current_reservation().reserve(size * CHARACTER_BYTES)


def admit(prompts: Sequence[list[int]], sampling: Sampling, n: int, context: int, streams: bool) -> Sampling:
    """Refuses a costly request, or reserves its memory and ends its preparation. Returns the sampling to submit."""
    stop_if_cancelled()
    tokens, choices = sum(map(len, prompts)), len(prompts) * n
    _check("The number of prompt tokens times n", tokens * n, MAX_CHOICE_TOKENS, "n")
    settings = (len(sampling.logit_bias) + len(sampling.stop_token_ids)) * choices
    what = "The size of logit_bias and stop_token_ids times the number of choices"
    _check(what, settings, MAX_TOKEN_SETTINGS, "logit_bias" if sampling.logit_bias else "stop_token_ids")
    scores = 0 if sampling.prompt_logprobs is None else tokens * n * (sampling.prompt_logprobs + 1)
    _check("With echo, the number of prompt tokens times n times (logprobs + 1)", scores, MAX_LOGPROBS_HELD, "logprobs")

    if sampling.logprobs is not None and not streams:  # a stream sends them as they come
        per_token = choices * (sampling.logprobs + 1)
        free_tokens = context - min(map(len, prompts))
        if sampling.max_tokens is None and free_tokens * per_token > MAX_LOGPROBS_HELD:
            # Most answers end long before this, so a request that names no length is not refused.
            sampling = replace(sampling, max_tokens=max(MAX_LOGPROBS_HELD // per_token, sampling.min_tokens))
        longest = free_tokens if sampling.max_tokens is None else min(free_tokens, sampling.max_tokens)
        what = "Without stream, max_tokens times the number of choices times (logprobs + 1)"
        _check(what, longest * per_token, MAX_LOGPROBS_HELD, "max_tokens")

    token_bytes = tokens * (_TOKEN_BYTES + n * _CHOICE_TOKEN_BYTES)
    current_reservation().reserve(token_bytes + scores * _LOGPROB_BYTES + settings * _SETTING_BYTES)
    current_reservation().finish_preparing()
    return sampling


def _check(what: str, amount: int, limit: int, field: str) -> None:
    if amount > limit:
        raise RequestError(f"{what} comes to {amount:,}, which is over the limit of {limit:,}.", param=field)
