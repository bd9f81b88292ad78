"""The real Granite model, quantised by llama.cpp."""

import hashlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from stoker import LLM
from tests.support.models.gguf_files import byte_level_vocabulary, convert
from tests.support.models.vocabularies import texts
from tests.support.oracles.llama_cpp import NEAR_TIE
from tests.support.oracles.recording import recording, routes_of
from tests.support.oracles.transformers_oracle import error_of, reference_logprobs, scored

pytestmark = pytest.mark.slow

CACHE = Path.home() / ".cache/stoker-tests"
# The start of the unquantised model's greedy answers. We compare on these, because on a prompt's tokens rounding alone
# moves log-probabilities wildly.
ANSWERS = {
    "Explain in three sentences why the sky is blue.": (
        "The sky appears blue due to a process called Rayleigh scattering, where molecules and tiny particles in the "
        "air scatter sunlight in all directions. Blue light is scattered more than other colors because it travels in "
        "shorter, smaller waves. As sunlight reaches Earth's atmosphere, it interacts with these particles"
    ),
    "Write a Python function that checks whether a number is prime.": (
        "Here is a simple Python function that checks whether a number is prime:\n\n```python\ndef is_prime(n):\n"
        "    if n <= 1:\n        return False\n    elif n <= 3:\n        return True\n"
        "    elif n % 2 == 0 or n % 3 == 0:\n        return False"
    ),
    "Write the opening of a story about a lighthouse keeper.": (
        "In the quaint, secluded village of Lighthouse Cove, nestled between the rugged cliffs and the vast, "
        "uncharted ocean, stood the ancient and weathered lighthouse. Its towering spire, a beacon of hope and "
        "guidance, pierced the heavens, a silent sentinel standing guard over the treacherous waters."
    ),
}
# Limits on our distance from llama.cpp: the mean, and the largest at any position. llama.cpp rounds a matrix's inputs
# to 8 bits, with one scale per 32 inputs for the first two types, and per 256 for the others.
LIMITS = {"Q8_0": (0.15, 1.3), "Q4_0": (0.15, 1.3), "Q4_K_M": (0.3, 4), "IQ3_S": (0.5, 6)}
CHATS = [[{"role": "system", "content": "Be helpful."}, {"role": "user", "content": each}] for each in ANSWERS]
SERVE = """
import re, sys
from stoker import LLM, Sampling
def resident(key):  # unlike getrusage, these do not start from the parent's peak
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
before = resident("VmRSS")
with LLM(sys.argv[1], device="cpu") as llm:
    llm.generate(["Once upon a time, " * 20], Sampling(max_tokens=16, ignore_eos=True))
print(before, resident("VmHWM"))
"""


def cached(name, make):
    """Makes a file once and caches it: the packaged llama.cpp has no AVX, and takes many minutes on a real model."""
    if not (path := CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        make(partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@pytest.fixture(scope="module")
def quantised(llama_cpp, granite, tmp_path_factory):
    folder = Path(snapshot_download(granite, allow_patterns=["*.json", "*.safetensors"]))
    contents = convert(folder)
    contents.values |= byte_level_vocabulary(folder, "refact")
    [source] = contents.write(tmp_path_factory.mktemp("granite") / "bf16.gguf")
    with source.open("rb") as file:
        key = digest(hashlib.file_digest(file, "sha256").digest(), llama_cpp.version)
    yield lambda name: cached(f"granite-{name}-{key}.gguf", lambda path: llama_cpp.quantise(source, path, name))
    source.unlink()


@pytest.fixture(scope="module")
def original(granite):
    """The unquantised model's tokenizer, prompts and answers, and its log-probabilities at each answer token."""
    tokenizer = AutoTokenizer.from_pretrained(granite)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids for chat in CHATS]
    answers = [tokenizer.encode(answer) for answer in ANSWERS.values()]
    exact = reference_logprobs(granite, list(map(list.__add__, prompts, answers)), torch.float32)
    rows = [each[-len(answer) :] for each, answer in zip(exact, answers, strict=True)]
    return tokenizer, prompts, answers, torch.cat(rows)


@pytest.mark.parametrize(
    "name", ["Q8_0", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("Q4_0", "Q4_K_M", "IQ3_S"))]
)
@recording()
def test_quantised_granite_is_as_close_to_the_original_as_in_llama_cpp(llama_cpp, quantised, original, name):
    """llama.cpp is made to take our routes, so the two can be compared at every position."""
    path, (tokenizer, prompts, answers, exact) = quantised(name), original
    with LLM(path, device="cpu") as llm:
        assert [llm.tokenize(chat) for chat in CHATS] == prompts
        assert all(llm.tokenize(text) == tokenizer.encode(text) for text in texts() if text)
        outputs = llm.generate(list(map(list.__add__, prompts, answers)), scored(1))
    entries = [
        entry
        for output, answer in zip(outputs, answers, strict=True)
        for entry in output.prompt_logprobs[-len(answer) :]
    ]
    tokens = torch.tensor([[*each.top] for each in entries])
    ours = torch.tensor([[*each.top.values()] for each in entries])
    routes = list(map(routes_of, outputs))
    saved = cached(
        f"{path.stem}-{digest(prompts, answers, [each.tolist() for each in routes])}.pt",
        lambda target: torch.save(llama_cpp.logprobs(path, prompts, answers, routes), target),
    )
    rows, shortfall = torch.load(saved)
    errors = torch.stack([error_of(entry, row) for entry, row in zip(entries, rows, strict=True)])
    agreement = (tokens[:, 0] == exact.argmax(1)).float().mean()
    theirs, exact = rows.gather(1, tokens), exact.gather(1, tokens)
    our_error, their_error, apart = ((a - b).abs().mean() for a, b in [(ours, exact), (theirs, exact), (ours, theirs)])
    print(f"{name} over {len(entries)} tokens: ours {our_error:.3f}, llama.cpp {their_error:.3f}, apart {apart:.3f}")
    print(f"our likeliest token is the original's at {agreement:.0%}")
    print(f"largest difference {errors.max():.3f}; routes fall short by {shortfall:.4f}")
    mean_limit, limit = LIMITS[name]
    assert apart <= mean_limit and errors.max() <= limit and shortfall <= NEAR_TIE
    assert our_error <= 1.1 * their_error
    assert name != "Q8_0" or agreement > 0.9  # otherwise the source GGUF is wrong, and both engines err alike


def test_serving_on_the_cpu_holds_one_copy_of_the_file(quantised):
    path = quantised("Q8_0")
    done = subprocess.run([sys.executable, "-c", SERVE, path], stdout=subprocess.PIPE, check=True)
    (before, peak), size = map(int, done.stdout.split()), path.stat().st_size
    print(f"file {size / 2**30:.2f} GiB, resident after imports {before / 2**30:.2f}, at the peak {peak / 2**30:.2f}")
    assert peak <= 1.1 * size + 2 * 2**30
    assert peak - before <= 1.5 * size  # a second copy of so small a model would fit in those 2 GiB
