from dataclasses import replace

import pytest
import torch

from stoker.hardware.device import Device
from stoker.kernels import kernels_for, reference
from stoker.kernels.ops import DeltaRule, DeltaShape
from tests.support.backends import assert_close, make_batch

SMALL = DeltaShape(key_heads=2, value_heads=6, key_dim=32, value_dim=16, taps=4)
REAL = DeltaShape(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)
DECODE = [(0, 1), (1, 1), (77, 1), (-1, 1)]
MIXED = [(2, 1), (1, 2), (50, 19)]


def random_rule(shape, device):
    """Returns weights whose heads remember from thousands of tokens down to less than one."""
    filters, rates = torch.randn(shape.taps, shape.channels) / 2, torch.logspace(-4, 2, shape.value_heads)
    tensors = filters, rates, torch.randn(shape.value_heads), torch.randn(shape.value_dim)
    return DeltaRule(shape, *(tensor.to(device) for tensor in tensors), 1e-6)


def check(kernels, device, shape, sequences, projected=None, snapshot_tokens=(), padding=0):
    """Compares the op with its reference. Each of `snapshot_tokens` gets a state row after the sequences' rows."""
    rule, batch = random_rule(shape, device), make_batch(sequences, device, padding)
    rows = torch.where(batch.positions < 0, 0, len(sequences) - 1 - batch.rows)  # the engine gives padding row 0 too
    batch = replace(batch, rows=rows)
    projected = (torch.randn(len(rows), shape.projections) if projected is None else projected).to(device)
    for row, token in enumerate(snapshot_tokens, len(sequences)):
        batch.snapshot_rows[token] = row
    memory = torch.randn(len(sequences) + len(snapshot_tokens), shape.recurrent_floats + 64)
    for index, (first, _) in enumerate(sequences):  # what a sequence has not written may be anything
        own_state = memory[len(sequences) - 1 - index, : shape.recurrent_floats]
        if first >= 0:
            own_state[shape.state_floats + first * shape.channels if first else 0 :] = torch.nan
    memory, expected_memory = memory.to(device), memory.clone().to(device)

    tokens = len(rows) - padding
    projected[tokens:] = torch.nan
    out = kernels.delta_net(projected, batch, memory[:, :-64], rule)
    assert_close(out[:tokens], reference.delta_net(projected, batch, expected_memory[:, :-64], rule)[:tokens], 4e-3)
    states, rest = slice(shape.state_floats), slice(shape.state_floats, None)
    assert_close(
        *(tensor[:, states].reshape(len(memory), shape.value_heads, -1) for tensor in (memory, expected_memory)), 2e-3
    )
    assert torch.equal(memory[:, rest].nan_to_num(), expected_memory[:, rest].nan_to_num())


@pytest.mark.parametrize(
    ("shape", "sequences"),
    [
        (SMALL, DECODE),
        (SMALL, MIXED),
        (replace(SMALL, tiled=True, sigmoid_gate=True), [(9, 1), (0, 5)]),
        (DeltaShape(1, 2, 16, 64, 2), [(3, 1), (7, 70)]),
    ],
    ids=["decode", "mixed", "tiled", "two_chunks"],
)
def test_delta_net_matches_reference(target, shape, sequences):
    check(*target, shape, sequences)


def test_snapshots_hold_the_state_inside_a_prompt(target):
    """The first snapshot comes so early that most of its convolution tail is from the previous step."""
    check(*target, SMALL, [(9, 1), (127, 140), (50, 20)], snapshot_tokens=[1, 129, 154])


def test_delta_net_ignores_padding_after_a_prompt(target):
    """Both the prompt and the padding have state row 0."""
    check(*target, DeltaShape(1, 2, 16, 16, 4), [(50, 19)], padding=45)


def test_a_padding_sequence_of_several_tokens_touches_no_state(target):
    check(*target, DeltaShape(1, 2, 16, 16, 4), [(50, 4), (-1, 4)])


def test_drafts_leave_the_state_alone_until_the_accepted_ones_run_again(target):
    kernels, device = target
    shape, accepted = DeltaShape(1, 2, 16, 16, 4), (1, 2, 5)
    rule, batch = random_rule(shape, device), make_batch([(9, 5), (1, 5), (30, 5)], device, decode=True)
    projected, before = torch.randn(15, shape.projections).to(device), torch.randn(3, shape.recurrent_floats).to(device)
    state, advanced, expected = before.clone(), before.clone(), before.clone()
    out = kernels.delta_net(projected, replace(batch, has_drafts=True), state, rule)
    assert torch.equal(state, before) and torch.equal(out, kernels.delta_net(projected, batch, advanced, rule))

    kept = (torch.arange(5) < torch.tensor(accepted)[:, None]).flatten().to(device)
    kernels.delta_net(projected, replace(batch, positions=batch.positions.where(kept, -1)), state, rule)
    shorter = make_batch(list(zip((9, 1, 30), accepted, strict=True)), device, decode=True)
    kernels.delta_net(projected[kept], shorter, expected, rule)
    assert torch.equal(state, expected)


def test_delta_net_is_stable_on_a_repeated_token(target):
    """Equal keys, written in full, are the worst case for the chunked form's inverse."""
    shape = DeltaShape(1, 2, 128, 32, 4)
    projected = torch.randn(shape.projections) + 0.02 * torch.randn(70, shape.projections)
    projected[:, -4:-2] = 4
    check(*target, shape, [(0, 70)], projected)


@pytest.mark.gpu
@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("sequences", [DECODE, [(5, 1), (0, 1500), (700, 333), (1, 2)]], ids=["decode", "mixed"])
def test_delta_net_at_the_shape_of_qwen3_5(sequences, tiled):
    torch.manual_seed(0)
    device = Device("cuda")
    check(kernels_for(device, 1), device.torch, replace(REAL, tiled=tiled), sequences)


@pytest.mark.gpu
def test_snapshots_at_the_shape_of_qwen3_5():
    torch.manual_seed(0)
    device = Device("cuda")
    check(kernels_for(device, 1), device.torch, REAL, [(0, 700), (700, 333)], snapshot_tokens=[127, 639, 767])


@pytest.mark.gpu
def test_a_prompt_takes_the_scratch_that_the_plan_counts():
    device, tokens = Device("cuda"), 4096
    rule, batch = random_rule(REAL, device.torch), make_batch([(0, tokens)], device.torch)
    projected, slots = (
        torch.randn(size, device=device.torch) for size in ((tokens, REAL.projections), (1, REAL.recurrent_floats))
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kernels_for(device, 1).delta_net(projected, batch, slots, rule)
    assert torch.cuda.max_memory_allocated() - before == pytest.approx(tokens * REAL.scratch_bytes, rel=0.03)
