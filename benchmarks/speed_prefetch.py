"""Prefetch by router, on and off in one engine: the model's own routing, over forced random tokens."""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from speed_engines import Engines, Result, Workload
from speed_split import fixed_cap

from stoker.bench.protocol import Bench
from stoker.experts.executor import HybridDecodeExecutor
from stoker.kernels.placement import NO_CAP

_TOKENS, _RECALL_TOKENS = 96, 8


def prefetch(workload: Workload, engines: Engines) -> Iterator[Result]:
    bench, tokens = engines.start(replace(workload, replays=False)), engines.tokens(_TOKENS)
    runner = bench.engine.runner
    sample, forced = runner._sample, torch.randint(bench.engine.sizes.vocab_size, (4096,)).to(runner.stepper.sampled)
    turns = itertools.cycle(forced)

    def sample_and_overrule(*arguments: Any) -> None:
        sample(*arguments)
        runner.stepper.sampled.copy_(next(turns))

    with patch.object(runner, "_sample", sample_and_overrule):
        with fixed_cap(bench, NO_CAP):
            bench.decode(1, tokens)  # fills the cache
        recall = _recall(bench)
        for misses in ("shared", "fetched"):  # as in hybrid, and as in offload
            with nullcontext() if misses == "shared" else fixed_cap(bench, NO_CAP):
                runs = [[_decode(bench, tokens, on) for on in (False, True)] for _ in range(engines.repeats)]
            speeds, rates = ([statistics.median(run[on][at] for run in runs) for on in (0, 1)] for at in (0, 1))
            yield {
                "expert_slots": bench.engine.plan.expert_slots,
                "misses": misses,
                "off_on_tok_s": [round(each, 1) for each in speeds],
                "off_on_miss_rate": [round(each, 3) for each in rates],
                "gain": round(speeds[1] / speeds[0] - 1, 3),
                "recall": round(recall, 3),
            }


def _decode(bench: Bench, tokens: int, guesses: bool) -> tuple[float, float]:
    for executor in filter(None, (bench.engine.backend.decode, bench.engine.backend.clocked_decode)):
        assert isinstance(executor, HybridDecodeExecutor)
        executor.idle = replace(executor.idle, router_prefetch=guesses)
    bench.engine.device.synchronize()
    bench.engine.runner.stepper.capture(1)
    speed, miss_rate = bench.decode(1, tokens, 1)
    return speed, miss_rate or 0.0


def _recall(bench: Bench) -> float:
    """The share of a layer's experts that its router had picked a layer earlier. 0 if no guess is made."""
    runner, layers, chosen = bench.engine.runner, bench.engine.sizes.layers, []
    route = runner.stepper._kernels.route

    def noting_route(*arguments: Any) -> Any:
        routes, weights = route(*arguments)
        chosen.append(routes[0].clone())
        return routes, weights

    with patch.object(runner.stepper._kernels, "route", noting_route), patch.object(runner.stepper, "_graphs", {}):
        bench.decode(1, _RECALL_TOKENS, 1)
    if len(chosen) == _RECALL_TOKENS * layers:
        return 0.0
    steps = torch.stack(chosen).view(_RECALL_TOKENS, 2 * layers - 1, -1)  # a guess lies between two layers' routes
    return float((steps[:, 1::2, :, None] == steps[:, 2::2, None, :]).any(-1).float().mean())
