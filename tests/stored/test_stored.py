"""Files that a released Stoker wrote. If one no longer reads, mend the reader; never remake the file."""

import json
import re
import shutil
from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest

from stoker.experts.calibration import file as calibration_file
from stoker.experts.trace import read_trace
from stoker.kernels.table_lookup import find_table
from stoker.tune.resume import SavedSearch
from stoker.tune.worker import TuneSetup
from tests.stored import contents
from tests.stored.contents import GPU, MODELS, PROMPT, SHAPE, STORED, TABLES, WRITERS
from tests.support.context import ask, hits, start
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16


def table_for(target):
    found = find_table(SimpleNamespace(target=target, check_table=lambda shape, table: None), SHAPE)
    return found and found[1].entries


def test_each_format_has_stored_files_of_its_current_version_and_the_manual_lists_it():
    manual = (STORED.parents[1] / "docs" / "formats.md").read_text()
    rows = re.findall(r"^\|[^|]+\| (\d+) \|.*\| `([a-z]+)-\1` \|$", manual, re.MULTILINE)
    assert {f"{name}-{version}" for version, name in rows} == set(WRITERS)
    assert all((STORED / name).is_dir() for name in WRITERS)


@pytest.mark.parametrize("family", MODELS)
def test_an_engine_resumes_from_a_stored_chunk_and_snapshot(family, device, tmp_path):
    """The last tokens see the first 128 only through the stored entries, so misreading a payload's order fails."""
    folder, dtype = shutil.copytree(STORED / "context-1" / family, tmp_path / family), MODELS[family][0]
    assert sorted(path.name.split("-")[1] for path in folder.glob("stoker-kv/*")) == ["bundle", "chunk"]
    with start(folder / "model", device, kv_store=folder, kv_cache_dtype=dtype) as llm:
        output = ask(llm, PROMPT)
        assert hits(llm) == {"disk": 128}
    assert_as_close_as_bf16(folder / "model", [PROMPT], [output], times=4 if dtype == "fp8" else 2)


@pytest.mark.parametrize("target", TABLES, ids=["gpu", "cpu"])
def test_a_stored_table_of_tiles_is_read(target, cache_folder):
    shutil.copytree(STORED / "tiles-1", cache_folder)
    assert table_for(target) == TABLES[target]


def test_a_stored_interrupted_search_is_read(cache_folder):
    shutil.copytree(STORED / "search-1", cache_folder)
    saved = SavedSearch.of(TuneSetup(SHAPE), GPU)
    assert (saved.results, saved.banned) == (contents.RESULTS, contents.BANNED)


def test_a_stored_calibration_is_read(cache_folder):
    shutil.copytree(STORED / "calibration-1", cache_folder)
    assert calibration_file.load(contents.SETUP) == contents.CALIBRATION


@pytest.mark.parametrize("name", ["closed.npz", "unfinished.npz"])
def test_a_stored_trace_is_read(name):
    np.testing.assert_equal(astuple(read_trace(STORED / "trace-1" / name)), astuple(contents.TRACE))


@pytest.mark.parametrize("version", [0, 2])
def test_cache_folder_files_of_another_version_are_ignored(version, cache_folder, caplog):
    for name in ("tiles-1", "search-1", "calibration-1"):
        shutil.copytree(STORED / name, cache_folder, dirs_exist_ok=True)
    for path in cache_folder.glob("*/*.json"):
        content = json.loads(path.read_text())
        content.get("stoker", content)["version"] = version
        path.write_text(json.dumps(content))
    assert (table_for(GPU), calibration_file.load(contents.SETUP)) == (None, None)
    assert not SavedSearch.of(TuneSetup(SHAPE), GPU).results
    assert f"version is {version}" in caplog.text


def test_a_search_of_a_later_version_is_neither_replaced_nor_deleted(cache_folder):
    [path] = shutil.copytree(STORED / "search-1", cache_folder).glob("tuning/*")
    path.write_text(later := json.dumps({"version": 2}))
    saved = SavedSearch.of(TuneSetup(SHAPE), GPU)
    saved.save()
    saved.forget([1])
    assert path.read_text() == later


def test_a_calibration_of_a_later_version_is_not_replaced(cache_folder):
    shutil.copytree(STORED / "calibration-1", cache_folder)
    later = json.dumps(json.loads(contents.SETUP.path.read_text()) | {"version": 2})
    contents.SETUP.path.write_text(later)
    calibration_file.save(contents.SETUP, contents.CALIBRATION)
    assert contents.SETUP.path.read_text() == later


def test_stored_context_of_a_later_version_is_computed_again_and_left_as_it_is(tmp_path, caplog):
    folder = shutil.copytree(STORED / "context-1" / "qwen3_next", tmp_path / "copy")
    later = {path: b"STKV\x02" + path.read_bytes()[5:] + b"more" for path in folder.glob("stoker-kv/*")}
    for path, content in later.items():
        path.write_bytes(content)
    with start(folder / "model", kv_store=folder) as llm:
        assert ask(llm, PROMPT).cached_tokens == 0
    assert {path: path.read_bytes() for path in later} == later
    assert "format version 2" in caplog.text
