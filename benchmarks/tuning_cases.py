"""The cases of tuning.py."""

import argparse
import gc
import math
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from tuning_rivals import GroupedMm, vllm_default

from stoker import LLM, Sampling
from stoker.hardware.device import Device
from stoker.kernels import kernels_for
from stoker.kernels.table_files import file_names, read_table, to_entry, write_table
from stoker.kernels.tables import Shape, Table
from stoker.tune import sweep
from stoker.tune.pool import worker_pool
from stoker.tune.search import HillClimb
from stoker.tune.shapes import bare_shape, rank_shapes, shapes_of
from stoker.tune.worker import TuneSetup, TuneWorker

Results = Iterator[dict[str, Any]]

_CONFIGS = {
    "olmoe": "OLMoE-1B-7B-0924.json",
    "mixtral": "Mixtral-8x7B-v0.1.json",
    "a": "Qwen3.6-35B-A3B-NVFP4.json",
    "b": "gpt-oss-120b.json",
}
_EXHAUSTED = 32, 1024
_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS, _REPEATS = 32, 128, 64, 3
_SCORED_TOKENS = 2, 4, 8, 16, 32, 64, 128, 512, 2048


def run_case(name: str, arguments: argparse.Namespace) -> Results:
    cases = Cases(arguments)
    others = {"rivals": cases.rivals, "end-to-end": cases.end_to_end, "exhaustive": cases.exhaustive}
    return others[name]() if name in others else cases.table(name)


