import functools

import pytest
import torch

from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from tests.support.models.heads import save_tiny_with_head
from tests.support.oracles.forcing import shortfall
from tests.support.oracles.mtp_oracle import OneSequence, ReferenceHead
from tests.support.oracles.transformers_oracle import random_prompts

FAMILIES = ["qwen3_next", "qwen3_5_moe"]
PROMPT, DEPTH = 90, 4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_with_head(tmp_path_factory.mktemp(family), family))


def loaded(path, device="cpu", **options):
    return OneSequence(describe(str(path), Options(speculate="mtp", **options), Device(device)))


def check_drafts(ours, folder):
    """Fills the head in chunks and drafts a chain. transformers then reads the same tokens and hidden states."""
    [tokens] = random_prompts(PROMPT + DEPTH)
    hidden = ours.hidden(tokens[:PROMPT])
    hidden = torch.cat([torch.zeros_like(hidden[:1]), hidden])
    for start, end in (0, 50), (50, PROMPT - 1), (PROMPT - 1, PROMPT):
        ours.model.mtp.fill(ours.context(tokens[start:end], start), hidden[start:end])
    drafts = {}
    for position in range(PROMPT, PROMPT + DEPTH):
        drafts[position] = ours.draft(tokens[position], position, hidden[position])
        hidden = torch.cat([hidden, drafts[position].hidden[None]])

    choices = {position: draft.choices for position, draft in drafts.items()}
    (*exact, scores), (*rounded, _) = (
        ReferenceHead(folder, dtype).drafts(tokens, hidden[:-1], choices) for dtype in (torch.float32, torch.bfloat16)
    )
    for part, truth, bf16 in zip(("logits", "hidden"), exact, rounded, strict=True):
        found = torch.stack([getattr(draft, part) for draft in drafts.values()]).cpu()
        assert (found - truth[PROMPT:]).abs().max() <= 2 * (bf16 - truth)[PROMPT:].abs().max(), part
    groups = (4, 2) if folder.name.startswith("deepseek_v3") else ()
    assert shortfall(*scores["routes", 0], *groups).max() < 0.02
    if ("selections", 0) in scores:  # deeper drafts score an unfinished block without the drafts before them
        assert shortfall(*scores["selections", 0])[PROMPT] < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_each_head_matches_transformers(saved, device, family):
    check_drafts(loaded(saved(family), device), saved(family))
