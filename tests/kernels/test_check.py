"""The start-up check's logic, on single ops. `test_check_at_start.py` starts whole models."""

import logging
from dataclasses import replace

import pytest
import torch

from stoker.errors import StokerError
from stoker.formats import BF16, FORMATS, NVFP4, Activation, ExpertLayout
from stoker.hardware.device import Device
from stoker.kernels import reference
from stoker.kernels.check import record as records
from stoker.kernels.check.cases import CASES
from stoker.kernels.hyper_connections.ops import HyperConnectionOps
from stoker.kernels.interface import Kernels
from stoker.kernels.latent.ops import LatentOps
from stoker.kernels.ngrams.ops import NgramOps
from stoker.kernels.ops import Routed, Slots, Workspace
from stoker.kernels.tables import Table, Tile
from tests.support.backends import assert_close, random_matrix

gpu = pytest.importorskip("stoker.kernels.gpu")
planting = pytest.importorskip("tests.support.planting")

LAYOUT = ExpertLayout(64, 64, BF16, BF16, BF16)


class SimulatedStarts:
    """Simulates engine starts on one GPU. Each start makes new kernels, and checks the given calls."""

    def __init__(self, device, monkeypatch):
        self.device, self.cases = device, planting.count_cases(monkeypatch)
        self.matrix = random_matrix(BF16, 40, 64, device.torch)

    def start(self, *calls, table=None):
        kernels, pool = gpu.GpuKernels(self.device), torch.empty(1 << 16, dtype=torch.uint8, device=self.device.torch)
        kernels.tables = {LAYOUT: table} if table else {}
        self.cases.clear()
        kernels.check(lambda: [call(kernels) for call in calls or [self.linear(20)]], Workspace(pool, has_cache=True))
        return kernels

    def linear(self, tokens, matrix=None):
        matrix = matrix or self.matrix
        x, out = self.empty(tokens, matrix.cols).bfloat16(), self.empty(tokens, matrix.rows)
        return lambda kernels: kernels.linear(x, matrix, out, None, 1.0, False)

    def experts(self, tokens, layout=LAYOUT):
        memory = self.empty(layout.record_bytes).view(torch.uint8)
        slots = Slots(memory, torch.arange(4, device=memory.device) * layout.record_bytes)
        routed = Routed(
            self.empty(tokens, layout.hidden).bfloat16(), self.empty(tokens, 2).int(), self.empty(tokens, 2)
        )
        out = self.empty(tokens, 2, layout.hidden).bfloat16()
        return lambda kernels: kernels.experts(
            routed, layout, slots, kernels.group_routes(routed.routes, layout, 4), out
        )

    def empty(self, *shape):
        return torch.zeros(shape, device=self.device.torch)

    def assert_linear_is_right(self, kernels, tokens):
        x, out = torch.randn(tokens, 64).bfloat16().to(self.device.torch), self.empty(tokens, 40)
        kernels.linear(x, self.matrix, out, None, 1.0, False)
        assert_close(out, reference.linear(x, self.matrix, None), 3e-3)

    @property
    def record_path(self):
        return records.Setup.here(self.device).path


@pytest.fixture
def starts(device, monkeypatch, cache_folder):
    if device == "cpu":
        if torch.cuda.is_available():
            pytest.skip("the Triton kernels run on the GPU here")
        planting.allow_rehearsals(monkeypatch)
    torch.manual_seed(0)
    return SimulatedStarts(Device(device), monkeypatch)


def plant_in_products(monkeypatch, is_wrong):
    planting.plant(monkeypatch, planting.spoil_one_output_column(is_wrong))


def test_every_op_that_launches_a_kernel_has_a_case():
    protocols = {"": Kernels, "latent.": LatentOps, "hyper_connections.": HyperConnectionOps, "ngrams.": NgramOps}
    ops = {
        prefix + name
        for prefix, protocol in protocols.items()
        for name, member in vars(protocol).items()
        if callable(member) and not name.startswith("_")
    }
    assert ops - CASES.keys() == {"check", "check_table", "compiling", "capture", "in_torch", "address_of", "add_clock"}


def test_a_later_start_checks_only_the_shapes_that_are_new(starts, caplog):
    caplog.set_level(logging.INFO, "stoker")
    starts.start(starts.linear(20), starts.linear(24), starts.linear(1))
    assert starts.cases == ["linear", "linear"]  # 20 and 24 tokens have one tile
    assert "2 kernel variants matched their references" in caplog.text
    starts.start(starts.linear(20), starts.linear(1))
    assert starts.cases == []
    starts.start(starts.linear(20), starts.linear(20, random_matrix(NVFP4, 40, 64, starts.device.torch)))
    assert starts.cases == ["linear"]


@pytest.mark.parametrize("changed", ["card", "driver", "torch", "triton", "kernel_source"])
def test_another_set_up_is_checked_again(starts, monkeypatch, changed):
    starts.start()
    other = replace(records.Setup.here(starts.device), **{changed: "another"})
    monkeypatch.setattr(records.Setup, "here", lambda device: other)
    starts.start()
    assert starts.cases == ["linear"]


def test_setup_changes_with_kernel_source_and_triton_version(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "_SOURCES", tmp_path)
    (tmp_path / "gpu").mkdir()
    paths = set()
    for source, version in (("a", "3.6"), ("b", "3.6"), ("b", "3.7"), ("b", "3.7")):
        (tmp_path / "gpu" / "products.py").write_text(source)
        monkeypatch.setattr("triton.__version__", version)
        paths.add(records.Setup.here(Device("cpu")).path)
    assert len(paths) == 3


