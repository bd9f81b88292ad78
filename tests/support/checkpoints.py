"""Random checkpoints, built and saved by transformers."""

import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
FAMILIES = {
    "granitemoe": {
        "num_local_experts": 8,
        "intermediate_size": 64,  # half the hidden size, as in the real one, so that shapes hide a transposition
        "attention_multiplier": 0.1,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "mixtral": {"num_local_experts": 8, "intermediate_size": 256},
    "olmoe": {"num_experts": 8, "intermediate_size": 96, "norm_topk_prob": False},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 128, "head_dim": 64, "norm_topk_prob": True},
}
QWEN3_30B = {  # the published shapes, but for the number of layers
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}


def tiny_config(family, **overrides):
    return AutoConfig.for_model(family, **COMMON | FAMILIES[family] | overrides)


def save_tiny(folder, family, device="cpu", **overrides):
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = AutoModelForCausalLM.from_config(tiny_config(family, **overrides), dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            else:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.2)
    model.save_pretrained(folder)
    return folder


def plain_nvfp4(weight):
    """ModelOpt's tensors, and the values that they stand for. For machines without that package."""
    grid = weight.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    groups = weight.unflatten(-1, (-1, 16))
    multiplier = weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(-1, keepdim=True) / (6 * multiplier)).to(torch.float8_e4m3fn)
    steps = scales.float() * multiplier
    magnitudes = torch.bucketize(groups.abs() / steps, (grid[1:] + grid[:-1]) / 2)
    codes = (magnitudes + 8 * (groups < 0)).flatten(-2).to(torch.uint8)
    tensors = {
        "weight": codes[..., ::2] | codes[..., 1::2] << 4,
        "weight_scale": scales[..., 0],
        "weight_scale_2": multiplier,
    }
    return tensors, (grid[magnitudes] * groups.sign() * steps).flatten(-2)


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, multiplier = NVFP4QTensor.quantize(weight, 16)
    values = packed.dequantize(torch.float32, scale=scales, double_scale=multiplier, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": multiplier}, values


def compressed_tensors_nvfp4(weight):
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme, rows = preset_name_to_scheme("NVFP4A16", ["Linear"]), weight.flatten(0, -2)
    divisor = (6 * 448 / rows.abs().max()).reshape(1)
    scales = (rows.unflatten(1, (-1, 16)).abs().amax(-1) * divisor / 6).to(torch.float8_e4m3fn).float()
    tensors = NVFP4PackedCompressor.compress(
        {"weight": rows, "weight_scale": scales, "weight_global_scale": divisor}, scheme
    )
    values = NVFP4PackedCompressor.decompress(dict(tensors), scheme)["weight"].float().view(weight.shape)
    return {
        key: each.unflatten(0, weight.shape[:-1]) if each.ndim > 1 else each for key, each in tensors.items()
    }, values


def quantise(folder, quantiser, skip=("embed_tokens", "gate.weight", "router", "k_proj"), device="cpu"):
    """Two copies of a checkpoint: one quantised, for us, and one with the values that it holds, for transformers."""
    packed, expanded = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if tensor.ndim == 1 or any(part in name for part in skip):
            packed[name] = expanded[name] = tensor
        else:
            tensors, values = quantiser(tensor.to(device).float())
            packed |= {name.removesuffix("weight") + key: each.contiguous().cpu() for key, each in tensors.items()}
            expanded[name] = values.cpu()
    for name, tensors in (("packed", packed), ("expanded", expanded)):
        (folder / name).mkdir()
        shutil.copy(folder / "config.json", folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    return folder / "packed", folder / "expanded"
