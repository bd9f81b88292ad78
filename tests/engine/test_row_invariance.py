"""A row's logits are bitwise the same in every decode step of up to 8 rows, so drafts cannot change an answer."""

from contextlib import closing

import pytest
import torch

from stoker.engine.model_runner import GraphKey
from stoker.engine.step import Mode, ScheduledSequence, Step
from stoker.options import Options
from stoker.startup.build import build_engine
from stoker.state.layout import pages_for
from stoker.state.pages import NewPages
from tests.support.models.checkpoints import (
    FAMILIES,
    FEW,
    GPT_OSS_20B,
    LARGE_FAMILIES,
    QWEN3_5_35B,
    plain_nvfp4,
    quantise,
    save_tiny,
    tiny_config,
)

MOST_ROWS = 8
# The first sequence's next token ends a page and every kind of compressed entry, beyond the tiny models' windows and
# selections. The second sequence fills its window of 40 during the step.
PROMPT_LENS = [127, 38, 1, 31, 5, 30, 3, 17]
# Each case is a step's sequences and query length, and the sequences of the graph that runs it, or 0 to run it eagerly.
EAGER_STEPS = [(2, 1, 0), (3, 1, 0), (8, 1, 0), (1, 2, 0), (1, 4, 0), (1, 8, 0), (2, 4, 0)]
GRAPH_STEPS = [(1, 1, 1), (3, 1, 4), (5, 1, 8), (1, 4, 2), (3, 2, 4), (1, 8, 1)]
QUICK_FAMILIES = {"deepseek_v3", "deepseek_v4", "gemma4_text", "gpt_oss", "qwen4_exp_text", "qwen3_5_moe_text"}
REAL_SHAPES = LARGE_FAMILIES | {
    "qwen3_5_moe_text": QWEN3_5_35B | FEW | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 32},
    "gpt_oss": GPT_OSS_20B | FEW | {"num_local_experts": 8},
}


def prefill(runner, prompts):
    """Computes each prompt in the state row of its index, and maps pages for the decode steps too."""
    free_pages, windows = iter(runner.pool.page_ids), runner.pool.windows
    for row, ids in enumerate(prompts):
        end = len(ids) + MOST_ROWS + 1
        pages = NewPages(0, [next(free_pages) for _ in range(pages_for(end))])
        sequence = ScheduledSequence(row, row, 0, len(ids), ids, 1, pages, windows and windows.extend(row, 0, end))
        runner.forward(Step(Mode.PREFILL, [sequence], lent_blocks=frozenset()))


def decode(runner, *sequences):
    """Runs a step of sequences, each given as its state row, first position and token ids. Returns the logits."""
    scheduled = [ScheduledSequence(row, row, start, len(ids), ids, len(ids)) for row, start, ids in sequences]
    logits = runner.forward(Step(Mode.DECODE, scheduled)).logits.clone()
    runner.finish().wait()
    return logits


def capture(runner, key):
    runner.dummy_forward(key.mode, key.query_lens)
    runner.dummy_logits(sum(key.query_lens))
    runner.capture(key)
    return runner.graphs[key]


def differing_rows(runner, starts, count, query_len, graphs):
    """Returns the (sequence, token) of each row whose logits differ from those that it gets in a step of its own.

    One more token follows each sequence alone, which shows whether the step left the same state behind.
    """
    recurrent = [(layer, layer.clone()) for layer in runner.pool.layers if isinstance(layer, torch.Tensor)]
    ids = torch.randint(256, (count, query_len + 1)).tolist()

    def alone(row, token):
        return decode(runner, (row, starts[row] + token, [ids[row][token]]))[0]

    def rewind():
        for layer, saved in recurrent:
            layer.copy_(saved)

    runner.graphs = graphs
    logits = decode(runner, *((row, starts[row], ids[row][:-1]) for row in range(count)))
    assert logits.isfinite().all() and logits.std(1).all()
    runner.graphs = {}
    together = [[*logits[row * query_len :][:query_len], alone(row, query_len)] for row in range(count)]
    rewind()
    rows = [(row, token) for row in range(count) for token in range(query_len + 1)]
    differing = [(row, token) for row, token in rows if not torch.equal(together[row][token], alone(row, token))]
    rewind()
    return differing


def check(model, device, prompt_lens=PROMPT_LENS, **options):
    torch.manual_seed(0)
    tokens = sum(prompt_lens) + 512
    sizes = {"num_tokens": tokens, "max_step_tokens": tokens, "max_running_requests": MOST_ROWS}
    options = Options(device=device, cuda_graph_max_bs=0, **sizes, **{"moe_backend": "resident"} | options)
    with closing(build_engine(str(model), options)) as engine:
        runner = engine.model_runner
        prefill(runner, [torch.randint(256, (length,)).tolist() for length in prompt_lens])
        keys = {step: GraphKey(Mode.DECODE, step[2], step[1]) for step in GRAPH_STEPS}
        graphs = {step: {} for step in EAGER_STEPS} | {step: {key: capture(runner, key)} for step, key in keys.items()}
        differing = {step: differing_rows(runner, prompt_lens, *step[:2], graphs[step]) for step in graphs}
    assert not {step: rows for step, rows in differing.items() if rows}


def family_cases():
    for family in FAMILIES:
        marks = [] if family in QUICK_FAMILIES else [pytest.mark.slow, pytest.mark.exhaustive]
        yield pytest.param(family, "cpu", marks=marks)
        yield pytest.param(family, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("family", "device"), list(family_cases()))
def test_rows_of_each_family_are_invariant(tmp_path, family, device):
    check(save_tiny(tmp_path, family), device)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_rows_are_invariant_with_offloaded_experts(tmp_path, device, family):
    check(save_tiny(tmp_path, family), device, moe_backend="offload", moe_cache_size=6)


def test_rows_are_invariant_with_quantised_dense_matrices(tmp_path, device):
    check(quantise(save_tiny(tmp_path, "qwen3_moe"), plain_nvfp4)[0], device)


def test_rows_are_invariant_with_offsets_in_the_experts_and_fp8_kv(tmp_path, device):
    tiny_config("qwen3_moe", hidden_size=256, moe_intermediate_size=256).save_pretrained(tmp_path)
    check(tmp_path, device, random_weights=True, random_format="q4_k", kv_cache_dtype="fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("family", REAL_SHAPES)
def test_rows_are_invariant_at_real_shapes(tmp_path, family):
    """The contexts are long enough for attention to split over keys, and for the indexers to leave keys out."""
    tiny_config(family, **REAL_SHAPES[family]).save_pretrained(tmp_path)
    random_format = "mxfp4" if family == "gpt_oss" else "nvfp4"
    check(tmp_path, "cuda", [4095, 1022, 1, 127, 5, 510, 3, 2047], random_weights=True, random_format=random_format)
