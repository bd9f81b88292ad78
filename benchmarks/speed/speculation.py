"""Measures what lookup drafts gain on a model with real weights, against the same engine with `--speculate off`."""

import argparse
import statistics
import textwrap
import time
from contextlib import ExitStack
from inspect import getsource

from benchmarks.common import positive, print_case
from stoker import LLM, Output, Sampling
from stoker.output import join

_FILE = getsource(textwrap.dedent)  # any code will do, and everyone has this
_PROMPTS = {
    "rewrite": f"Rename `margin` to `common` in this file, and reply with the whole file.\n\n```python\n{_FILE}```",
    "story": "Write a story about a lighthouse keeper who finds a letter in a bottle.",
}


def timed_answer(llm: LLM, prompt: str, tokens: int) -> tuple[Output, float]:
    """Returns the greedy answer, and its tokens per second after the first."""
    pieces, arrivals = [], []
    for piece in llm.stream([{"role": "user", "content": prompt}], Sampling(max_tokens=tokens, temperature=0)):
        pieces.append(piece)
        arrivals.append(time.perf_counter())
    return join(pieces), (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=positive, default=300, help="the most in an answer")
    parser.add_argument("--repeats", type=positive, default=3, help="pairs of answers to each prompt")
    args = parser.parse_args(argv)
    with ExitStack() as engines:
        plain, drafting = (
            engines.enter_context(LLM(args.model, device=args.device, num_tokens=4096, speculate=mode))
            for mode in ("off", "lookup")
        )
        for name, prompt in _PROMPTS.items():
            pairs = [[timed_answer(llm, prompt, args.tokens) for llm in (plain, drafting)] for _ in range(args.repeats)]
            (expected, _), (answer, _) = pairs[-1]  # by now both engines resume from the same cached prefix
            figures = {
                "tokens": len(answer.token_ids),
                "off_tok_s": round(statistics.median(off for (_, off), _ in pairs), 1),
                "speed_up": round(statistics.median(on / off for (_, off), (_, on) in pairs), 2),
                "drafted_tokens": answer.drafted_tokens,
                "accepted_tokens": answer.accepted_tokens,
                "is_same_answer": answer.token_ids == expected.token_ids,
            }
            print_case(name, [figures])
