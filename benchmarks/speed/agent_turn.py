"""Times a coding agent's ordinary turn in workload G: a short prompt that follows a long, cached context.

It prints the medians of three turns, after one that is not timed. Each turn adds its prompt and answer to the context.
"""

import argparse
import json
import statistics
from contextlib import closing

from benchmarks.common import Figures, positive
from benchmarks.speed.engines import A, Answer, random_prompt
from stoker.bench.protocol import Bench
from stoker.options import Options

_TURNS, _ANSWER_TOKENS = 4, 128


def time_turns(bench: Bench, cached_tokens: int, new_tokens: int) -> Figures:
    history, first_ms, speeds = random_prompt(bench, cached_tokens), [], []
    for _ in range(_TURNS):
        history += random_prompt(bench, new_tokens)
        answer = Answer(bench, history, _ANSWER_TOKENS, temperature=1)
        output, stamps = answer.wait(), answer.stamps
        computed = len(history) - output.cached_tokens
        history += output.token_ids
        first_ms.append(1000 * stamps[0])
        speeds.append((len(stamps) - 1) / (stamps[-1] - stamps[0]))
    return {
        "computed_tokens": computed,  # in the last turn
        "ttft_ms": round(statistics.median(first_ms[1:]), 1),
        "tok_s": round(statistics.median(speeds[1:]), 1),
    }


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the file that `python -m benchmarks random-gguf` wrote")
    parser.add_argument("--cached-tokens", type=positive, default=50_000)
    parser.add_argument("--new-tokens", type=positive, default=1500)
    args = parser.parse_args(argv)
    options = Options(moe_cache_rate=A.options.moe_cache_rate, num_tokens=65536, moe_prefetch=False)
    with closing(Bench(args.model, options)) as bench:
        print(json.dumps(time_turns(bench, args.cached_tokens, args.new_tokens)))
