"""Serves the benchmark's engine with the real server, for speed_client.py in another process."""

import json
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from speed_engines import A, Engines, Result

from stoker.bench.protocol import DECODE_PROMPT_TOKENS, Bench
from stoker.llm import LLM
from stoker.server.listen import Server, listen

_STREAMS = 8
_WORKLOAD = A.but(num_tokens=131072, max_model_len=131072, max_running_requests=_STREAMS + 2)


def serve_and_measure(engines: Engines) -> Iterator[Result]:
    bench, tokens = engines.start(_WORKLOAD), engines.tokens(384)
    with _served(bench) as port:

        def directly() -> float:
            """A request through HTTP replays the trace from its prompt's first token."""
            return bench.decode_step(1, tokens, trace_start=DECODE_PROMPT_TOKENS).tok_s

        def client(*words: object) -> Result:
            script = Path(__file__).with_name("speed_client.py")
            command = map(str, (sys.executable, script, port, bench.engine.tokenizer.vocab_size, *words))
            return json.loads(subprocess.run(list(command), stdout=subprocess.PIPE, check=True).stdout)

        client("alone", tokens)
        pairs = [(directly(), client("alone", tokens)["tok_s"]) for _ in range(engines.repeats)]
        direct, streamed = map(statistics.median, zip(*pairs, strict=True))
        yield {
            "bench_tok_s": round(direct, 1),
            "http_tok_s": round(streamed, 1),
            "of_bench": round(streamed / direct, 3),
        }
        yield client("crowded", engines.tokens(100_000), "--streams", _STREAMS, "--every", 2 / engines.shrink)
    engines.close()


@contextmanager
def _served(bench: Bench) -> Iterator[int]:
    """The server closes the engine when it stops."""
    with (
        patch("stoker.llm.build_engine", lambda *_: bench.engine),
        patch("stoker.llm.EngineLoop", lambda _: bench.loop),
    ):
        server = Server(LLM("bench"), "bench")
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
