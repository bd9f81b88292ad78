"""The benchmark of the CPU's kernels also compares their results with those of ggml's."""

import subprocess
import sys

import pytest

from benchmarks.peers import ggml_kernels

pytestmark = pytest.mark.slow


def test_experts_match_ggmls_but_for_its_rounding_of_inputs(llama_cpp, pytestconfig):
    types = [name for name in ggml_kernels.TYPES if name != "Q2_0"]  # this llama.cpp is older than that type
    sizes = ["--hidden", "256", "--width", "512", "--bank-mib", "1", "--turns", "2"]
    command = [sys.executable, "-m", "benchmarks", "ggml-kernels", llama_cpp.cpu_library, "--type", *types, *sizes]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)  # ggml aborts on errors
    assert done.returncode == 0, done.stderr
    differences = {line.split()[0]: line.split()[-1] for line in done.stdout.splitlines()[2:]}
    assert list(differences) == types
    assert all(float(each.removesuffix("%")) < 5 for each in differences.values()), differences
