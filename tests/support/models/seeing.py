"""Tiny random models that can see, with their families' published chat templates, and pictures to show them."""

import base64
import io

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import AddedToken, pre_tokenizers
from transformers import AutoModelForImageTextToText, AutoTokenizer, GPT2Tokenizer

from stoker.hardware.device import Device
from stoker.vision.encoder import ImageEncoder
from tests.support.models.chat_models import EVERY_MODEL, published
from tests.support.models.checkpoints import randomise, tiny_config

_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_GEMMA_TOKENS = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
# With the published base, a small image would turn most frequencies too little for a wrong axis to show.
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 10.0, "partial_rotary_factor": 0.25}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 16}
_GEMMA_TOWER = _TOWER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 256,
    "standardize": True,
}


def image_processor(family):
    if family == "gemma4":
        return transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    size = {"shortest_edge": 64, "longest_edge": 2**14}
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size, image_mean=[0.5] * 3, image_std=[0.4] * 3)


def save_seeing_model(folder, family, context=2048, vocabulary=None, **overrides):
    """Its tokens are bytes, unless it borrows the `vocabulary` of another model."""
    is_gemma = family == "gemma4"
    _, template, (special, plain), end = EVERY_MODEL["gemma4" if is_gemma else "qwen-xml"]
    image_tokens = _GEMMA_TOKENS if is_gemma else _QWEN_TOKENS
    tokenizer = GPT2Tokenizer({byte: id_ for id_, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    tokenizer = AutoTokenizer.from_pretrained(vocabulary) if vocabulary else tokenizer
    added = [*special, *plain, *image_tokens.values()]
    tokenizer.add_tokens([AddedToken(each, special=each not in plain, normalized=False) for each in added])
    tokenizer.add_tokens([f"<unused{id_}>" for id_ in range(len(tokenizer), 288)])
    tokenizer.eos_token, tokenizer.chat_template = end, published(template)
    tokenizer.save_pretrained(folder)
    image_processor(family).save_pretrained(folder)

    overrides = ({"use_bidirectional_attention": "vision"} if is_gemma else {"rope_parameters": _QWEN_ROPE}) | overrides
    config = tiny_config(family, vocab_size=49200 if vocabulary else 288, max_position_embeddings=context, **overrides)
    fields = config.to_dict() | {key: tokenizer.convert_tokens_to_ids(token) for key, token in image_tokens.items()}
    config = type(config).from_dict(fields | {"vision_config": dict(_GEMMA_TOWER if is_gemma else _QWEN_TOWER)})
    torch.manual_seed(0)
    with torch.no_grad():
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
        for name, tensor in model.state_dict().items():
            if name.endswith("layer_scalar"):
                tensor.uniform_(0.4, 0.8)
            elif tensor.is_floating_point():
                randomise(name, tensor)
        model.lm_head.weight[config.image_token_id] = 0  # transformers would take that token in an answer for an image
    model.save_pretrained(folder, save_original_format=is_gemma)
    return folder


def run_towers_as_on_a_gpu(monkeypatch):
    """Call it before the engine starts. Without a GPU, the CPU then stands in for one, and lends its own memory."""
    monkeypatch.setattr(
        "stoker.startup.build.ImageEncoder",
        lambda tower, tokens, gpu: ImageEncoder(tower, tokens, gpu or Device("cpu")),
    )


def picture(width, height, seed=0):
    """Returns coloured blocks, so that scaling leaves neighbouring tokens different."""
    blocks = np.random.default_rng(seed).integers(256, size=(-(-height // 4), -(-width // 4), 3), dtype=np.uint8)
    return Image.fromarray(blocks.repeat(4, 0).repeat(4, 1)[:height, :width])


def file_of(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def data_url(image, media_type="image/png"):
    return f"data:{media_type};base64,{base64_of(image)}"


def user(*parts):
    """Returns a message in transformers' form, from texts and images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}
