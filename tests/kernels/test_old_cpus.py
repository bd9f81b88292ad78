"""The build runs on processors older than the one that made it. QEMU faults on any instruction that they lack."""

import json
import os
import platform
import shutil
import subprocess
import sys

import pytest

from stoker import LLM, Sampling
from stoker.kernels import _native
from tests.support.models.checkpoints import save_tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 build")]

PROMPT = list(range(40))
OPTIONS = {"device": "cpu", "moe_backend": "hybrid", "moe_cache_rate": 0.5, "moe_cpu_threads": 2}
SAMPLING = {"max_tokens": 3, "temperature": 0, "prompt_logprobs": 0, "ignore_eos": True}
SCORE = f"""
import json, sys
from stoker import LLM, Sampling
from stoker.kernels.cpu import pick_isa
with LLM(sys.argv[1], **{OPTIONS}) as llm:
    [out] = llm.generate([{PROMPT}], Sampling(**{SAMPLING}))
print(json.dumps([pick_isa(), len(out.token_ids), [entry.logprob for entry in out.prompt_logprobs]]))
"""
LOAD = """
import json, sys
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("_native", sys.argv[1])
spec.loader.exec_module(native := module_from_spec(spec))
native.Runner("portable", 2)
print(json.dumps(native.supported_isas()))
"""


def emulated(cpu, program, argument):
    if not (qemu := shutil.which("qemu-x86_64")):
        absent = pytest.fail if os.environ.get("CI") else pytest.skip
        absent("needs qemu-x86_64 on PATH: apt-get install qemu-user")
    forcing = "ATEN_CPU_CAPABILITY", "OPENBLAS_CORETYPE", "STOKER_CPU_ISA"
    environment = {name: value for name, value in os.environ.items() if name not in forcing}
    command = [qemu, "-cpu", cpu, sys.executable, "-X", "faulthandler", "-c", program, str(argument)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_older_processors_give_the_same_logprobs(tmp_path, cpu, isa):
    """Tokens use every expert, so rounding cannot flip a route."""
    model = save_tiny(tmp_path, "qwen3_moe", num_experts=2)
    with LLM(model, **OPTIONS) as llm:
        [out] = llm.generate([PROMPT], Sampling(**SAMPLING))
    chosen, tokens, logprobs = emulated(cpu, SCORE, model)
    assert (chosen, tokens) == (isa, 3)
    assert logprobs == pytest.approx([entry.logprob for entry in out.prompt_logprobs], abs=0.04)


def test_the_module_loads_on_the_first_x86_64():
    """The extension is loaded by itself, since NumPy's wheels need SSE4.2."""
    assert emulated("qemu64", LOAD, _native.__file__) == ["portable"]
