"""What the stored files hold. `python -m tests.stored.contents` writes any folder that a current version lacks."""

import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from stoker.experts import trace
from stoker.experts.calibration import file as calibration_file
from stoker.experts.calibration.costs import Calibration
from stoker.experts.trace_writer import TraceWriter
from stoker.formats import BF16, ExpertLayout
from stoker.kernels import table_files
from stoker.kernels.tables import Blocking, Shape, Table, Target, Tile
from stoker.state.offload import codec
from stoker.tune import resume
from stoker.tune.worker import TuneResult, TuneSetup
from tests.support.context import ask, start
from tests.support.models.checkpoints import save_tiny

STORED = Path(__file__).parent

PROMPT = [(7 * at * at + at) % 61 for at in range(132)]  # one chunk, and four tokens that attend to it
_SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32}
_DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "shared_expert_intermediate_size": 32}
_LOW_RANK = {"q_lora_rank": 32, "o_groups": 1, "o_lora_rank": 32, "index_n_heads": 1, "index_topk": 64}
MODELS = {  # a model for each kind of state, with its KV dtype
    "qwen3_next": (
        "auto",
        _DELTA_NET
        | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 2, "moe_intermediate_size": 32},
    ),
    "gpt_oss": ("fp8", {"num_local_experts": 2, "intermediate_size": 32}),
    "deepseek_v4": (
        "auto",
        _LOW_RANK
        | {"compress_ratios": [4, 128], "n_routed_experts": 2, "moe_intermediate_size": 32, "rope_scaling": None},
    ),
}

SHAPE = Shape(ExpertLayout(2048, 1024, BF16, BF16, BF16), 64, 8)
GPU, CPU = Target("A card", True), Target("A processor", False)
TABLES = {
    GPU: {
        1: (Tile(1, 4, 2048), Tile(1, 8, 1024, 2, 1)),
        512: (Tile(64, 32, 128, 8, 2, 4, (("kpack", 2), ("waves_per_eu", 1))), Tile(32, 128, 64, 4, 5, 8)),
    },
    CPU: {1: (Blocking(8, 65536, 3),), 512: (Blocking(192, 1 << 20, 0),)},
}
RESULTS = {
    1: TuneResult(1, TABLES[GPU][1], None, 12.5, 0.002, 31, {}),
    512: TuneResult(512, TABLES[GPU][512], 410.0, 305.25, 0.003, 88, {"wrong": 2}),
}
BANNED = {(Tile(256, 128, 256), Tile(256, 256, 64))}

SETUP = calibration_file.Setup("A card", "A processor", "avx2", 8, True, "2048x1024 bf16/bf16/bf16, 12582912 bytes")
CALIBRATION = Calibration(12582912, 2e12, 5e14, 4e10, 1e11, 15e-6, 200e-6, 4e-6)

_TOKENS = np.arange(12)
_ROUTES = (5 * _TOKENS[:, None, None] + 2 * np.arange(3)[:, None] + [0, 3]) % 7
TRACE = trace.Trace(_ROUTES.astype(np.int16), (_TOKENS % 2).astype(np.int32), _TOKENS // 2, 8)


def write_context(folder):
    for family, (dtype, sizes) in MODELS.items():
        model = save_tiny(folder / family / "model", family, **_SMALL | sizes)
        (model / "generation_config.json").unlink()
        with start(model, kv_store=folder / family, kv_cache_dtype=dtype) as llm:
            ask(llm, PROMPT)


def write_tiles(folder):
    for target, entries in TABLES.items():
        table_files.write_table(folder / "tuned" / table_files.file_names(SHAPE, target)[0], SHAPE, Table(entries))


def write_search(folder):
    os.environ["STOKER_CACHE_DIR"] = str(folder)
    resume.SavedSearch(resume.SavedSearch.of(TuneSetup(SHAPE), GPU).path, RESULTS, BANNED).save()


def write_calibration(folder):
    os.environ["STOKER_CACHE_DIR"] = str(folder)
    calibration_file.save(SETUP, CALIBRATION)


def write_trace(folder):
    with closing(TraceWriter(folder / "closed.npz", 3, 2, 8)) as writer:
        writer.add(TRACE[:8])
        writer.add(TRACE[8:])
        shutil.copy(folder / "closed.npz", folder / "unfinished.npz")


WRITERS = {
    f"context-{codec.VERSION}": write_context,
    f"tiles-{table_files.VERSION}": write_tiles,
    f"search-{resume.VERSION}": write_search,
    f"calibration-{calibration_file.VERSION}": write_calibration,
    f"trace-{trace.VERSION}": write_trace,
}

if __name__ == "__main__":
    for name, write in WRITERS.items():
        if not (STORED / name).exists():
            with tempfile.TemporaryDirectory() as cache:
                os.environ["STOKER_CACHE_DIR"] = cache
                (STORED / name).mkdir()
                write(STORED / name)
