"""The LMCache store. LMCache pins other package versions than we do, so it runs in a separate interpreter."""

import subprocess
import sys

import pytest

from stoker.errors import StokerError
from stoker.state.offload.stores.opening import open_store
from tests.support.stores import BUILD, PATIENCE_S, installed


def run(*arguments):
    command = [installed("lmcache/bin/python"), "-m", "tests.support.lmcache_user", *arguments]
    done = subprocess.run(command, cwd=BUILD.parent, capture_output=True, text=True, timeout=2 * PATIENCE_S)
    assert done.returncode == 0, done.stderr
    assert not any(noise in done.stdout + done.stderr for noise in ("LMCache", "Traceback")), done.stderr


@pytest.mark.slow
def test_chunks_and_snapshots_survive_a_program_that_exits_without_closing(models, tmp_path, valkey):
    run("save", tmp_path, models("qwen3_next"))
    assert list(tmp_path.glob("entries/*-chunk-*")) and list(tmp_path.glob("entries/*-bundle-*"))
    run("restore", tmp_path, models("qwen3_next"), valkey.url.replace("valkey", "redis"))


def test_the_error_names_a_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lmcache", None)
    monkeypatch.setattr("os.environ", {})
    (tmp_path / "config.yaml").touch()
    with pytest.raises(StokerError, match=r"pip install '\.\[lmcache\]'"):
        open_store(f"LMCache: {tmp_path}/config.yaml", None)


def test_the_error_names_a_missing_config(tmp_path):
    with pytest.raises(StokerError, match=r"config\.yaml: No such file"):
        open_store(f"lmcache:{tmp_path}/config.yaml", None)
