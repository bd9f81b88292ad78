import os
from pathlib import Path

import pytest

from tests.support.oracles.llama_cpp import LlamaCpp


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    prefix = Path(os.environ.get("LLAMA_CPP_PREFIX", Path(__file__).parents[2] / "build/llama.cpp")).absolute()
    if not (prefix / "bin/llama-quantize").exists():
        absent = pytest.fail if os.environ.get("CI") else pytest.skip
        absent(f"needs llama.cpp in {prefix}: .ci/run installs it with micromamba, or set LLAMA_CPP_PREFIX")
    return LlamaCpp(prefix, tmp_path_factory.mktemp("llama_cpp"))
