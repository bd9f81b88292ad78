"""The GPU's wait for the CPU must read pinned memory again in every pass. Only its assembly can show that here."""

import json
import os
import re
import subprocess
import sys

import pytest

from stoker.kernels.mailbox import ANSWERED, FAILED

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

PAST_THE_CACHES = {"gfx1100": "glc dlc", "gfx1201": "scope:SCOPE_SYS", "gfx942": "sc0 sc1"}
NVIDIA = ["sm_86", "sm_90"]


@pytest.fixture(scope="module")
def assembly(pytestconfig):
    command = [sys.executable, "-m", "tests.support.wait_assembly", *PAST_THE_CACHES, *NVIDIA]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("architecture", "flags"), PAST_THE_CACHES.items())
def test_both_of_amds_loops_read_the_hosts_words_past_the_caches(assembly, architecture, flags):
    loops = {}  # LLVM's comments name each block's loop by its header
    for block in re.split(r"\n(?=\.LBB|; %bb\.)", assembly[architecture]):
        if found := re.search(r"in Loop: Header=(\w+)|^\.L(\w+):[^\t]*Loop Header", block):
            loops[found[1] or found[2]] = loops.get(found[1] or found[2], "") + block
    assert len(loops) == 2
    for code in loops.values():
        for word in ANSWERED, FAILED:
            assert re.search(rf"global_load.* offset:{4 * word} .*{flags}", code), code


@pytest.mark.parametrize("architecture", NVIDIA)
def test_nvidias_loads_are_all_volatile(assembly, architecture):
    loads = set(re.findall(r"\bld\.\S*global\S*", assembly[architecture]))
    assert loads == {"ld.volatile.global.b32"}
