"""The tile tables that ship in the package. Run the GPU test after any change to the kernels or to Triton."""

import math
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from stoker.formats import Activation
from stoker.kernels.table_files import file_names, read_table
from stoker.kernels.table_lookup import SHIPPED, find_table
from stoker.kernels.tables import Target
from stoker.tune.shapes import bare_shape
from stoker.tune.sweep import TOKEN_COUNTS
from stoker.tune.worker import TuneSetup, TuneWorker

H100 = Target("NVIDIA H100 80GB HBM3", True)
KERNELS = SimpleNamespace(target=H100, check_table=lambda shape, table: None)
UNBIASED = bare_shape(128, 4, 2880, 2880, "mxfp4")
SHAPES = {
    "olmoe": bare_shape(64, 8, 2048, 1024, "bf16"),
    "olmoe_tp2": bare_shape(64, 8, 2048, 512, "bf16"),
    "granite": bare_shape(40, 8, 1536, 512, "bf16"),
    "mixtral": bare_shape(8, 2, 4096, 14336, "bf16"),
    "qwen3_6": bare_shape(256, 8, 2048, 512, "nvfp4"),
    "flash_next": bare_shape(512, 10, 2560, 640, "nvfp4"),
    "gpt_oss": replace(UNBIASED, layout=replace(UNBIASED.layout, biased=True, activation=Activation(7.0, 1.702, 1.0))),
}


def test_each_shipped_table_is_found_for_its_model_and_has_every_size():
    found = dict(find_table(KERNELS, shape) for shape in SHAPES.values())
    assert set(found) == set(SHIPPED.iterdir())
    assert all(tuple(table.entries) == TOKEN_COUNTS for table in found.values())


def test_a_shipped_table_for_another_hidden_size_is_skipped_without_a_warning(caplog):
    assert find_table(KERNELS, bare_shape(64, 4, 4096, 1024, "bf16")) is None
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.gpu
@pytest.mark.parametrize("model", SHAPES)
def test_every_entry_gives_the_right_result(model):
    shape = SHAPES[model]
    with closing(TuneWorker(TuneSetup(shape, "cuda", threads=1))) as worker:
        for tokens, choice in read_table(SHIPPED / file_names(shape, H100)[0], shape, H100).entries.items():
            evaluator = worker.evaluator(tokens)
            [seconds] = evaluator.screen([choice], math.inf)
            assert seconds < math.inf or evaluator.skipped == {"too much shared memory": 1}, (tokens, evaluator.skipped)
