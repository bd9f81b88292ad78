"""Feeds mutated copies of valid input to our parsers: `python -m tests.fuzz [TARGET ...] [--cases N] [--first N]`.

A finding is any error other than a clear refusal, or more time or memory than such small input justifies. A case
depends only on its target and its number. A target takes a folder, and returns a function that runs one case from a
`Random`.
"""

import argparse
import logging
import math
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from stoker import StokerError
from tests.fuzz import dialects, models, server, stored
from tests.fuzz.limits import limited

TARGETS = {
    target.__name__: target
    for target in (
        *(stored.context_entry, stored.trace, stored.tiles, stored.search, stored.calibration),
        *(models.gguf_header, models.gguf_keys, models.gguf_tokenizer, models.tiktoken, models.safetensors),
        *(dialects.answers, dialects.schemas),
        *(server.bodies, server.grammars),
    )
}
SLOW_TARGETS = {"bodies", "grammars"}  # these run a tenth as many cases


def fuzz(name, cases):
    """Prints the first case of each finding, and returns whether there were none. Refusing every case also fails."""
    accepted, findings = 0, Counter()
    with tempfile.TemporaryDirectory() as folder:
        attempt, began = TARGETS[name](Path(folder)), time.process_time()
        for case in cases:
            try:
                with limited():
                    attempt(random.Random(f"{name} {case}"))
                accepted += 1
            except (StokerError, stored.Ignored):
                pass
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in Rust is not an Exception
                frames = traceback.extract_tb(error.__traceback__)
                ours = [frame for frame in frames if "/stoker/" in frame.filename] or frames
                findings[site := (type(error), ours[-1].filename, ours[-1].lineno)] += 1
                if findings[site] == 1:
                    print(f"{name} --first {case} --cases 1: {error!r:.300}")
                    print(*traceback.format_list(ours[-2:]), sep="", flush=True)
    seconds = time.process_time() - began
    print(f"{name}: {len(cases)} cases, {accepted} accepted, {findings.total()} findings, {seconds:.1f} s", flush=True)
    return not findings and (accepted > 0 or len(cases) < 200)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--cases", type=int, default=10_000, help="for each target, or a tenth for the slow ones")
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    cases = range(arguments.first, arguments.first + arguments.cases)
    passed = [
        fuzz(name, cases[: math.ceil(len(cases) / 10)] if name in SLOW_TARGETS else cases)
        for name in arguments.targets or TARGETS
    ]
    sys.exit(not all(passed))