def test_a_new_table_has_its_tiles_checked(starts):
    starts.start(starts.experts(20))
    starts.start(starts.experts(20), table=Table({20: (Tile(16, 32, 64),) * 2}))
    assert starts.cases == ["experts"]


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_wrong_tile_is_replaced_on_this_start_and_on_later_ones(starts, monkeypatch, caplog, tokens):
    tiles = []

    def is_first_tile(name, arguments):
        tiles.append([arguments.get(key) for key in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages")])
        return tiles[-1] == tiles[0]

    plant_in_products(monkeypatch, is_first_tile)
    starts.assert_linear_is_right(starts.start(starts.linear(tokens)), tokens)
    assert "linear is wrong here with Tile(" in caplog.text
    replacement = tiles[-1]
    starts.assert_linear_is_right(starts.start(starts.linear(tokens)), tokens)
    assert (starts.cases, tiles[-1]) == ([], replacement)
    with pytest.raises(AssertionError):
        starts.assert_linear_is_right(gpu.GpuKernels(starts.device), tokens)


def test_wrong_tuned_tiles_and_wrong_fallbacks_are_replaced(starts, monkeypatch):
    plant_in_products(monkeypatch, lambda name, arguments: arguments["num_stages"] > 1 and not arguments["SPEC"].up)
    starts.start(starts.experts(20), table=Table({20: (Tile(16, 64, 64, stages=4),) * 2}))
    assert {tile.stages for tile in records.load(records.Setup.here(starts.device)).replaced.values()} == {1}


def test_a_kernel_with_no_right_tile_fails_every_start_with_a_report(starts, monkeypatch):
    with monkeypatch.context() as faulty:
        plant_in_products(faulty, lambda name, arguments: name == "gemm")
        for expected_cases in (6, 5):  # the GEMV passes, and is remembered
            with pytest.raises(StokerError) as error:
                starts.start(starts.linear(1), starts.linear(20))
            assert len(starts.cases) == expected_cases
    setup = records.Setup.here(starts.device)
    for part in (
        setup.card,
        setup.driver,
        setup.triton,
        "op: linear",
        "fault: out[0, 5] is",
        "gemm(SPEC=",
        "BLOCK_M=32",
    ):
        assert part in str(error.value)
    record = records.load(setup)
    assert (
        not record.replaced and all(report in str(error.value) for report in record.failed.values()) and record.failed
    )

    starts.start()
    assert starts.cases == ["linear"] and not records.load(setup).failed


@pytest.mark.parametrize("fault", ["writes nothing", "writes NaN", "writes past the end", "raises"])
def test_missing_nan_stray_and_raising_writes_fail_the_check(starts, monkeypatch, fault):
    def misbehave(name, arguments, run):
        if fault == "raises":
            raise RuntimeError("an illegal memory access")
        if fault != "writes nothing":
            run()
        out = arguments["out"]
        if fault == "writes NaN":
            out[-1, -1] = torch.nan
        elif fault == "writes past the end":
            out.as_strided((len(out) + 1, 40), out.stride())[-1] = 0

    planting.plant(monkeypatch, misbehave)
    with pytest.raises(StokerError, match="illegal memory access" if fault == "raises" else "should be"):
        starts.start()


def test_a_matmul_that_drops_one_input_column_fails_the_check(starts, monkeypatch):
    def drop_a_column(name, arguments, run):
        arguments["x"][:, 500] = 0
        run()

    planting.plant(monkeypatch, drop_a_column)
    with pytest.raises(StokerError):
        starts.start(starts.linear(20, random_matrix(BF16, 32, 512, starts.device.torch)))


@pytest.mark.parametrize("name", ["bf16", "q8_0"])
def test_extreme_weights_raise_no_false_alarm(starts, name):
    """Real checkpoints have dead rows and outliers, and a damaged one has NaN."""
    gate, up = (random_matrix(FORMATS[name], 40, 64, starts.device.torch) for _ in range(2))
    for matrix in (gate, up):
        floats = matrix.planes[-1]
        floats *= torch.logspace(-37 if name == "bf16" else -5, 3, 40, device=floats.device)[:, None]
        floats[:, 1] *= 300
        floats[3], floats[4, 0] = 0, torch.nan
    x = starts.empty(20, 64).bfloat16()
    starts.start(starts.linear(20, gate), starts.linear(1, gate), lambda kernels: kernels.gated(x, gate, up, None))
    assert starts.cases == ["linear", "linear", "gated"]


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_experts_of_every_format_raise_no_false_alarm(fmt, monkeypatch, cache_folder):
    starts, layout = (
        SimulatedStarts(Device("cuda"), monkeypatch),
        ExpertLayout(256, 512, fmt, fmt, fmt, True, Activation(7, 1.702, 1)),
    )
    starts.start(starts.experts(20, layout))
    assert starts.cases == ["group_routes", "experts"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace('"replaced": {}', '"replaced": {"a": [0, 0, 0]}'),
    ],
    ids=["cut", "list", "nested", "edited"],
)
def test_a_damaged_record_costs_one_new_check(starts, damage):
    starts.start()
    starts.record_path.write_text(damage(starts.record_path.read_text()))
    for expected in (["linear"], []):
        starts.start()
        assert starts.cases == expected


def test_a_record_that_cannot_be_written_costs_a_check_on_every_start(starts, cache_folder, caplog):
    cache_folder.write_text("a file where the folder should be")
    for _ in range(2):
        starts.start()
        assert starts.cases == ["linear"]
    assert "STOKER_CACHE_DIR" in caplog.text


def test_ranks_that_check_at_once_keep_each_others_results(cache_folder):
    setup, tile = records.Setup.here(Device("cpu")), Tile(16, 32, 64, stages=1)
    records.save(setup, records.Record({"a"}, {"product": tile}))
    records.save(setup, records.Record({"b"}))
    assert records.load(setup) == records.Record({"a", "b"}, {"product": tile})
