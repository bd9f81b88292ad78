"""transformers as the oracle for log-probabilities. Every position is bounded, and no error is clipped.

The truth is transformers in float32. The measure of rounding is how far transformers in BF16 is from that. Both repeat
the engine's choices of experts and keys if the engine was built inside `recording()`, as it must be if a choice
can flip.
"""

import functools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from stoker import Sampling
from stoker.output import Logprob
from tests.support.oracles.forcing import forced_forward, shortfall
from tests.support.oracles.recording import Run, run_of

_SMALL_BYTES = 32 << 20
_LEAST_POSITIONS = 32  # BF16's error is taken over at least this many, since over a short answer it is mostly chance


def reference_logprobs(model, sequences, dtype, device="cpu"):
    """Returns, for each sequence, the distribution after each token but the last, as [tokens - 1, vocabulary]."""
    reference = _reference(model, dtype, device)
    return [forced_forward(reference, ids[:-1], None)[0].float().log_softmax(-1).cpu() for ids in sequences]


def assert_as_close_as_bf16(model, prompts, outputs, device="cpu", times=2, largest_times=None):
    """Checks every reported position of these outputs, and every recorded choice that led to them.

    - No position's error is over `times` the largest that BF16 has, nor their mean over `times` BF16's mean.
      If `largest_times` is given, it replaces `times` in the bound on a single position.
    - No expert or key was chosen over one that scores higher by more than `times` BF16's largest error in those scores.
    """
    cases = list(_cases(prompts, outputs))
    exact, exact_choices = _evaluate(_reference(model, torch.float32, device), cases)
    rounded, rounded_choices = _evaluate(_reference(model, torch.bfloat16, device), cases)
    ours, theirs, labels = [], [], []
    for case, truth, bf16 in zip(cases, exact, rounded, strict=True):
        for position, entry in case.entries.items():
            ours.append(error_of(entry, truth[position - len(case.tokens)]))
            labels.append(f"position {position} of output {case.output}")
        theirs.append((bf16 - truth).gather(1, truth.topk(8).indices).abs().amax(1))
    ours, theirs = torch.stack(ours), torch.cat(theirs)
    print(
        f"{len(ours)} positions: largest error {ours.max():.4f} (BF16 {theirs.max():.4f}), "
        f"mean {ours.mean():.4f} (BF16 {theirs.mean():.4f})"
    )
    _assert_each_within(ours, (largest_times or times) * theirs.max(), labels)
    assert ours.mean() <= times * theirs.mean(), f"The mean error is {ours.mean():.4f}, and BF16's {theirs.mean():.4f}."
    _assert_choices_are_sound(model, exact_choices, rounded_choices, times)


def assert_within_rounding(first, second, limit):
    """Checks that two of Stoker's outputs for one prompt differ by at most `limit` at every shared position.

    Their models must have no choice that can flip. Their answers may diverge where two tokens tie.
    """
    differences = []
    for one, other in zip(
        first.prompt_logprobs + first.logprobs, second.prompt_logprobs + second.logprobs, strict=True
    ):
        ours, theirs = (torch.tensor([entry.logprob, *entry.top.values()]) for entry in (one, other))
        differences.append((ours - theirs).abs().max())
        if one.token_id != other.token_id:
            break
    print(f"{len(differences)} positions: largest difference {torch.stack(differences).max():.4f} (limit {limit})")
    _assert_each_within(torch.stack(differences), limit, [f"entry {at}" for at in range(len(differences))])


def error_of(entry, truth):
    """Returns the largest error in a `Logprob`. Top values are also compared by rank, so a missing token shows."""
    tokens, values = [entry.token_id, *entry.top], torch.tensor([entry.logprob, *entry.top.values()])
    return torch.cat([values - truth[tokens], values[1:] - truth.topk(len(entry.top)).values]).abs().max()


def _assert_each_within(errors, limit, labels):
    wrong = [f"{label} by {error:.4f}" for label, error in zip(labels, errors, strict=True) if not error <= limit]
    assert not wrong, f"{len(wrong)} of {len(labels)} positions are off by over {limit:.4f}: {', '.join(wrong[:8])}"


