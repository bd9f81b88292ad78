"""Random checkpoints with an MTP head, which transformers builds, under each family's published names."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support.models.checkpoints import randomise, save_tiny
from tests.support.models.gguf_files import Contents, contents_of

_QWEN_NAMES = {
    "mtp_block": "mtp.layers.0",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "post_norm": "mtp.norm",
    "e_proj": "mtp.fc_embedding",
    "h_proj": "mtp.fc_hidden",
    "hyper_connection_mixer": "mtp.hyper_connection_mixer",
}
_GGUF_NAMES = {  # by a pattern of the published names
    r"(pre_fc_norm_embedding|\.enorm)\.": "enorm",
    r"(pre_fc_norm_hidden|\.hnorm)\.": "hnorm",
    r"(mtp\.fc|eh_proj)\.": "eh_proj",
    r"(mtp|shared_head)\.norm\.": "shared_head_norm",
    r"mtp\.hyper_connection_mixer\.hc_norm": "hc_head_norm",
    r"mtp\.hyper_connection_mixer\.\w+_down": "hc_head_down",
    r"mtp\.hyper_connection_mixer\.\w+_up": "hc_head_up",
}
_STACKED = "qwen3_5_moe", "qwen4_exp"  # as in `save_tiny`


def save_tiny_with_head(folder, family, **overrides):
    """Saves a checkpoint as `save_tiny` does, with a random head added to its file."""
    if family.startswith("qwen"):  # `MtpModel` copies the classes of the last layer
        overrides.setdefault("layer_types", ["linear_attention", "linear_attention", "full_attention"])
    save_tiny(folder, family, **overrides)
    head = MtpModel(declare_head(AutoModelForCausalLM.from_pretrained(folder)), 1).bfloat16()
    with torch.no_grad():
        for name, parameter in head.layers.named_parameters():
            randomise(name, parameter)
        for name, buffer in head.layers.named_buffers():
            if name.endswith("correction_bias"):
                buffer.normal_(0, 0.1)
    return add_head(folder, head)


def declare_head(model):
    """Adds what `MtpModel` needs to a model's config. Qwen's published configs do not have it."""
    config = model.config.get_text_config()
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    kinds = getattr(config, "layer_types", None) or ["full_attention"]
    config.mtp_layer_types = [next(kind for kind in kinds if kind != "linear_attention")]
    return model


def add_head(folder, head):
    """Adds the tensors of an `MtpModel` to the checkpoint in `folder`."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    names = _QWEN_NAMES
    if not config["model_type"].startswith("qwen"):
        layer = f"model.layers.{config['num_hidden_layers']}"
        names = {name: f"{layer}.{name}" for name in names} | {"mtp_block": layer}
        names["post_norm"] = f"{layer}.shared_head.norm"
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    for key, tensor in head.layers[0].state_dict().items():
        module, _, rest = key.partition(".")
        name = f"{names[module]}.{rest}"
        tensors |= {name: tensor} if config["model_type"] in _STACKED else _unstacked(name, tensor)
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def convert_with_head(folder):
    """Returns the contents of a GGUF file in which the head is the last block, as llama.cpp's converter writes it."""
    config, published = AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    block, tensors, nextn = config.num_hidden_layers, {}, {}
    if "mtp.fc_hidden.weight" in published:
        halves = [published.pop(f"mtp.fc_{half}.weight") for half in ("embedding", "hidden")]
        published["mtp.fc.weight"] = torch.cat(halves, 1)
    for name, tensor in published.items():
        if kind := next((kind for pattern, kind in _GGUF_NAMES.items() if re.search(pattern, name)), None):
            is_shifted = "norm" in kind and config.model_type.startswith("qwen")
            nextn[f"blk.{block}.nextn.{kind}.weight"] = tensor.float() + is_shifted
        else:
            tensors[name.replace("mtp.layers.0", f"model.layers.{block}")] = tensor
    config.num_hidden_layers += 1
    if getattr(config, "layer_types", None):
        config.layer_types = [*config.layer_types, config.layer_types[-1]]
    contents = contents_of(config, tensors)
    contents.values["{arch}.nextn_predict_layers"] = 1
    contents.tensors |= nextn
    return contents


def split_off_head(contents):
    """Returns the contents of two files: the model without its head, and the head alone."""
    block = contents.values["{arch}.block_count"] - 1
    head = {name: tensor for name, tensor in contents.tensors.items() if name.startswith(f"blk.{block}.")}
    values = contents.values | {"{arch}.block_count": block, "{arch}.nextn_predict_layers": 0}
    own = {name: tensor for name, tensor in contents.tensors.items() if name not in head}
    return Contents(contents.architecture, values, own), Contents(contents.architecture, contents.values, head)


def _unstacked(name, tensor):
    if not (stack := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name)):
        return {name: tensor}
    parts = stack[2].split("_")
    return {
        f"{stack[1]}.{expert}.{part}_proj.weight": matrix
        for expert, matrices in enumerate(tensor)
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True)
    }
