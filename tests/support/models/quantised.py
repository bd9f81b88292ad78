"""Each safetensors quantisation scheme, written and decoded by the library that defines it, imported on first use.

A writer takes a float32 matrix. It returns its tensors, by the last part of their names, and their dequantised values.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.support.models.checkpoints import compressed_tensors_nvfp4, modelopt_nvfp4

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Scheme:
    write: Callable
    format_name: str
    settings: dict = field(default_factory=dict)
    rounding: float = 0.0  # the relative error of the library's decoder, if it does not compute in float32


def plain(weight, dtype):
    return {"weight": weight.to(dtype)}, weight.to(dtype).float()


def _transformers_values(codes, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def fp8_block(weight, dtype=torch.float32, key="weight_scale_inv"):
    """Quantises in blocks of 128 by 128. transformers rejects partial blocks, so it decodes a padded matrix."""
    rows, cols = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -cols % 128, 0, -rows % 128))
    blocks = padded.view(len(padded) // 128, 128, -1, 128)
    scales = blocks.abs().amax((1, 3)) / 200
    scales = (scales * (1 + 3 * torch.rand(scales.shape))).to(dtype)
    codes = (blocks / scales.float()[:, None, :, None]).view(padded.shape).to(E4M3)
    return {"weight": codes[:rows, :cols], key: scales}, _transformers_values(codes, scales)[:rows, :cols]


def modelopt_fp8(weight, **granularity):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scales = FP8QTensor.quantize(weight, **granularity)
    values = packed.dequantize(torch.float32, scale=scales, block_sizes=granularity.get("block_sizes"))
    stored = scales[:, None, :, None] if "block_sizes" in granularity else scales.squeeze()
    return {"weight": packed._quantized_data[: len(weight), : weight.shape[1]], "weight_scale": stored}, values


def modelopt_mxfp4(weight):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    packed, scales = MXFP4QTensor.quantize(weight, 32)
    values = packed.dequantize(torch.float32, scale=scales, block_sizes={-1: 32})
    return {"weight": packed._quantized_data, "weight_scale": scales.view(len(weight), -1)}, values


def ds_fp4(weight):
    tensors, _ = modelopt_mxfp4(weight)
    codes, scales = tensors["weight"].view(torch.int8), tensors["weight_scale"].view(torch.float8_e8m0fnu)
    return {"weight": codes, "scale": scales}, _transformers_values(codes, scales)


def gpt_oss_mxfp4(experts, rows, cols):
    """Returns a random stack of MXFP4 experts, and its dequantised values."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (experts, rows, cols // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT


