"""Steps that compute nothing, but reach every kernel and take as much memory as any request can."""

from stoker.chat.tokenizer import Tokenizer
from stoker.engine.plan import Plan
from stoker.engine.request import Request
from stoker.engine.runner import SCORED_ROWS, Runner
from stoker.engine.sampling import Sampling

_SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(temperature=1, top_k=20, min_p=0.01, presence_penalty=1, logprobs=5),
    Sampling(temperature=1, top_p=0.9),
)


def run_every_shape(runner: Runner, plan: Plan) -> None:
    runner.reserve(plan.max_step_tokens)
    for tokens in _sizes_up_to(plan.max_step_tokens):
        runner.run_idle([tokens])
    for sequences in _sizes_up_to(plan.max_running_requests)[:-1]:
        runner.run_idle([1] * sequences)
    for rows in _sizes_up_to(max(plan.max_running_requests, SCORED_ROWS)):
        runner.idle_logits(rows)


def run_every_sampler(runner: Runner, plan: Plan, tokenizer: Tokenizer) -> None:
    for rows in {plan.max_running_requests, 1}:
        for sampling in _SAMPLINGS:
            runner.sample_idle([Request([0], sampling, plan.max_model_len, tokenizer)] * rows)


def _sizes_up_to(largest: int) -> list[int]:
    """Launchers choose by the next power of two of a size, or of a multiple of it."""
    return sorted({largest, *(1 << power for power in range(largest.bit_length()))}, reverse=True)
