import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from stoker import LLM
from tests.support.models.checkpoints import save_tiny
from tests.support.models.gguf_files import convert
from tests.support.models.quantised import SCHEMES, quantise_model
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tokens use every expert, so no near-tie in a router can turn rounding into a different answer."""
    shape = {"num_hidden_layers": 2, "num_experts": 2, "moe_intermediate_size": 256}
    return save_tiny(tmp_path_factory.mktemp("model"), "qwen3_moe", **shape)


def check(ours, expanded, device="cpu"):
    """Compares every backend with transformers, with a cache so small that every step misses."""
    prompts = random_prompts(40, 5)
    for backend in ("resident", "offload", "hybrid", "cpu"):
        with LLM(ours, device=device, moe_backend=backend, moe_cache_size=3, max_running_requests=2) as llm:
            assert_as_close_as_bf16(expanded, prompts, llm.generate(prompts, scored(6)))


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_each_scheme_matches_transformers_on_its_dequantised_weights(model, tmp_path, scheme):
    check(*quantise_model(model, tmp_path, scheme))


def test_a_gguf_of_mixed_types_matches_transformers_on_its_dequantised_weights(tmp_path, device):
    types = {"gate_proj": Type.Q4_0, "up_proj": Type.Q5_1, "down_proj": Type.MXFP4, "embed": Type.Q4_1, "k_": Type.Q5_0}
    in_file = dict(zip(("gate_exps", "up_exps", "down_exps", "token_embd", "attn_k"), types.values(), strict=True))
    types, in_file = {"layers.1.": Type.Q8_0} | types, {"blk.1.": Type.Q8_0} | in_file  # so records have two sizes

    def type_of(name, table):
        return next((type_ for part, type_ in table.items() if part in name), Type.Q8_0)

    [path] = convert(save_tiny(tmp_path, "olmoe", num_experts=2)).write(
        tmp_path / "m.gguf", lambda n: type_of(n, in_file)
    )
    tensors = {name: each.float() for name, each in load_file(tmp_path / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and "mlp.gate." not in name:
            type_ = type_of(name, types)
            tensor.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), type_), type_)))
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    check(path, tmp_path, device)
