"""transformers as the oracle for log-probabilities."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from stoker import Sampling


def reference_logprobs(model, sequences, dtype, device="cpu"):
    """For each sequence, [tokens - 1, vocabulary]: the distribution after each token but the last."""
    fields = PreTrainedConfig.get_config_dict(model)[0]
    family = fields["model_type"]
    known_as = {"config": AutoConfig.for_model(**fields | {"model_type": "deepseek_v3"})} if family == "kimi_k2" else {}
    maker = AutoModelForImageTextToText if family == "kimi_k25" else AutoModelForCausalLM
    model = maker.from_pretrained(model, dtype=dtype, **known_as).to(device)
    with torch.no_grad():
        logits = [model(torch.tensor([ids[:-1]], device=device)).logits[0] for ids in sequences]
    return [each.float().log_softmax(-1).cpu() for each in logits]


def assert_as_close_as_bf16(model, prompts, outputs, device="cpu", clip=10, times=2):
    """Our mean error from float32 is within `times` that of transformers' own BF16, over the reported tokens.

    Where two experts all but tie, rounding picks either, and in a tiny model that one token outweighs all the
    others. So each position's error counts for at most `clip` times BF16's median, on both sides. It returns BF16's.
    """
    sequences = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
    exact, rounded = (reference_logprobs(model, sequences, dtype, device) for dtype in (torch.float32, torch.bfloat16))
    errors = []
    for output, exact_rows, rounded_rows in zip(outputs, exact, rounded, strict=True):
        reported = output.prompt_logprobs + output.logprobs
        for entry, truth, bf16 in zip(
            reported, exact_rows[-len(reported) :], rounded_rows[-len(reported) :], strict=True
        ):
            tokens, logprobs = map(
                torch.tensor, zip(*(entry.top | {entry.token_id: entry.logprob}).items(), strict=True)
            )
            errors.append([(each - truth[tokens]).abs().mean() for each in (logprobs, bf16[tokens])])
    errors = torch.tensor(errors)
    ours, theirs = errors.clamp(max=clip * errors[:, 1].median()).mean(0).tolist()
    print(f"mean error: ours {ours:.4f}, transformers in BF16 {theirs:.4f}")
    assert ours <= times * theirs
    return theirs


def random_prompts(*lengths, vocab_size=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


def scored(max_tokens, **settings):
    return Sampling(
        **{"temperature": 0, "logprobs": 8, "prompt_logprobs": 8, "ignore_eos": True} | settings, max_tokens=max_tokens
    )