class Cases:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._counts = sorted({self._fewer(tokens) for tokens in sweep.TOKEN_COUNTS})
        self._target = kernels_for(Device(arguments.device), 1).target

    def table(self, name: str) -> Results:
        job, began = self._job(name), time.monotonic()
        seconds = math.inf if name == "olmoe" else self._arguments.time_limit
        with worker_pool(job, under_ray=False) as pool:
            report = sweep.tune(pool, job, self._counts, self._arguments.tables, lambda _: None, seconds)
        took, times = time.monotonic() - began, [each.tuned_us for each in report.results]
        for each in report.results:
            figures = {"default_us": each.default_us, "tuned_us": each.tuned_us, "relative_l2": each.error}
            yield {"tokens": each.tokens, **figures, "tried": each.tried, "skipped": each.skipped}
        yield {
            "device": report.target.name,
            "search_s": round(took, 1),
            "mean_speedup": report.mean_speedup,
            "rises": times == sorted(times),
            "worst_fall": max([0.0, *(1 - after / before for before, after in pairwise(times))]),
            "left": report.left,
            "table": report.table,
        }

    def rivals(self) -> Results:
        """On one draw of the routing, since torch's products alone are timed with the routes already sorted."""
        job, gains = self._job("olmoe"), []
        table = self._tuned(job.shape)
        with closing(TuneWorker(job)) as worker:
            for tokens in self._counts:
                trials = worker.evaluator(tokens)
                trials.workload = replace(trials.workload, draws=trials.workload.draws[:1])
                choices = {"tuned": table.at(tokens) or worker.default(tokens), "heuristic": worker.default(tokens)}
                if self._target.has_tiles:
                    choices["vllm_rule"] = vllm_default(job.shape, tokens)
                if math.inf in trials.screen(list(choices.values()), math.inf):
                    raise RuntimeError(f"At {tokens} tokens: {trials.skipped}")
                theirs = GroupedMm(job.shape, trials.slots, trials.workload)
                works = {name: trials.work(choice) for name, choice in choices.items()}
                works |= {"grouped_mm": theirs.whole, "grouped_mm_products": theirs.products}
                times = dict(zip(works, trials.race(list(works.values())), strict=True))
                gains.append({name: seconds / times["tuned"] for name, seconds in times.items() if name != "tuned"})
                yield {"tokens": tokens, **{f"{name}_us": round(1e6 * each, 2) for name, each in times.items()}}
        yield {
            "mean_gain_over": {name: statistics.geometric_mean(each[name] for each in gains) for name in gains[0]},
            "least_gain_over": {name: min(each[name] for each in gains) for name in gains[0]},
        }

    def exhaustive(self) -> Results:
        job = self._job("olmoe")
        table = self._tuned(job.shape)
        with closing(TuneWorker(job)) as worker:
            for tokens in map(self._fewer, _EXHAUSTED):
                best, trials = worker.search(tokens, neighbours=HillClimb.untried), worker.evaluator(tokens)
                assert best
                choices = [table.at(tokens) or worker.default(tokens), best.choice]
                trials.screen(choices, math.inf)
                staged, brute = trials.compare(choices)
                times = {"staged_us": 1e6 * staged, "exhaustive_us": 1e6 * brute, "behind": staged / brute - 1}
                yield {"tokens": tokens, **times, "tried": best.tried, "choices": [*map(to_entry, choices)]}

    def end_to_end(self) -> Results:
        shape = self._job("olmoe").shape
        tables = {"heuristic": None, "tuned": self._tuned(shape)}
        if self._target.has_tiles:
            tables["vllm_rule"] = Table({tokens: vllm_default(shape, tokens) for tokens in sweep.TOKEN_COUNTS})
        speeds, scores = {}, {}
        for name, table in tables.items():
            with tempfile.TemporaryDirectory() as folder:
                if table:
                    write_table(Path(folder) / file_names(shape, self._target)[0], shape, table)
                with patch("stoker.kernels.table_lookup.folders", lambda folder=folder: [Path(folder)]):
                    speeds[name], scores[name] = self._serve(table is not None)
            gc.collect()
            change = (scores[name] - scores["heuristic"]).abs()
            yield {
                "tiles": name,
                "tok_s": speeds[name],
                "mean_logprob": float(scores[name].mean()),
                "logprob_change": {"mean": float(change.mean()), "largest": float(change.max())},
            }
        yield {"gain_over": {name: speeds["tuned"] / speed for name, speed in speeds.items() if name != "tuned"}}

    def _serve(self, has_table: bool) -> tuple[float, torch.Tensor]:
        """New tokens per second, prefill included, and the log-probabilities of prompts of many lengths."""
        rng, new_tokens = random.Random(0), max(2, self._fewer(_NEW_TOKENS))
        sampling, seconds = Sampling(max_tokens=new_tokens, temperature=0, ignore_eos=True), []
        options = {"moe_backend": "resident", "max_running_requests": _PROMPTS, "num_tokens": 16384}
        device = {"device": self._arguments.device, "moe_cpu_threads": self._arguments.threads}

        def prompt(tokens: int) -> list[int]:
            return [rng.randrange(256) for _ in range(max(2, self._fewer(tokens)))]

        with LLM(self._config("olmoe"), random_weights=True, kv_host_memory=0, **options | device) as llm:
            engine = llm._loop._engine
            if engine and bool(engine.runner.stepper._kernels.tables) != has_table:
                raise RuntimeError("The engine has refused the table.")
            for _ in range(1 + _REPEATS):
                prompts, began = [prompt(_PROMPT_TOKENS) for _ in range(_PROMPTS)], time.perf_counter()
                llm.generate(prompts, sampling)
                seconds.append(time.perf_counter() - began)
            outputs = [llm.generate([prompt(n)], Sampling(max_tokens=1, prompt_logprobs=0))[0] for n in _SCORED_TOKENS]
        scores = [each.logprob for output in outputs for each in output.prompt_logprobs or ()]
        return _PROMPTS * new_tokens / statistics.median(seconds[1:]), torch.tensor(scores)

    def _fewer(self, count: int) -> int:
        return max(1, count // self._arguments.shrink)

    def _config(self, name: str) -> str:
        if not (path := self._arguments.configs / _CONFIGS[name]).is_file():  # or it would be sought on the hub
            raise FileNotFoundError(path)
        return str(path)

    def _job(self, name: str) -> TuneSetup:
        if name == "granite":
            shape = bare_shape(40, 8, max(64, self._fewer(1536)), max(64, self._fewer(512)), "bf16")
        elif name == "flash-next":
            shape = bare_shape(512, 10, max(64, self._fewer(2560)), max(64, self._fewer(640)), "nvfp4")
        else:
            [shape] = shapes_of(self._config(name.removesuffix("-tp2")))
        [own] = rank_shapes([shape], 1 + name.endswith("-tp2"))
        return TuneSetup(own, self._arguments.device, self._arguments.threads)

    def _tuned(self, shape: Shape) -> Table:
        if not (path := self._arguments.tables / file_names(shape, self._target)[0]).exists():
            raise FileNotFoundError(f"{path} is made by the case olmoe.")
        return read_table(path, shape, self._target)
