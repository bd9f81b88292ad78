"""`python -m benchmarks tuning` on tiny models, which are saved under the real models' names."""

import pytest

from benchmarks.tuning.cases import CASES
from tests.support.models.checkpoints import tiny_config

pytestmark = pytest.mark.slow

FAMILIES = {
    "OLMoE-1B-7B-0924": "olmoe",
    "Mixtral-8x7B-v0.1": "mixtral",
    "Qwen3.6-35B-A3B-NVFP4": "qwen3_5_moe_text",
    "gpt-oss-120b": "gpt_oss",
}
QUICKLY = "--device", "cpu", "--threads", 1, "--shrink", 4096


@pytest.fixture
def tiny_inputs(tmp_path):
    for name, family in FAMILIES.items():
        tiny_config(family).to_json_file(tmp_path / f"{name}.json")
    return tmp_path


def test_every_tuning_case_prints_its_figures(run_benchmark, tiny_inputs):
    tables = tiny_inputs / "tables"
    lines = run_benchmark("tuning", tiny_inputs, tables, *CASES, *QUICKLY)
    cases_by_key = {
        "search_s": {"olmoe", "a", "b", "flash-next", "olmoe-tp2", "granite", "mixtral"},
        "grouped_mm_us": {"rivals"},
        "mean_gain_over": {"rivals"},
        "behind": {"exhaustive"},
        "gain_over": {"end-to-end"},
    }
    assert {key: {line["case"] for line in lines if key in line} for key in cases_by_key} == cases_by_key
    assert len(list(tables.iterdir())) == 7
    assert max(line["logprob_change"]["largest"] for line in lines if "tiles" in line) < 0.01


def test_a_missing_table_names_the_case_that_writes_it(run_benchmark, tiny_inputs):
    with pytest.raises(SystemExit, match="The case olmoe writes it"):
        run_benchmark("tuning", tiny_inputs, tiny_inputs, "rivals", *QUICKLY)
