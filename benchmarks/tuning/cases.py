"""Tunes the expert kernels for the shapes whose tables Stoker ships, and measures what the tables gain.

INPUTS is the folder that `python -m benchmarks inputs` wrote. Tables are written to TABLES, from where they can be
copied to src/stoker/kernels/tuned/. The cases rivals, exhaustive and end-to-end read OLMoE's table there.
"""

import argparse
import gc
import math
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import torch

from benchmarks.common import Figures, case_parser, empty_folder_as, print_case
from benchmarks.tuning.rivals import GroupedMm, vllm_default
from benchmarks.workloads.inputs import A_CONFIG, B_CONFIG, existing_input
from stoker import LLM, Sampling
from stoker.hardware.device import Device
from stoker.kernels import kernels_for
from stoker.kernels.table_files import file_names, read_table, to_entry, write_table
from stoker.kernels.table_lookup import find_table
from stoker.kernels.tables import MAX_GEMV_TOKENS, Shape, Table
from stoker.tune import sweep
from stoker.tune.pool import worker_pool
from stoker.tune.search import HillClimb
from stoker.tune.shapes import bare_shape, rank_shapes, shapes_of
from stoker.tune.worker import TuneSetup, TuneWorker

CASES = {
    "olmoe": "the table for OLMoE, with no time limit. Run it first, to time it from an empty compiler cache",
    "rivals": "OLMoE's tuned kernels against the heuristic, vLLM's default rule and torch's grouped_mm",
    "exhaustive": "OLMoE's winners against the best of the whole pruned space, at a small and a large size",
    "end-to-end": "32 prompts with the tuned table, the heuristic and vLLM's rule: speed and log-probabilities",
    "olmoe-tp2": "the table for half of OLMoE's width",
    "granite": "the table for Granite 3B",
    "mixtral": "the table for Mixtral",
    "a": "the table for workload A",
    "b": "the table for workload B",
    "flash-next": "the table for Qwen3.8-Flash-Next in NVFP4",
}
_CONFIGS = {"olmoe": "OLMoE-1B-7B-0924.json", "mixtral": "Mixtral-8x7B-v0.1.json", "a": A_CONFIG, "b": B_CONFIG}
_EXHAUSTIVE_TOKENS = 32, 1024
_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS, _REPEATS = 32, 128, 64, 3
_SCORED_TOKENS = 2, 4, 8, 16, 32, 64, 128, 512, 2048


