import pytest
import torch

from stoker.formats import BF16, FORMATS, NVFP4, Activation, ExpertLayout
from stoker.formats.base import round_up
from stoker.formats.field import Kind
from stoker.formats.integer import int4
from stoker.formats.record import TANH_GELU
from stoker.kernels import reference
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ops import Routed, Slots
from stoker.tune.shapes import bare_shape
from stoker.tune.workload import Workload, random_experts
from tests.support.backends import assert_close, open_target, pack_random_expert, random_matrix, random_stack

ALL_FORMATS = FORMATS | {
    "gptq-act-order": int4(64, Kind.F16, zero_point=True, ordered=True),
    "int4-g16": int4(16, Kind.F32, zero_point=False),
}
EACH_FORMAT = pytest.mark.parametrize("fmt", ALL_FORMATS.values(), ids=ALL_FORMATS)
SOME_FORMATS = pytest.mark.parametrize("fmt", [BF16, NVFP4], ids=["bf16", "nvfp4"])


def tolerance(kernels, tokens):
    """Tensor cores take each weight rounded to BF16, and the CPU may do the same for many tokens."""
    return 1e-4 if tokens == 1 and not kernels.target.has_tiles else 3e-3


@EACH_FORMAT
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(1, 67, 1312), (7, 67, 352), (130, 20, 128)])
def test_linear_matches_reference(target, fmt, tokens, rows, cols):
    kernels, device = target
    cols = round_up(cols, fmt.col_multiple)
    matrix, x = random_matrix(fmt, rows, cols, device), torch.randn(tokens, cols).bfloat16().to(device)
    out = torch.full((tokens, rows), torch.nan, device=device)
    kernels.linear(x, matrix, out, None, 1.0, False)
    assert_close(out, reference.linear(x, matrix, None), tolerance(kernels, tokens))


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_target(request, monkeypatch):
    kernels, device = open_target(request.param, monkeypatch)
    return kernels, device.torch


