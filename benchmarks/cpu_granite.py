"""Real Granite on the CPU alone: a 512-token prompt and 128 new tokens."""

import argparse
import json
import statistics
from contextlib import closing

from stoker.bench.protocol import Bench
from stoker.hardware.memory import peak_host_bytes
from stoker.options import Options

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS, NEW_TOKENS = 512, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("threads", type=int, nargs="?")
    parser.add_argument("--model", default=MODEL, help="such as a GGUF file of it")
    args = parser.parse_args()
    with closing(Bench(args.model, Options(device="cpu", moe_cpu_threads=args.threads))) as bench:
        bench.prefill(PROMPT_TOKENS)
        prefill = statistics.median(bench.prefill(PROMPT_TOKENS) for _ in range(3))
        decode = statistics.median(bench.decode(1, NEW_TOKENS, PROMPT_TOKENS)[0] for _ in range(3))
        over = peak_host_bytes() - bench.engine.plan.weight_bytes
    print(
        json.dumps(
            {"tok_s": round(decode, 1), "ttft_ms": round(prefill * 1000), "gib_over_weights": round(over / 2**30, 2)}
        )
    )


if __name__ == "__main__":
    main()
