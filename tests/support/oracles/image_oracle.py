"""transformers as the oracle for prompts with images. Its own template, processor and tower make the prompt."""

import functools
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests.support.models.seeing import image_processor
from tests.support.oracles import transformers_oracle


def prompt_and_pixels(model, messages, processor=None):
    """Returns the token ids, and the other inputs of the model's `forward`."""
    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    images = [part["image"] for part in parts if part["type"] == "image"]
    pixels = dict((processor or image_processor(config.model_type))(images, return_tensors="pt"))
    if config.model_type == "gemma4":
        counts = pixels.pop("num_soft_tokens_per_image")
        runs = ([config.boi_token_id, *[config.image_token_id] * int(count), config.eoi_token_id] for count in counts)
    else:
        runs = ([config.image_token_id] * int(grid.prod() // 4) for grid in pixels["image_grid_thw"])
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    return [each for id_ in ids for each in (next(runs) if id_ == config.image_token_id else [id_])], pixels


def assert_sees_as_transformers(model, messages, output, device="cpu", processor=None, times=2):
    """Checks an output as `assert_as_close_as_bf16` does."""
    prompt, pixels = prompt_and_pixels(model, messages, processor)
    assert output.prompt_tokens == len(prompt)

    def reference(model, dtype, device):
        loaded = _load(model, dtype, device)

        def forward(ids, **keywords):
            types = (ids == loaded.config.image_token_id).int()
            inputs = {name: tensor.to(device) for name, tensor in pixels.items()}
            return type(loaded).forward(loaded, ids, mm_token_type_ids=types, **inputs, **keywords)

        loaded.forward = forward
        return loaded

    with patch.object(transformers_oracle, "_reference", reference), torch.no_grad():
        transformers_oracle.assert_as_close_as_bf16(model, [prompt], [output], device, times)


@functools.lru_cache(maxsize=8)
def _load(model, dtype, device):
    return AutoModelForImageTextToText.from_pretrained(model, dtype=dtype).to(device)
