import pytest
import torch

from stoker import StokerError
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.checkpoint.source import MatrixRef
from stoker.layers.moe import separate_experts, stacked_experts
from tests.support.models.loading import decoded, load_bank, load_dense
from tests.support.models.quantised import SCHEMES, compressed_tensors, fp8_block, gpt_oss_mxfp4, gptq, save

EACH_SCHEME = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
EXPERTS, HIDDEN, WIDTH = 3, 256, 384
TASK_SIZES = 1 << 23, 120_000, 15_000  # all experts at once, whole slices for most formats, and parts of a slice


def source_of(folder, tensors, settings=None):
    save(folder, tensors, {"quantization_config": settings})
    return SafetensorsSource(folder / "config.json", [folder / "model.safetensors"])


def written(write, module, *shape):
    tensors, values = write(torch.randn(shape) * (0.5 + torch.rand(())))
    return {f"{module}.{key}": each for key, each in tensors.items()}, values


def written_experts(scheme):
    refs, tensors, values = separate_experts("e", EXPERTS, HIDDEN, WIDTH), {}, []
    for ref in (ref for projection in zip(*refs, strict=True) for ref in projection):
        own, matrix = written(scheme.write, ref.module, ref.rows, ref.cols)
        tensors |= own
        values.append(matrix)
    return refs, tensors, [torch.stack(values[first : first + EXPERTS]) for first in range(0, len(values), EXPERTS)]


def assert_same(found, expected, rounding=0.0):
    torch.testing.assert_close(found, expected, rtol=rounding or 2**-22, atol=0)


@EACH_SCHEME
def test_dense_matrices_decode_as_their_library_decodes_them(tmp_path, set_task_bytes, scheme):
    (first, top), (second, bottom) = written(scheme.write, "a", 288, 256), written(scheme.write, "b", 256, 256)
    source = source_of(tmp_path, first | second, scheme.settings)
    for nbytes in (1 << 23, 5000):
        set_task_bytes(nbytes)
        fmt, found = load_dense(source, MatrixRef("a", 288, 256), MatrixRef("b", 256, 256))
        assert fmt.name == scheme.format_name
        assert_same(found, torch.cat([top, bottom]), scheme.rounding)


@EACH_SCHEME
def test_separate_experts_decode_as_their_library_decodes_them(tmp_path, set_task_bytes, scheme):
    refs, tensors, (gate, up, down) = written_experts(scheme)
    if groups := [each for name, each in tensors.items() if "down_proj" in name and name.endswith("g_idx")]:
        order = groups[0].argsort(stable=True)
        gate, up, down = gate[:, order], up[:, order], down[:, :, order]
    source = source_of(tmp_path, tensors, scheme.settings)
    for nbytes in TASK_SIZES:
        set_task_bytes(nbytes)
        assert_same(decoded(load_bank(source, refs)), [gate, up, down], scheme.rounding)


@pytest.mark.parametrize("name", ["bf16", "fp8_block", "modelopt_fp8", "modelopt_nvfp4", "ct_int4_zero", "awq"])
@pytest.mark.parametrize("alternating", [False, True])
def test_stacked_experts_decode_as_their_library_decodes_them(tmp_path, set_task_bytes, name, alternating):
    scheme, tensors, values = SCHEMES[name], {}, []
    for module, shape in (("in", (2 * WIDTH, HIDDEN)), ("out", (HIDDEN, WIDTH))):
        each, matrices = zip(*(written(scheme.write, module, *shape) for _ in range(EXPERTS)), strict=True)
        tensors |= {key: torch.stack([own[key] for own in each]) for key in each[0]}
        values.append(torch.stack(matrices))
    if name in ("bf16", "fp8_block"):  # as transformers names its stacks
        tensors = {key.replace(".weight", ""): each for key, each in tensors.items()}
    halves = (values[0][:, ::2], values[0][:, 1::2]) if alternating else values[0].chunk(2, 1)
    source = source_of(tmp_path, tensors, scheme.settings)
    for nbytes in TASK_SIZES:
        set_task_bytes(nbytes)
        bank = load_bank(source, stacked_experts("in", "out", EXPERTS, HIDDEN, WIDTH, alternating=alternating))
        assert_same(decoded(bank), [*halves, values[1]])