def compressed_tensors(weight, compressor, scale_dtype=torch.float32, **arguments):
    from compressed_tensors import compressors
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    (rows, cols), strategy = weight.shape, arguments["strategy"]
    shape = {"tensor": (1,), "channel": (rows, 1), "block": (-(-rows // 128), -(-cols // 128))}.get(strategy)
    shape = shape or (rows, cols // arguments["group_size"])
    scales = weight.abs().max() / (400 if arguments["num_bits"] == 8 else 12) * (1 + torch.rand(shape))
    state = {"weight": weight, "weight_scale": scales.to(scale_dtype)}
    if compressor == "MXFP4PackedCompressor":
        state["weight_scale"] = scales.log2().round().exp2()
    if not arguments.get("symmetric", True):
        state["weight_zero_point"] = torch.randint(-3, 3, shape, dtype=torch.int8)
    tensors = getattr(compressors, compressor).compress(state, scheme)
    return tensors, getattr(compressors, compressor).decompress(dict(tensors), scheme)["weight"].float()


def _shuffled(words, values, group):
    """Shuffles columns, alike for all matrices of one width. Returns words of [rows, cols / 8], values and g_idx."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    columns = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(0))
    codes = unpack_from_int32(words.contiguous(), 4, values.shape)
    return pack_to_int32(codes[:, columns], 4), values[:, columns], (columns // group).int()


def compressed_tensors_ordered(weight):
    """Adds g_idx by hand, since the library no longer writes it."""
    tensors, values = _CT_INT4(weight, strategy="group", group_size=32)
    tensors["weight_packed"], values, tensors["weight_g_idx"] = _shuffled(tensors["weight_packed"], values, 32)
    return tensors, values


def _grid(weight, group):
    """Returns a linear layer, and random scales and zero points of [rows, groups]."""
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight.data = weight
    shape = len(weight), 1 if group == -1 else -(-weight.shape[1] // group)
    return linear, (weight.abs().max() / 12 * (1 + torch.rand(shape))).half().float(), torch.randint(5, 11, shape)


def awq(weight, group):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    linear, scales, zeros = _grid(weight, group)
    layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T, device="cpu")
    return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group).T


def gptq(weight, group, version=1, act_order=False):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    rows, cols = weight.shape
    layer = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear(4, group, cols, rows, False)
    linear, scales, zeros = _grid(weight, group)
    zeros[0, 0] = 16 if version == 1 else 0  # a zero point that only this version can store
    layer.device = "cpu"
    layer.pack(linear, scales, zeros, device="cpu")
    tensors = dict(layer.state_dict()) | {"g_idx": torch.arange(cols).int() // layer.group_size}
    layer.scales = layer.scales.float()
    values = layer(torch.eye(cols)).T
    if act_order:
        words, values, tensors["g_idx"] = _shuffled(layer.qweight.T, values, group)
        tensors["qweight"] = words.T
    if act_order and rows == cols:  # the only shape at which the library can follow g_idx
        layer.qweight, layer.g_idx = tensors["qweight"], tensors["g_idx"]
        values = layer(torch.eye(cols)).T
    return tensors, values


def _gptq(format_name, group, version=1, act_order=False):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": act_order}
    settings |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    return Scheme(partial(gptq, group=group, version=version, act_order=act_order), format_name, settings)


def auto_round(weight, packing):
    """Packs with the class that AutoRound's exporter picks for this `packing_format`."""
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing

    if "awq" in packing:
        return awq(weight, 64)
    layer = dynamic_import_quant_linear_for_packing(packing, 4, 64, False)(4, 64, *weight.shape[::-1], False)
    layer.device = "cpu"
    layer.pack(*_grid(weight, 64), device="cpu")
    tensors, layer.scales = dict(layer.state_dict()), layer.scales.float()
    if "g_idx" in tensors:  # it changes nothing, and the library can follow it only in a square matrix
        del layer.g_idx
    return tensors, layer(torch.eye(weight.shape[1])).T


def _auto_round(packing):
    settings = {
        "quant_method": "auto-round",
        "packing_format": packing,
        "bits": 4,
        "group_size": 64,
        "data_type": "int",
    }
    settings["extra_config"] = {"lm_head": {"bits": 4}, ".*mlp\\.gate$": {"bits": 16}}
    return Scheme(partial(auto_round, packing=packing), "int4_g64_f16_zp", settings)


_CT_FP8 = partial(compressed_tensors, compressor="FloatQuantizationCompressor", num_bits=8, type="float")
_CT_INT4 = partial(compressed_tensors, compressor="PackedQuantizationCompressor", num_bits=4)
_CT_MXFP4 = partial(compressed_tensors, compressor="MXFP4PackedCompressor", num_bits=4, type="float")
_BF16 = 2**-7

SCHEMES = {
    "bf16": Scheme(partial(plain, dtype=torch.bfloat16), "bf16"),
    "f16": Scheme(partial(plain, dtype=torch.float16), "f16"),
    "f32": Scheme(partial(plain, dtype=torch.float32), "f32"),
    "fp8_block": Scheme(fp8_block, "fp8_block", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "fp8_block_bf16": Scheme(partial(fp8_block, dtype=torch.bfloat16), "fp8_block"),
    "fp8_block_e8m0": Scheme(partial(fp8_block, dtype=torch.float8_e8m0fnu, key="scale"), "fp8_block"),
    "modelopt_fp8": Scheme(modelopt_fp8, "fp8"),
    "modelopt_fp8_channel": Scheme(partial(modelopt_fp8, axis=0), "fp8"),
    "modelopt_fp8_block": Scheme(partial(modelopt_fp8, block_sizes={-1: 128, -2: 128}), "fp8_block"),
    "modelopt_nvfp4": Scheme(modelopt_nvfp4, "nvfp4", {"quant_method": "modelopt"}),
    "modelopt_mxfp4": Scheme(modelopt_mxfp4, "mxfp4"),
    "ds_fp4": Scheme(ds_fp4, "mxfp4"),
    "ct_fp8": Scheme(partial(_CT_FP8, strategy="tensor"), "fp8"),
    "ct_fp8_channel": Scheme(partial(_CT_FP8, strategy="channel"), "fp8"),
    "ct_fp8_block": Scheme(partial(_CT_FP8, strategy="block", block_structure=[128, 128]), "fp8_block"),
    "ct_nvfp4": Scheme(compressed_tensors_nvfp4, "nvfp4", rounding=_BF16),
    "ct_mxfp4": Scheme(partial(_CT_MXFP4, strategy="group", group_size=32), "mxfp4"),
    "ct_int4": Scheme(
        partial(_CT_INT4, strategy="group", group_size=32, scale_dtype=torch.bfloat16), "int4_g32_bf16", rounding=_BF16
    ),
    "ct_int4_zero": Scheme(partial(_CT_INT4, strategy="group", group_size=64, symmetric=False), "int4_g64_f32_zp"),
    "ct_int4_channel": Scheme(partial(_CT_INT4, strategy="channel", symmetric=False), "int4_g128_f32_zp"),
    "ct_int4_ordered": Scheme(compressed_tensors_ordered, "int4_g32_f32_ordered"),
    "awq": Scheme(partial(awq, group=64), "int4_g64_f16_zp", {"quant_method": "awq", "version": "GEMM"}),
    "gptq": _gptq("int4_g128_f16_zp", 128),
    "gptq_channel": _gptq("int4_g128_f16_zp", -1),
    "gptq_v2": _gptq("int4_g32_f16_zp", 32, version=2),
    "gptq_ordered": _gptq("int4_g32_f16_zp_ordered", 32, act_order=True),
    "auto_round_gptq": _auto_round("auto_round:auto_gptq"),
    "auto_round_gptqmodel": _auto_round("auto_round:gptqmodel"),
    "auto_round_awq": _auto_round("auto_round:auto_awq"),
}


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    contiguous = {name: each.detach().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    return folder


def quantise_model(model, folder, scheme):
    """Writes two copies of a checkpoint: one in the scheme, and its dequantised values for transformers."""
    packed, expanded = {}, {}
    for name, tensor in load_file(model / "model.safetensors").items():
        if "_proj.weight" in name or "lm_head" in name:
            tensors, expanded[name] = scheme.write(tensor.float())
            packed |= {name.removesuffix("weight") + key: each for key, each in tensors.items()}
        else:
            packed[name] = expanded[name] = tensor
    config = json.loads((model / "config.json").read_text())
    settings = {"quantization_config": scheme.settings} if scheme.settings else {}
    return save(folder / "packed", packed, config | settings), save(folder / "expanded", expanded, config)
