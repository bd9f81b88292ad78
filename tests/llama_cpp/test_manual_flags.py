import re

import pytest

from tests.support.manual import ROOT, llama_server_flags

pytestmark = pytest.mark.slow


def test_llama_server_has_the_flags_that_the_manual_ascribes_to_it(llama_cpp):
    sentence = (ROOT / "docs/switching.md").read_text().partition("These flags keep their names")[2].partition(".")[0]
    kept, mapped = set(re.findall(r"--[\w-]+", sentence)), llama_server_flags()
    assert kept and mapped
    assert (kept | mapped) - llama_cpp.server_flags() == set()
