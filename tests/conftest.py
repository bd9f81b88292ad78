import functools
import os
import shutil

import pytest
import torch

from stoker.engine.speculation.costs import StepCosts
from stoker.hardware.cores import default_threads

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported
os.environ.pop("STOKER_API_KEY", None)  # the developer's own would lock the tests out of their servers
os.environ["USE_HUB_KERNELS"] = "0"  # or transformers, our oracle, would download kernels to replace its own code

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

MAX_WORKERS = 4  # One that holds Granite in float32 takes several GB.
# A parallel run starts with these files, longest first, so that it does not end with one worker busy and the rest idle.
LONGEST_FILES = [
    "tests/kernels/test_compile.py",
    "tests/llama_cpp/test_granite.py",
    "tests/cli/test_replicas.py",
    "tests/models/test_granite.py",
    "tests/models/test_interpreted.py",
    "tests/parallel/test_same_answer.py",
    "tests/test_manual.py",
    "tests/kernels/test_old_cpus.py",
    "tests/benchmarks/test_soak.py",
    "tests/benchmarks/test_speed.py",
]


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Count a skipped test as a failure.")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """An engine on a GPU takes most of its free memory, so beside one the tests run in a single process."""
    return 0 if HAS_GPU else min(default_threads(beside_gpu=False), MAX_WORKERS)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """The workers inherit this. torch's threads spin while they wait for each other, which is slow on shared cores."""
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {config.rootpath / name: place for place, name in enumerate(LONGEST_FILES)}
        items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def _cache_folder_of_the_session(tmp_path_factory):
    """Calibrations never reach the user's own cache, whichever fixture or process starts an engine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))  # nor a test's chat their history
        yield


@pytest.fixture(scope="session", autouse=True)
def _drafts_do_not_follow_the_clock():
    """So an engine in this process takes the same steps in every run. Servers in other processes do learn costs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stoker.startup.build.StepCosts", lambda learns: StepCosts(learns=False))
        yield


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty one."""
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def granite():
    return GRANITE


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Qwen3-MoE without a tokenizer: 3 layers of 8 experts, top-2, 256 tokens, context 512."""
    from tests.support.models.checkpoints import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"), "qwen3_moe")


@pytest.fixture(scope="session")
def tiny_chat_model(tmp_path_factory):
    """The same, with Granite's tokenizer and chat template.

    Tokens use every expert, so no near-tie in a router can turn rounding into a different answer.
    """
    from huggingface_hub import hf_hub_download

    from tests.support.models.checkpoints import save_tiny

    folder = save_tiny(
        tmp_path_factory.mktemp("tiny-chat"), "qwen3_moe", vocab_size=49155, eos_token_id=0, num_experts=2
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(GRANITE, name), folder / name)
    return folder


@pytest.fixture
def valkey(tmp_path_factory):
    """A running server with no keys. Mark the test as slow."""
    from tests.support.stores import ValkeyServer

    server = ValkeyServer(tmp_path_factory.mktemp("valkey"))
    yield server
    server.stop()


@pytest.fixture(scope="session")
def chat_models(tmp_path_factory):
    """By dialect, a tiny model of its family with the published template."""
    from tests.support.models.chat_models import save_chat_model

    return functools.cache(lambda dialect: save_chat_model(tmp_path_factory.mktemp(dialect), dialect, GRANITE))


@pytest.fixture(scope="session")
def formats(chat_models):
    """Returns the `ChatFormat` of a dialect's tiny model, given the dialect's name."""
    from stoker.chat.format import ChatFormat
    from stoker.chat.tokenizer import Tokenizer

    return functools.cache(lambda dialect: ChatFormat(Tokenizer(chat_models(dialect), 49200, set(), False)))


@pytest.fixture
def tokenized_lengths(monkeypatch):
    """A list that collects the length of each text that reaches the tokenizer."""
    from stoker.chat.tokenizer import Tokenizer

    lengths, encode = [], Tokenizer._encode

    def counted(self, text, add_special_tokens):
        lengths.append(len(text))
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "_encode", counted)
    return lengths


@pytest.fixture(scope="session")
def seeing_models(tmp_path_factory):
    """Returns a function from a family to a tiny chat model of it that has a vision tower."""
    from tests.support.models.seeing import save_seeing_model

    return functools.cache(lambda family: save_seeing_model(tmp_path_factory.mktemp(family), family))
