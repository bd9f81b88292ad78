"""The choice of threads on a processor with efficiency cores. One thread stands for its fast cores, and two for all."""

import json
from dataclasses import replace

import pytest

from stoker.experts.calibration import cores
from stoker.options import Options
from stoker.planning.preview import preview
from stoker.startup.build import build_engine


@pytest.fixture
def timed(cache_folder, monkeypatch):
    """Lists the counts of threads that get timed. Each is really timed, and then given the cost in `timed.seconds`."""
    measure = cores.measure

    class Timed(list):
        def __call__(self, *arguments):
            self.append(threads := arguments[-1])
            return replace(measure(*arguments), cpu_start_seconds=0.0, cpu_expert_seconds=self.seconds[threads])

    monkeypatch.setattr("stoker.hardware.machine.default_threads", lambda all_cores=False, **_: 1 + all_cores)
    monkeypatch.setattr(cores, "LEAST_SAMPLE_BYTES", 0)
    monkeypatch.setattr(cores, "measure", stand_in := Timed())
    return stand_in


@pytest.mark.parametrize(("with_all_cores", "threads"), [(60e-6, 2), (98e-6, 1), (150e-6, 1)])
def test_the_first_start_times_both_and_later_ones_keep_the_faster(tiny_model, timed, with_all_cores, threads):
    timed.seconds, name, options = {1: 100e-6, 2: with_all_cores}, str(tiny_model), Options(device="cpu")
    assert (preview(name, options).plan.cpu_threads, timed) == (1, [])
    assert [build_engine(name, options).plan.cpu_threads for _ in range(2)] == [threads, threads]
    assert (preview(name, options).plan.cpu_threads, timed) == (threads, [1, 2])


def test_a_calibration_that_an_earlier_release_stored_is_kept_and_compared(tiny_model, timed, cache_folder):
    timed.seconds, name, options = {1: 100e-6, 2: 60e-6}, str(tiny_model), Options(device="cpu")
    build_engine(name, options)
    stored = {json.loads(path.read_text())["setup"]["threads"]: path for path in cache_folder.glob("calibration/*")}
    assert json.loads(text := stored[1].read_text())["version"] == 1
    stored[2].unlink()
    assert (build_engine(name, options).plan.cpu_threads, timed, stored[1].read_text()) == (2, [1, 2, 2], text)


def test_a_given_count_of_threads_is_never_changed(tiny_model, timed):
    assert (build_engine(str(tiny_model), Options(device="cpu", moe_cpu_threads=1)).plan.cpu_threads, timed) == (1, [])
