import functools

import pytest
import torch

from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from tests.support.backends import open_target
from tests.support.models.heads import convert_with_head, save_tiny_with_head, split_off_head
from tests.support.oracles.forcing import shortfall
from tests.support.oracles.mtp_oracle import OneSequence, ReferenceHead
from tests.support.oracles.transformers_oracle import random_prompts

FAMILIES = [
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen4_exp_text",
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
]
PROMPT, DEPTH = 90, 4
[TOKENS] = random_prompts(PROMPT + DEPTH)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_with_head(tmp_path_factory.mktemp(family), family))


def loaded(path, device="cpu", **options):
    return OneSequence(describe(str(path), Options(speculate="mtp", **options), Device(device)))


def draft_chain(ours):
    """Fills the head in chunks, and drafts a chain. Returns the drafts by position, and the `hidden` for each token."""
    hidden = ours.hidden(TOKENS[:PROMPT])
    hidden = torch.cat([torch.zeros_like(hidden[:1]), hidden])
    for start, end in (0, 50), (50, PROMPT - 1), (PROMPT - 1, PROMPT):
        ours.model.mtp.fill(ours.context(TOKENS[start:end], start), hidden[start:end])
    drafts = {}
    for position in range(PROMPT, PROMPT + DEPTH):
        drafts[position] = ours.draft(TOKENS[position], position, hidden[position])
        hidden = torch.cat([hidden, drafts[position].hidden[None]])
    return drafts, hidden[:-1]


def check_drafts(ours, folder):
    """transformers reads the same tokens and hidden states, and repeats the drafts' choices of experts and keys."""
    drafts, hidden = draft_chain(ours)
    choices = {position: draft.choices for position, draft in drafts.items()}
    (*exact, scores), (*rounded, _) = (
        ReferenceHead(folder, dtype).drafts(TOKENS, hidden, choices) for dtype in (torch.float32, torch.bfloat16)
    )
    for part, truth, bf16 in zip(("logits", "hidden"), exact, rounded, strict=True):
        found = torch.stack([getattr(draft, part) for draft in drafts.values()]).cpu()
        assert (found - truth[PROMPT:]).abs().max() <= 2 * (bf16 - truth)[PROMPT:].abs().max(), part
    groups = (4, 2) if folder.name.startswith("deepseek_v3") else ()
    if not ours.is_dense:
        assert shortfall(*scores["routes", 0], *groups).max() < 0.02
    if ("selections", 0) in scores:  # deeper drafts score an unfinished block without the drafts before them
        assert shortfall(*scores["selections", 0])[PROMPT] < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_each_head_matches_transformers(saved, device, family):
    check_drafts(loaded(saved(family), device), saved(family))


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "qwen3_5_moe"])
def test_a_head_in_gguf_matches_transformers_in_the_file_or_beside_it(saved, tmp_path, family):
    contents = convert_with_head(saved(family))
    check_drafts(inside := loaded(contents.write(tmp_path / "whole.gguf")[0]), saved(family))
    for part, name in zip(split_off_head(contents), ("m.gguf", "mtp-m.gguf"), strict=True):
        part.write(tmp_path / name)
    assert torch.equal(draft_chain(loaded(tmp_path / "m.gguf"))[1], draft_chain(inside)[1])


@pytest.mark.parametrize("family", ["qwen3_next", "qwen4_exp_text", "glm4_moe_lite"])
def test_a_head_reads_the_hidden_state_that_transformers_gives_it(tmp_path, family):
    """Every token uses every expert and sees every key, so no choice can flip."""
    folder = save_tiny_with_head(tmp_path, family, num_experts_per_tok=8)
    found = loaded(folder).hidden(TOKENS[:30])
    exact, rounded = (ReferenceHead(folder, dtype).hidden(TOKENS[:30]) for dtype in (torch.float32, torch.bfloat16))
    assert found.dtype == torch.bfloat16
    assert (found - exact).abs().max() <= 2 * (rounded - exact).abs().max()


def test_a_draft_leaves_recurrent_state_alone(saved):
    ours = loaded(saved("qwen4_exp_text"))
    hidden, ring = ours.hidden(TOKENS), ours.pool.layers[-1]
    ours.model.mtp.fill(ours.context(TOKENS[:PROMPT], 0), hidden[:PROMPT])
    filled = ring.clone()
    ours.draft(TOKENS[PROMPT], PROMPT, hidden[PROMPT])
    assert torch.equal(ring, filled)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen4_exp_text", "deepseek_v3"])
def test_a_captured_head_follows_its_inputs(saved, device, family):
    ours, results = loaded(saved(family), device), []
    head, hidden = ours.model.mtp, ours.hidden(TOKENS)
    head.fill(ours.context(TOKENS[:PROMPT], 0), hidden[:PROMPT])
    last, following = ours.context([0], PROMPT), ours.context([0], PROMPT + 1)
    residual = torch.ones(1, ours.model.residual_size, device=hidden.device)

    def work():
        head.fill(last, head.hidden(ours.kernels, residual))
        results.append(head.draft(following, head.hidden(ours.kernels, residual)))

    work()  # a GPU compiles its kernels here
    replay = ours.kernels.capture(work)
    for changed in (last.batch.ids, following.batch.ids):
        changed.fill_(9)
    residual.normal_()
    replay()
    work()
    first, replayed, eager = results
    assert all(map(torch.equal, replayed, eager)) and not torch.equal(first[0], eager[0])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_next", "qwen4_exp_text", "glm4_moe_lite"])
def test_the_triton_kernels_run_a_head_in_the_interpreter(saved, monkeypatch, family):
    ours = loaded(saved(family))
    hidden = ours.hidden(TOKENS[:PROMPT])
    ours.hidden, ours.kernels = lambda tokens: hidden, open_target("interpreter", monkeypatch)[0]
    monkeypatch.setattr("stoker.kernels.gpu.latent_attention._PROGRAMS", 2)
    monkeypatch.setattr("stoker.kernels.gpu.selection._PROGRAMS", 1)
    check_drafts(ours, saved(family))