class _Case(NamedTuple):
    """One pass of the oracle. An output takes several if its request was preempted."""

    output: int
    run: Run | None
    tokens: list[int]
    entries: dict[int, Logprob]  # by position, up to that of the last token


def _cases(prompts, outputs):
    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        assert len(output.logprobs) == len(output.token_ids) and len(output.prompt_logprobs) in (0, len(prompt) - 1)
        tokens, reported = prompt + output.token_ids, output.prompt_logprobs + output.logprobs
        by_run = defaultdict(dict)
        for position, entry in enumerate(reported, len(tokens) - 1 - len(reported)):
            assert entry.token_id == tokens[position + 1]
            by_run[run_of(entry)][position] = entry
        for run, entries in by_run.items():
            yield _Case(index, run, tokens[: max(entries) + 1], entries)


def _evaluate(reference, cases):
    """Returns, for each case, the log-probabilities at its last positions and the scores of its forced choices."""
    logprobs, choices = [], []
    for case in cases:
        logits, forced = forced_forward(reference, case.tokens, case.run)
        positions = max(len(case.tokens) - min(case.entries), _LEAST_POSITIONS)
        logprobs.append(logits[-positions:].float().log_softmax(-1).cpu())
        choices.append(forced)
    return logprobs, choices


def _assert_choices_are_sound(model, exact, rounded, times):
    """Forcing would hide a wrong router or indexer, so a choice may differ from the oracle's own only in a near-tie."""
    config = _config(model).get_text_config()
    grouping = {"routes": (getattr(config, "n_group", 1), getattr(config, "topk_group", 1)), "selections": ()}
    shortfalls, roundings = defaultdict(list), defaultdict(list)
    for exact_choices, rounded_choices in zip(exact, rounded, strict=True):
        for (kind, layer), (scores, chosen) in exact_choices.items():
            shortfalls[kind, layer].append(shortfall(scores, chosen, *grouping[kind]))
            roundings[kind, layer].append((rounded_choices[kind, layer][0] - scores)[scores.isfinite()].abs())
    for (kind, layer), found in shortfalls.items():
        if (found := torch.cat(found)).any():
            rounding = torch.cat(roundings[kind, layer]).max()
            print(f"{kind} of layer {layer}: {found.count_nonzero()} flips, of {found.max():.4f} (BF16 {rounding:.4f})")
            assert found.max() <= times * rounding, (
                f"The {kind} of layer {layer} leave out a candidate that scores {found.max():.4f} above a chosen one. "
                f"BF16 moves a score by {rounding:.4f} at most."
            )


def _config(model):
    fields = PreTrainedConfig.get_config_dict(model)[0]
    if fields["model_type"] == "kimi_k2":
        return AutoConfig.for_model(**fields | {"model_type": "deepseek_v3"})
    return AutoConfig.from_pretrained(model)


def _reference(model, dtype, device):
    """Loads the model. The last few small models stay loaded until their files change."""
    files = [path.stat() for path in sorted(Path(model).glob("*")) if path.suffix in (".json", ".safetensors")]
    if files and sum(stat.st_size for stat in files) < _SMALL_BYTES:
        return _load_small(model, dtype, device, tuple(stat.st_mtime_ns for stat in files))
    return _load(model, dtype, device)


@functools.lru_cache(maxsize=16)
def _load_small(model, dtype, device, modified):
    return _load(model, dtype, device)


def _load(model, dtype, device):
    config = _config(model)
    maker = AutoModelForImageTextToText if config.model_type in ("idefics3", "kimi_k25") else AutoModelForCausalLM
    known_as = {"config": config} if config.model_type == "deepseek_v3" else {}
    return maker.from_pretrained(model, dtype=dtype, **known_as).to(device)


def random_prompts(*lengths, vocab_size=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


def scored(max_tokens, **settings):
    return Sampling(
        **{"temperature": 0, "logprobs": 8, "prompt_logprobs": 8, "ignore_eos": True} | settings, max_tokens=max_tokens
    )