@pytest.mark.parametrize("quantised", [False, True], ids=["transposed_bf16", "mxfp4"])
def test_gpt_oss_experts_load_with_interleaved_rows_and_biases(tmp_path, set_task_bytes, device, quantised):
    tensors, values = {}, {}
    for module, rows in (("in", 384), ("out", 192)):  # down is square, as in the real model
        stack, tensors[f"{module}_bias"] = torch.randn(3, rows, 192).bfloat16(), torch.randn(3, rows).bfloat16()
        own, values[module] = gpt_oss_mxfp4(*stack.shape) if quantised else ({}, stack.float())
        tensors |= {f"{module}_{key}": each for key, each in own.items()} or {module: stack.mT}
    source = source_of(tmp_path, tensors)
    for nbytes in TASK_SIZES:
        set_task_bytes(nbytes)
        refs = stacked_experts("in", "out", 3, 192, 192, alternating=True, transposed=True)
        bank = load_bank(source, refs, biased=True, device=device)
        assert_same(decoded(bank), [values["in"][:, ::2], values["in"][:, 1::2], values["out"]])
        biases = tensors["in_bias"][2, ::2], tensors["in_bias"][2, 1::2], tensors["out_bias"][2]
        assert all(map(torch.equal, bank.layouts[0].biases(bank.record(0, 2).cpu()), biases))


def test_blocks_may_be_partial_on_both_edges(tmp_path):
    tensors, values = written(fp8_block, "a", 200, 192)
    assert_same(load_dense(source_of(tmp_path, tensors), MatrixRef("a", 200, 192))[1], values)


def test_the_last_group_may_be_partial(tmp_path):
    """The library decodes only whole groups, so columns are cut off afterwards."""
    tensors, values = written(lambda weight: gptq(weight, 128), "a", 32, 256)
    tensors |= {"a.qweight": tensors["a.qweight"][: 192 // 8], "a.g_idx": tensors["a.g_idx"][:192]}
    source = source_of(tmp_path, tensors, SCHEMES["gptq"].settings)
    assert_same(load_dense(source, MatrixRef("a", 32, 192))[1], values[:, :192])


def test_experts_of_one_format_may_be_stored_differently(tmp_path):
    refs, tensors, values = written_experts(SCHEMES["fp8_block_bf16"])
    tensors["e.1.up_proj.weight_scale"] = tensors.pop("e.1.up_proj.weight_scale_inv").float()
    assert_same(decoded(load_bank(source_of(tmp_path, tensors), refs)), values)


@pytest.mark.parametrize("name", ["bf16", "fp8_block", "modelopt_nvfp4", "gptq_ordered"])
def test_rows_are_put_in_the_order_asked_for(tmp_path, set_task_bytes, name):
    tensors, values = written(SCHEMES[name].write, "a", 384, 128)
    order = torch.arange(384).view(3, 2, 64).transpose(0, 1).flatten()
    set_task_bytes(7000)
    ref = MatrixRef("a", 384, 128, row_order=tuple(order.tolist()))
    assert_same(load_dense(source_of(tmp_path, tensors, SCHEMES[name].settings), ref)[1], values[order])


def test_an_order_that_mixes_blocks_of_scales_is_refused(tmp_path):
    tensors, _ = written(fp8_block, "a", 256, 128)
    order = tuple(torch.arange(256).view(2, 128).T.flatten().tolist())
    with pytest.raises(StokerError, match="a is fp8_block, whose rows"):
        load_dense(source_of(tmp_path, tensors), MatrixRef("a", 256, 128, row_order=order))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 8}, "8-bit GPTQ"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ in the gemv layout"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config"),
        ("fp8", "not an object"),
    ],
)
def test_unsupported_quantisation_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(StokerError, match=f"config.json.*{message}"):
        source_of(tmp_path, {"a.weight": torch.ones(1)}, settings)


