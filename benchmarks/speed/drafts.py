"""The cases of `python -m benchmarks speed` that time drafts against `--speculate off`. Acceptance is simulated."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.common import Figures
from benchmarks.speed.engines import Answer, Session, Workload
from benchmarks.workloads import inputs
from stoker.bench.protocol import Bench, measure_decode, measure_prefill
from stoker.planning.planner import make_plan

# The shares of all steps in which Qwen3.6's head is reported to have its first, second and third draft accepted.
_ACCEPTANCE = {"code": (0.84, 0.71, 0.60), "story": (0.59, 0.35, 0.21), "none": (0.0, 0.0, 0.0)}
_PROMPT_TOKENS = 8000


def head_gain(workload: Workload, session: Session) -> Iterator[Figures]:
    """The engine without the head gets the head's memory as expert slots."""
    workload = workload.with_options(kv_host_memory=0)  # without a GPU, saved context would take that memory
    workload = replace(workload, fitted_slots=workload.options.moe_cache_size)  # both engines replay the same trace

    def decode(bench: Bench, batch: int) -> Figures:
        tokens = session.tokens(bench.default_tokens(batch))
        bench.decode(batch, tokens)  # fills the cache, and shows the controller what a row costs
        return measure_decode(bench, batch, tokens, session.repeats)

    def first_token_ms(bench: Bench) -> float:
        return measure_prefill(bench, session.tokens(_PROMPT_TOKENS), session.repeats)["ttft_ms"]

    with session.start(replace(workload, accept=_ACCEPTANCE["code"])) as bench:
        slots, plain_slots = bench.engine.plan.expert_slots, _slots_without_head(workload, session, bench)
        drafted = {}
        for text, batch in (("code", 1), ("story", 1), ("none", 1), ("code", 8)):
            bench.accept = _ACCEPTANCE[text]
            drafted[text, batch] = decode(bench, batch)
        ttft_ms = first_token_ms(bench)
    del bench  # the next engine needs its memory
    with session.start(workload.with_options(moe_cache_rate=None, moe_cache_size=plain_slots)) as bench:
        plain = {batch: decode(bench, batch)["tok_s"] for batch in (1, 8)}
        yield {"slots_off_on": [plain_slots, slots], "ttft_off_on_ms": [first_token_ms(bench), ttft_ms]}
    for (text, batch), figures in drafted.items():
        gain = _gain(plain[batch], figures["tok_s"])
        yield {"acceptance": text, "batch": batch, "tokens_per_step": figures["tokens_per_step"]} | gain


def _slots_without_head(workload: Workload, session: Session, bench: Bench) -> int:
    """Returns the most expert slots with which a plan without the head takes no more memory than `bench` does."""
    sizes, limit = bench.engine.sizes.without_mtp(), bench.engine.plan.budgets[0].used_bytes
    options = replace(session.options_of(workload), speculate="off", moe_cache_rate=None)

    def used_bytes(slots: int) -> int:
        return make_plan(replace(options, moe_cache_size=slots), session.machine, sizes).budgets[0].used_bytes

    choices = range(min(bench.engine.plan.expert_slots, sizes.experts), sizes.experts + 1)
    return choices[max(0, bisect_right(choices, limit, key=used_bytes) - 1)]


def lookup_gain(workload: Workload, session: Session) -> Iterator[Figures]:
    """Forces the model to repeat a coding agent's recorded answers. A draft is accepted if it matches the recording."""
    turns = json.loads(inputs.existing_input(session.folder, inputs.AGENT_TURNS).read_text())[:: session.shrink]
    speeds = []
    for mode in ("off", "lookup"):
        with session.start(replace(workload, is_scripted=True).with_options(speculate=mode)) as bench:
            answers = [_give_answer(bench, prompt, answer) for prompt, answer in turns]
        del bench
        tokens, seconds, accepted = map(sum, zip(*answers, strict=True))
        speeds.append(tokens / seconds)
    yield {"tokens": tokens, "tokens_per_step": round(tokens / (tokens - accepted), 2)} | _gain(*speeds)


def _give_answer(bench: Bench, prompt: list[int], script: list[int]) -> tuple[int, float, int]:
    """Returns how many tokens follow the answer's first, the seconds that they took, and how many were drafts."""
    answer = Answer(bench, prompt, len(script), script=script)
    output = answer.wait()
    return len(output.token_ids) - 1, answer.stamps[-1] - answer.stamps[0], output.accepted_tokens


def _gain(off: float, on: float) -> Figures:
    return {"off_on_tok_s": [round(off, 1), round(on, 1)], "speed_up": round(on / off, 3)}