class TuningCases:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._token_counts = sorted({self._shrunk(tokens) for tokens in sweep.TOKEN_COUNTS})
        self._kernels = kernels_for(Device(args.device), 1)
        self._target = self._kernels.target

    def run(self, name: str) -> Iterator[Figures]:
        comparisons = {"rivals": self._rivals, "exhaustive": self._exhaustive, "end-to-end": self._end_to_end}
        return comparisons[name]() if name in comparisons else self._tune(name)

    def _tune(self, name: str) -> Iterator[Figures]:
        setup, began = self._setup(name), time.monotonic()
        seconds = math.inf if name == "olmoe" else self._args.time_limit
        with worker_pool(setup, under_ray=False) as pool:
            report = sweep.tune(pool, setup, self._token_counts, self._args.tables, lambda _: None, seconds)
        search_seconds, times = time.monotonic() - began, [result.tuned_us for result in report.results]
        for result in report.results:
            yield {"tokens": result.tokens, "default_us": result.default_us, "tuned_us": result.tuned_us}
        yield {
            "device": report.target.name,
            "search_s": round(search_seconds, 1),
            "mean_speedup": report.mean_speedup,
            "rises": times == sorted(times),
            "left": report.left,
            "table": report.table,
        }

    def _rivals(self) -> Iterator[Figures]:
        """Uses one draw of the routing, since torch's products alone are timed with the routes already sorted."""
        setup, gains = self._setup("olmoe"), []
        table = self._tuned_table(setup.shape)
        with closing(TuneWorker(setup)) as worker:
            for tokens in self._token_counts:
                evaluator = worker.evaluator(tokens)
                evaluator.workload = replace(evaluator.workload, draws=evaluator.workload.draws[:1])
                choices = {"tuned": table.at(tokens) or worker.default(tokens), "heuristic": worker.default(tokens)}
                if self._target.has_tiles:
                    choices["vllm_rule"] = vllm_default(setup.shape, tokens)
                if math.inf in evaluator.screen(list(choices.values()), math.inf):
                    raise RuntimeError(f"A choice cannot run at {tokens} tokens: {evaluator.skipped}")
                grouped_mm = GroupedMm(setup.shape, evaluator.slots, evaluator.workload)
                runs = {name: evaluator.work(choice) for name, choice in choices.items()}
                runs |= {"grouped_mm": grouped_mm.run_whole_op, "grouped_mm_products": grouped_mm.run_products}
                times = dict(zip(runs, evaluator.race(list(runs.values())), strict=True))
                gains.append({name: seconds / times["tuned"] for name, seconds in times.items() if name != "tuned"})
                yield {"tokens": tokens, **{f"{name}_us": round(1e6 * seconds, 2) for name, seconds in times.items()}}
        yield {
            "mean_gain_over": {name: statistics.geometric_mean(gain[name] for gain in gains) for name in gains[0]},
            "least_gain_over": {name: min(gain[name] for gain in gains) for name in gains[0]},
        }

    def _exhaustive(self) -> Iterator[Figures]:
        setup = self._setup("olmoe")
        table = self._tuned_table(setup.shape)
        with closing(TuneWorker(setup)) as worker:
            for tokens in map(self._shrunk, _EXHAUSTIVE_TOKENS):
                best, evaluator = worker.search(tokens, neighbours=HillClimb.untried), worker.evaluator(tokens)
                assert best
                choices = [table.at(tokens) or worker.default(tokens), best.choice]
                evaluator.screen(choices, math.inf)
                tuned, exhaustive = evaluator.compare(choices)
                times = {"tuned_us": 1e6 * tuned, "exhaustive_us": 1e6 * exhaustive, "behind": tuned / exhaustive - 1}
                yield {"tokens": tokens, **times, "tried": best.tried, "choices": [*map(to_entry, choices)]}

    def _end_to_end(self) -> Iterator[Figures]:
        setup = self._setup("olmoe")
        shape = setup.shape
        with closing(TuneWorker(setup)) as worker:
            # This table hides the shipped one. It holds only GEMVs, so larger steps are left to the heuristic as well.
            heuristic = Table({tokens: worker.default(tokens) for tokens in range(1, MAX_GEMV_TOKENS + 1)})
        tables = {"heuristic": heuristic, "tuned": self._tuned_table(shape)}
        if self._target.has_tiles:
            tables["vllm_rule"] = Table({tokens: vllm_default(shape, tokens) for tokens in sweep.TOKEN_COUNTS})
        speeds, logprobs = {}, {}
        for name, table in tables.items():
            with empty_folder_as("STOKER_TUNED_CONFIG_FOLDER") as folder:
                write_table(path := folder / file_names(shape, self._target)[0], shape, table)
                if not (found := find_table(self._kernels, shape)) or found[0] != path:
                    raise RuntimeError(f"The engine would refuse the table {name}.")
                speeds[name], logprobs[name] = self._generate()
            gc.collect()
            change = (logprobs[name] - logprobs["heuristic"]).abs()
            yield {
                "tiles": name,
                "tok_s": speeds[name],
                "logprob_change": {"mean": float(change.mean()), "largest": float(change.max())},
            }
        yield {"gain_over": {name: speeds["tuned"] / speed for name, speed in speeds.items() if name != "tuned"}}

    def _generate(self) -> tuple[float, torch.Tensor]:
        """Returns OLMoE's new tokens per second, prefill included, and the log-probabilities of seeded prompts."""
        rng, new_tokens = random.Random(0), max(2, self._shrunk(_NEW_TOKENS))
        sampling, seconds = Sampling(max_tokens=new_tokens, temperature=0, ignore_eos=True), []
        options = {"moe_backend": "resident", "max_running_requests": _PROMPTS, "num_tokens": 16384}
        device = {"device": self._args.device, "moe_cpu_threads": self._args.threads}

        def prompt(tokens: int) -> list[int]:
            return [rng.randrange(256) for _ in range(max(2, self._shrunk(tokens)))]

        with LLM(self._config("olmoe"), random_weights=True, kv_host_memory=0, **options | device) as llm:
            for _ in range(1 + _REPEATS):
                prompts, began = [prompt(_PROMPT_TOKENS) for _ in range(_PROMPTS)], time.perf_counter()
                llm.generate(prompts, sampling)
                seconds.append(time.perf_counter() - began)
            outputs = [llm.generate([prompt(n)], Sampling(max_tokens=1, prompt_logprobs=0))[0] for n in _SCORED_TOKENS]
        logprobs = [token.logprob for output in outputs for token in output.prompt_logprobs]
        return _PROMPTS * new_tokens / statistics.median(seconds[1:]), torch.tensor(logprobs)

    def _shrunk(self, count: int) -> int:
        return max(1, count // self._args.shrink)

    def _config(self, name: str) -> str:
        return str(existing_input(self._args.inputs, _CONFIGS[name]))

    def _setup(self, name: str) -> TuneSetup:
        if name == "granite":
            shape = bare_shape(40, 8, max(64, self._shrunk(1536)), max(64, self._shrunk(512)), "bf16")
        elif name == "flash-next":
            shape = bare_shape(512, 10, max(64, self._shrunk(2560)), max(64, self._shrunk(640)), "nvfp4")
        else:
            [shape] = shapes_of(self._config(name.removesuffix("-tp2")))
        [rank_shape] = rank_shapes([shape], 2 if name.endswith("-tp2") else 1)
        return TuneSetup(rank_shape, self._args.device, self._args.threads)

    def _tuned_table(self, shape: Shape) -> Table:
        if not (path := self._args.tables / file_names(shape, self._target)[0]).exists():
            raise SystemExit(f"{path} is missing. The case olmoe writes it.")
        return read_table(path, shape, self._target)


def main(argv: list[str]) -> None:
    parser = case_parser(__doc__, CASES, "inputs", "tables")
    parser.add_argument("--time-limit", type=float, default=90, help="seconds for each table but OLMoE's")
    args = parser.parse_args(argv)
    if not args.time_limit > 0:
        parser.error("--time-limit must be above zero")
    with empty_folder_as("STOKER_CACHE_DIR"), empty_folder_as("TRITON_CACHE_DIR"):
        cases = TuningCases(args)
        for name in args.cases:
            print_case(name, cases.run(name))