def bytes_of(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "changes", "settings", "message"),
    [
        ("modelopt_nvfp4", {"pre_quant_scale": torch.ones(128)}, {}, "pre_quant_scale belongs to a format"),
        ("modelopt_nvfp4", {"svdquant_lora_a": torch.ones(8)}, {}, "svdquant_lora_a belongs to a format"),
        ("modelopt_nvfp4", {"weight_scale": bytes_of(64, 8)}, {}, "weight_scale is U8"),
        ("modelopt_nvfp4", {"weight_scale_2": torch.ones(2)}, {}, r"weight_scale_2 is \[2\]"),
        ("modelopt_mxfp4", {"weight": bytes_of(64, 96)}, {}, r"weight is \[64, 96\].*MXFP4"),
        ("modelopt_fp8", {"weight_scale": bytes_of(64, 4)}, {}, r"weight_scale is \[64, 4\].*blocks of 128 by 128"),
        ("modelopt_fp8", {"weight": torch.ones(64, 128, dtype=torch.int8)}, {}, "weight is I8"),
        ("modelopt_fp8", {"weight": torch.ones(64, 128).to(torch.float8_e5m2)}, {}, "weight is F8_E5M2"),
        ("fp8_block", {"weight_scale_inv": bytes_of(64, 4)}, {"weight_block_size": [1, 32]}, "blocks of 1 by 32"),
        ("bf16", {"weight_scale": torch.ones(1)}, {}, "weight_scale belongs to a format"),
        ("awq", {}, {"quant_method": None}, "qweight belongs to a format"),
        ("awq", {}, {"quant_method": "gptq"}, r"qweight is \[128, 8\].*4-bit GPTQ"),
        ("gptq", {"scales": torch.ones(16, 64)}, {}, "scales is .* fits no groups"),
        ("gptq_ordered", {}, {"desc_act": False}, "g_idx reorders columns"),
        ("gptq_ordered", {"g_idx": torch.arange(128).int() % 3}, {}, "g_idx does not put 32 columns in each group"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(tmp_path, name, changes, settings, message):
    tensors, _ = written(SCHEMES[name].write, "a", 64, 128)
    tensors |= {f"a.{key}": each for key, each in changes.items()}
    with pytest.raises(StokerError, match=rf"model\.safetensors: a\..*{message}"):
        load_dense(source_of(tmp_path, tensors, SCHEMES[name].settings | settings), MatrixRef("a", 64, 128))


def test_int8_is_refused_by_name(tmp_path):
    arguments = {"num_bits": 8, "strategy": "channel"}
    tensors, _ = written(lambda each: compressed_tensors(each, "PackedQuantizationCompressor", **arguments), "a", 8, 64)
    source = source_of(tmp_path, tensors, {"config_groups": {"group_0": {"weights": arguments}}})
    with pytest.raises(StokerError, match=r"a\.weight_packed holds 8-bit integers"):
        source.format_of(MatrixRef("a", 8, 64))


@pytest.mark.parametrize(
    ("change", "message"),
    [(torch.flipud, r"e\.1\.gate_proj and e\.1\.up_proj order"), (torch.zeros_like, r"e\.1\.up_proj\.g_idx does not")],
)
def test_the_expert_with_a_bad_column_order_is_named(tmp_path, change, message):
    refs, tensors, _ = written_experts(SCHEMES["gptq_ordered"])
    tensors["e.1.up_proj.g_idx"] = change(tensors["e.1.up_proj.g_idx"])
    with pytest.raises(StokerError, match=message):
        load_bank(source_of(tmp_path, tensors, SCHEMES["gptq_ordered"].settings), refs)


def test_a_stack_cut_inside_a_block_is_refused(tmp_path):
    tensors, _ = written(fp8_block, "in", 48, 256)
    source = source_of(tmp_path, {name: each[None] for name, each in tensors.items()})
    with pytest.raises(StokerError, match=r"in\.weight cannot be cut at row 24"):
        source.format_of(stacked_experts("in", "out", 1, 256, 24)[0][1])
