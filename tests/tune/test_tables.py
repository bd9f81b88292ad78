import json
from types import SimpleNamespace

import pytest

from stoker.formats import BF16, FORMATS, NVFP4, ExpertLayout
from stoker.kernels import table_lookup
from stoker.kernels.table_files import file_names, read_table, write_table
from stoker.kernels.table_lookup import find_table
from stoker.kernels.tables import Blocking, Shape, Table, Target, Tile

OLMOE = Shape(ExpertLayout(2048, 1024, BF16, BF16, BF16), 64, 8)
H100 = Target("NVIDIA H100 80GB HBM3", True)
NAME = "E=64,N=1024,device_name=NVIDIA_H100_80GB_HBM3.json"
KERNELS = SimpleNamespace(target=H100, check_table=lambda shape, table: None)
GEMV, SMALL, LARGE = ((Tile(tokens, 64, 256),) * 2 for tokens in (1, 16, 128))


@pytest.fixture(autouse=True)
def _nothing_shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(table_lookup, "SHIPPED", tmp_path / "shipped")


def theirs(m=64, **more):
    keys = {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 16}
    return keys | {"num_warps": 8, "num_stages": 4} | more


def put(folder, content, name=NAME):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / name


def test_the_nearest_token_count_wins():
    table = Table({512: LARGE, 1: GEMV, 32: SMALL})
    assert [table.at(n) for n in (1, 16, 17, 272, 273, 9999)] == [GEMV, GEMV, SMALL, SMALL, LARGE, LARGE]
    assert table.edges() == {16, 17, 272, 273}


def test_a_kernel_serves_only_sizes_that_it_suits():
    assert [Table({1: GEMV}).at(n) for n in (16, 17)] == [GEMV, None]
    assert [Table({512: LARGE}).at(n) for n in (16, 17)] == [None, LARGE]
    assert [Table({1: GEMV, 8: SMALL}).at(n) for n in (7, 8)] == [GEMV, SMALL]


def test_invariant_steps_all_take_the_choice_of_one_token():
    table = Table({1: GEMV, 4: LARGE, 9: SMALL}).with_invariant_tokens()
    assert [table.at(n) for n in (1, 4, 8, 9)] == [GEMV, GEMV, GEMV, SMALL]
    assert [Table({4: LARGE, 32: SMALL}).with_invariant_tokens().at(n) for n in (4, 8, 17)] == [None, None, SMALL]


def test_vendor_keys_survive_sorting_and_saving(tmp_path):
    amd, intel = (
        Tile(32, 16, 64, 2, 2, 4, (("kpack", 2), ("waves_per_eu", 0))),
        Tile(16, 64, 32, 16, 4, 8, (("grf_mode", "256"),)),
    )
    entries = {1024: (amd, amd), 1: (Tile(1, 1, 4096), Tile(1, 8, 1024)), 96: (intel, amd)}
    write_table(tmp_path / NAME, OLMOE, Table(entries))
    stored = json.loads((tmp_path / NAME).read_text())
    assert list(stored) == ["stoker", "1", "96", "1024"]
    assert (stored["96"]["grf_mode"], stored["96"]["down"]["waves_per_eu"]) == ("256", 0)
    assert read_table(tmp_path / NAME, OLMOE, H100).entries == entries


def test_a_vllm_table_is_read_with_its_down_table(tmp_path):
    path = put(tmp_path, {"triton_version": "3.5.0", "1": theirs(16), "64": theirs(SPLIT_K=1), "512": theirs(128)})
    table = read_table(path, OLMOE, H100)
    assert (table.at(1), table.at(64)) == (None, (Tile(64, 64, 64, 8, 4, 16), Tile(64, 128, 64, 8, 4, 16)))
    put(tmp_path, {"64": theirs(32)}, NAME.replace(".json", "_down.json"))
    assert [read_table(path, OLMOE, H100).at(n)[1].tokens for n in (64, 512)] == [32, 128]


@pytest.mark.parametrize(
    ("formats", "endings"),
    [
        (["nvfp4"] * 3, [",dtype=nvfp4"]),
        (["fp8_block"] * 3, [",dtype=fp8_block", ",dtype=fp8_w8a8,block_shape=[128,128]"]),
        (["awq"] * 3, [",dtype=int4_g128_f16_zp", ",dtype=int4_w4a16"]),
        (["q4_k", "q4_k", "q6_k"], [",dtype=q4_k+q4_k+q6_k"]),
    ],
)
def test_file_names_include_the_format(formats, endings):
    shape = Shape(ExpertLayout(2048, 1024, *map(FORMATS.get, formats)), 64, 8)
    assert file_names(shape, H100) == [NAME.replace(".json", f"{ending}.json") for ending in endings]


def test_lookup_goes_through_the_folders_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_TUNED_CONFIG_FOLDER", str(tmp_path / "named"))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path / "vllm"))
    folders = tmp_path / "named", table_lookup.own_folder(), tmp_path / "vllm", tmp_path / "shipped"
    for path in [put(folder, {"64": theirs()}) for folder in folders]:
        assert find_table(KERNELS, OLMOE)[0] == path
        path.unlink()
    assert find_table(KERNELS, OLMOE) is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"64": {"BLOCK', "Unterminated"),
        ("[]", "JSON object"),
        ({}, "entries"),
        ({"64": 3}, "JSON object"),
        ({"64": {"BLOCK_SIZE_M": 16}}, "BLOCK_SIZE_N is missing"),
        ({"64": theirs(48)}, "power of two"),
        ({"64": theirs("64")}, "whole number"),
        ({"64": theirs(waves_per_eu=[])}, "waves_per_eu"),
        ({"64": theirs(down=theirs(1))}, "only one"),
        ({"8": theirs()}, "more than 16"),
        ({"stoker": {"version": 2}, "64": theirs()}, "version is 2"),
        ({"stoker": {"version": 1, "hidden_size": 512, "top_k": 8}, "64": theirs()}, "hidden size 512"),
    ],
)
def test_a_bad_file_gets_a_warning_that_names_it(caplog, content, cause):
    path = put(table_lookup.own_folder(), content)
    assert find_table(KERNELS, OLMOE) is None
    [warning] = caplog.messages
    assert str(path) in warning and cause in warning


def test_a_file_cannot_ask_for_the_miscompiled_gemv_or_overrun_the_cpus_blocks(tmp_path):
    quantised, cpu = Shape(ExpertLayout(2048, 1024, NVFP4, NVFP4, NVFP4), 64, 8), Target("CPU", False)
    with pytest.raises(ValueError, match="256 or more"):
        read_table(put(tmp_path, {"1": theirs(1)}), quantised, H100)
    write_table(tmp_path / NAME, OLMOE, Table({1: (Blocking(193),)}))
    with pytest.raises(ValueError, match="from 1 to 192"):
        read_table(tmp_path / NAME, OLMOE, cpu)