@pytest.mark.parametrize("is_skinny", [True, False], ids=["tensor_cores", "gemv"])
@pytest.mark.parametrize(("gate", "up"), [("bf16", "bf16"), ("q6_k", "q8_0"), ("nvfp4", "nvfp4")])
def test_a_tokens_product_is_bitwise_the_same_among_up_to_eight(triton_target, monkeypatch, is_skinny, gate, up):
    """Cards without the skinny GEMM take the GEMV, which does not round the weights."""
    kernels, device = triton_target
    monkeypatch.setattr("stoker.kernels.gpu.tiles.has_skinny_gemm", lambda: is_skinny)
    rows, cols = (4100, 2304) if device.type == "cuda" else (20, 256)
    gate, up = (random_matrix(FORMATS[name], rows, cols, device) for name in (gate, up))
    x = torch.randn(8, cols).bfloat16().to(device)

    def products(tokens):
        out = torch.empty(len(x[tokens]), rows, device=device)
        kernels.linear(x[tokens], gate, out, None, 1.0, False)
        return torch.stack([out, kernels.gated(x[tokens], gate, up, None).float()])

    together = products(slice(8))
    assert_close(together[0], reference.linear(x, gate, None), 3e-3 if is_skinny else 1e-4)
    assert_close(together[1], reference.gated(x, gate, up, None), 5e-3)
    for tokens in (slice(7, 8), slice(1, 3), slice(2, 5)):
        assert torch.equal(products(tokens), together[:, tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf16", "q8_0", "q4_k", "nvfp4"])
@pytest.mark.parametrize(("rows", "cols"), [(4100, 2560), (2560, 6144), (640, 2560)])
def test_a_few_tokens_at_widths_that_are_no_power_of_two(name, rows, cols, monkeypatch):
    kernels, device = open_target("cuda", monkeypatch)
    matrix, x = random_matrix(FORMATS[name], rows, cols, device.torch), torch.randn(3, cols).bfloat16().to(device.torch)
    kernels.linear(x, matrix, out := torch.empty(3, rows, device=device.torch), None, 1.0, False)
    assert_close(out, reference.linear(x, matrix, None), 3e-3)
    assert_close(kernels.gated(x, matrix, matrix, None), reference.gated(x, matrix, matrix, None), 5e-3)


@EACH_FORMAT
def test_embeddings_may_be_of_any_format(target, fmt):
    kernels, device = target
    table = random_matrix(fmt, 50, round_up(736, fmt.col_multiple), device)
    ids = torch.tensor([49, 0, 33, 17], dtype=torch.int32, device=device)
    assert_close(kernels.embed(table, ids, 1.5), reference.embed(table, ids, 1.5), 1e-6)


@pytest.mark.parametrize(("gate", "up"), [("bf16", "bf16"), ("nvfp4", "nvfp4"), ("q4_k", "q8_0")])
@pytest.mark.parametrize(("tokens", "weighed"), [(1, True), (1, False), (9, True)])
def test_gated_matches_reference(target, gate, up, tokens, weighed):
    kernels, device = target
    gate, up = (random_matrix(FORMATS[name], 72, 256, device) for name in (gate, up))
    x = torch.randn(tokens, 256).bfloat16().to(device)
    logits = torch.randn(tokens, 5).to(device)[:, 3] if weighed else None
    assert_close(kernels.gated(x, gate, up, logits), reference.gated(x, gate, up, logits), 5e-3)


@pytest.mark.parametrize("tokens", [1, 5])
def test_linear_adds_to_its_own_columns_only(target, tokens):
    kernels, device = target
    matrix, x = random_matrix(BF16, 20, 37, device), torch.randn(tokens, 37).bfloat16().to(device)
    bias, out = torch.randn(20).to(device), torch.randn(tokens, 50).to(device)
    expected = out.clone()
    expected[:, 9:29] += 0.5 * reference.linear(x, matrix, bias)
    kernels.linear(x, matrix, out[:, 9:29], bias, 0.5, True)
    assert_close(out, expected, 1e-5)


def check_experts(kernels, device, layout, tokens, weight_on_input, experts=4, top_k=2):
    memory = torch.full((experts + 1, layout.record_bytes), 0xFF, dtype=torch.uint8)
    record_indices = torch.randperm(experts + 1)[:experts]
    for index in record_indices:
        pack_random_expert(layout, memory[index])
    slots = Slots(memory.flatten().to(device), (record_indices * layout.record_bytes).to(device))
    ids = torch.rand(tokens, experts).argsort(1)[:, :top_k].int().contiguous().to(device)
    groups = kernels.group_routes(ids, layout, experts)
    routes = torch.where(ids == ids[0, 0], -1, (ids + 1) % experts)  # slots differ from ids, and one expert has none
    x, weights = torch.randn(tokens, layout.hidden).bfloat16().to(device), torch.rand(tokens, top_k).to(device)
    routed = Routed(x, routes, weights, weight_on_input)
    out = torch.full((tokens, top_k, layout.hidden), torch.nan, dtype=torch.bfloat16, device=device)
    kernels.experts(routed, layout, slots, groups, out)
    assert out[routes < 0].isnan().all()
    assert_close(out[routes >= 0], reference.experts(routed, layout, slots)[routes >= 0], 6e-3)


@EACH_FORMAT
@pytest.mark.parametrize("tokens", [1, 20])
def test_experts_of_every_format(target, fmt, tokens):
    hidden, width = (round_up(size, fmt.col_multiple) for size in (96, 384))
    check_experts(*target, ExpertLayout(hidden, width, fmt, fmt, fmt), tokens, False, experts=2)


@pytest.mark.parametrize(("tokens", "weight_on_input"), [(2, False), (2, True), (20, False)])
def test_experts_with_biases_and_a_clamped_activation(target, tokens, weight_on_input):
    layout = ExpertLayout(96, 192, *[FORMATS["mxfp4"]] * 3, biased=True, activation=Activation(1.0, 1.702, 1.0))
    check_experts(*target, layout, tokens, weight_on_input)


@SOME_FORMATS
@pytest.mark.parametrize(("hidden", "width"), [(128, 256), (96, 160), (64, 192)])  # 2, 1 and 3 slices
@pytest.mark.parametrize(("tokens", "weight_on_input"), [(2, False), (3, True), (20, True), (210, False)])
def test_experts_match_reference(target, fmt, hidden, width, tokens, weight_on_input):
    check_experts(*target, ExpertLayout(hidden, width, fmt, fmt, fmt), tokens, weight_on_input)


@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize(
    "layout",
    [ExpertLayout(256, 64, FORMATS["iq2_s"], FORMATS["fp8"], NVFP4), ExpertLayout(40, 24, BF16, BF16, BF16)],
    ids=["mixed", "odd"],
)
def test_experts_of_mixed_formats_and_odd_sizes(target, layout, tokens):
    check_experts(*target, layout, tokens, False)


@pytest.mark.parametrize("fmt", [BF16, NVFP4, FORMATS["q5_1"]], ids=["bf16", "nvfp4", "q5_1"])
@pytest.mark.parametrize(("first", "end"), [(0, 1), (0, 2), (1, 3)])
def test_a_split_expert_reads_only_its_own_slices(target, fmt, first, end):
    kernels, device = target
    if not isinstance(kernels, CpuKernels):
        first = 0
    layout = ExpertLayout(64, 384, fmt, fmt, fmt, biased=True)
    memory = torch.zeros(2, layout.slices, layout.slice_bytes, dtype=torch.uint8)
    for record in memory:
        pack_random_expert(layout, record.view(-1))
    memory[1, :first] = memory[1, end:] = 0xFF
    slots = Slots(memory.flatten().to(device), torch.tensor([0, layout.record_bytes], device=device))
    routes, share = (
        torch.tensor(values, dtype=torch.int32, device=device) for values in ([[0, 1], [1, 0]], [1, first, end])
    )
    routed = Routed(torch.randn(2, 64).bfloat16().to(device), routes, torch.rand(2, 2).to(device), share=share)
    out = routed.x.new_empty(2, 2, 64)
    kernels.experts(routed, layout, slots, None, out)
    assert_close(out, reference.experts(routed, layout, slots), 4e-3)


@pytest.mark.gpu
@SOME_FORMATS
@pytest.mark.parametrize("tokens", [1, 40, 300, 1500])
def test_experts_at_real_shapes(fmt, tokens, monkeypatch):
    torch.manual_seed(0)
    kernels, device = open_target("cuda", monkeypatch)
    check_experts(kernels, device.torch, ExpertLayout(2048, 768, fmt, fmt, fmt), tokens, False, experts=16, top_k=4)


@pytest.mark.gpu
def test_expert_gemm_on_a_long_prompt_is_right_on_every_run(monkeypatch):
    """Without `await_dots`, one run in three has wrong rows on an H100."""
    (kernels, device), shape = open_target("cuda", monkeypatch), bare_shape(512, 10, 2560, 640, "nvfp4")
    slots = random_experts(shape, device)
    problem = Workload.make(shape, slots, 4096, 1, None)
    groups = kernels.group_routes(problem.routed.routes, shape.layout, shape.experts)
    for _ in range(100):
        problem.reset()
        kernels.experts(problem.routed, shape.layout, slots, groups, problem.out)
        assert problem.error() < problem.tolerance


@pytest.mark.parametrize(("name", "tokens", "dtype"), [("bf16", 1, torch.float16), ("fp8_block", 19, torch.bfloat16)])
def test_stacked_linear_matches_reference(target, name, tokens, dtype):
    kernels, device = target
    stack, x = random_stack(FORMATS[name], 3, 48, 128, device), torch.randn(tokens, 3, 144).bfloat16().to(device)
    wide = torch.zeros(tokens, 3, 64, dtype=dtype, device=device)
    kernels.stacked_linear(x[..., :128], stack, wide[..., :48])
    assert_close(wide[..., :48], reference.stacked_linear(x[..., :128], stack), 5e-3)
    assert not wide[..., 48:].any()


def test_gelu_matches_torch(target):
    kernels, device = target
    gate, up = (random_matrix(FORMATS["bf16"], 40, 64, device) for _ in range(2))
    x = 2 * torch.randn(3, 64).bfloat16().to(device)
    expected = torch.nn.functional.gelu(reference.linear(x, gate, None), approximate="tanh") * reference.linear(
        x, up, None
    )
    assert_close(kernels.gated(x, gate, up, None, TANH_GELU), expected, 2.5e-3)
