"""A tiny model with an MTP head, trained together by transformers on a language that both can learn in seconds.

A token is a pair of digits. Each digit is the successor of the same digit some tokens earlier: two for the first, and
five for the second, for which the head must read its own KV. In training, the tokens that the head embeds get a random
first digit. So it learns to take that digit from the model's hidden states, and fails if those are shifted wrongly.
"""

import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support.models.checkpoints import tiny_config
from tests.support.models.heads import add_head, declare_head

LENGTH = 32
_BASE, _NEAR, _FAR = 4, 2, 5
_STEPS, _BATCH = 170, 16
_SHAPES = {
    "hidden_size": 64,
    "head_dim": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "n_routed_experts": 2,
    "moe_intermediate_size": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0},
}


def sentences(count, seed):
    """Returns [count, LENGTH] tokens. The first five of a sentence decide the rest."""
    first, second = torch.randint(_BASE, (2, count, LENGTH), generator=torch.Generator().manual_seed(seed))
    for digits, lag in (first, _NEAR), (second, _FAR):
        for position in range(_FAR, LENGTH):
            digits[:, position] = (digits[:, position - lag] + 1) % _BASE
    return first * _BASE + second


def save_trained(folder):
    """Trains the head as published heads are: token t + 1 goes with the hidden state of t, and there is no token 0."""
    torch.manual_seed(0)
    model = declare_head(AutoModelForCausalLM.from_config(tiny_config("glm4_moe", **_SHAPES)))
    head = MtpModel(model, 1)
    parameters = [*model.parameters(), *head.layers.parameters()]
    for matrix in (parameter for parameter in parameters if parameter.ndim > 1):  # `MtpModel` leaves experts unset
        torch.nn.init.normal_(matrix, 0, 0.05)
    optimiser = torch.optim.Adam(parameters, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 0.01, total_steps=_STEPS, pct_start=0.1, cycle_momentum=False
    )
    for step in range(_STEPS):
        tokens = sentences(_BATCH, step)
        blurred = tokens % _BASE + _BASE * torch.randint_like(tokens, _BASE)
        hidden, losses = model.model(tokens[:, :-1], use_cache=False).last_hidden_state, []
        for depth in range(3):  # the model, the head, and the head on its own output
            if depth:
                positions = torch.arange(depth, LENGTH - 1)[None]
                hidden = head.forward_layer(0, hidden[:, :-1], positions, None, input_ids=blurred[:, depth:-1])
            logits = model.lm_head(hidden[:, _FAR - 1 - depth :])
            losses.append(torch.nn.functional.cross_entropy(logits.mT, tokens[:, _FAR:]))
        optimiser.zero_grad()
        sum(losses).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimiser.step()
        schedule.step()
    model.bfloat16().save_pretrained(folder)
    return add_head(folder, head.bfloat16())
