"""An address that other machines can reach needs a key. No test here listens on one."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from stoker.errors import StokerError
from stoker.hardware.local_ray import import_ray
from stoker.server.access import Access

ALLOWED = "It would listen now."


@pytest.fixture
def serve(stoker, monkeypatch):
    def listen(host, port):
        raise StokerError(ALLOWED)

    monkeypatch.delenv("STOKER_API_KEY", raising=False)
    monkeypatch.setattr("stoker.server.listen.listen", listen)
    return lambda *flags: stoker("serve", "no-such-model", *flags)


@pytest.mark.parametrize(
    "flags", [["0.0.0.0"], ["0"], ["::"], [" [::] "], ["192.0.2.7"], ["0.0.0.0", "--replicas", 2]], ids=str
)
def test_a_public_address_without_a_key_is_refused_before_binding(serve, flags):
    result = serve("--host", *flags)
    assert result.exit_code == 1 and "--api-key" in result.stderr and "--allow-unauthenticated" in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["localhost"],
        ["127.0.0.2"],
        ["[::1]"],
        ["0.0.0.0", "--api-key", "secret"],
        ["0.0.0.0", "--allow-unauthenticated"],
    ],
    ids=str,
)
def test_loopback_a_key_or_allow_unauthenticated_is_accepted(serve, flags):
    assert ALLOWED in serve("--host", *flags).stderr


def test_a_key_in_the_environment_is_accepted(serve, monkeypatch):
    monkeypatch.setenv("STOKER_API_KEY", "secret")
    assert ALLOWED in serve("--host", "0.0.0.0").stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_on_a_cluster_the_ingress_checks_ray_serves_listen_address(monkeypatch):
    pytest.importorskip("mmh3", reason="needs ray[serve]")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    options = import_ray("--replicas", "ray.serve.config").HTTPOptions
    from stoker.server.replicas import application

    def start(host, key=None, allow_unauthenticated=False):
        client = SimpleNamespace(http_config=options(host=host))
        monkeypatch.setattr(application, "_get_global_client", lambda: client)
        monkeypatch.setattr(application, "start_log", lambda level: None)
        return application._Ingress(None, Access(key), allow_unauthenticated, "info")

    assert start("127.0.0.1") and start("0.0.0.0", "secret") and start("0.0.0.0", allow_unauthenticated=True)
    with pytest.raises(StokerError, match=r"api_key, or allow_unauthenticated"):
        start("0.0.0.0")


@pytest.mark.slow
def test_what_ray_spills_to_disk_is_private(tmp_path):
    pytest.importorskip("ray")
    script = """
import sys
import tempfile
from pathlib import Path
import numpy as np
from stoker.hardware.local_ray import local_ray
tempfile.tempdir = sys.argv[1]
with local_ray("") as ray:
    held = [ray.put(np.zeros(100 << 20, np.uint8)) for _ in range(3)]
    [folder] = Path(sys.argv[1]).glob("stoker-*")
    assert folder.stat().st_mode & 0o077 == 0 and any(path.is_file() for path in folder.rglob("*"))
assert not folder.exists()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=240)
