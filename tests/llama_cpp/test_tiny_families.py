"""llama.cpp reads the same files as we do, which catches mistakes that our test writer and our reader share."""

import itertools
import unicodedata

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import GPT2Tokenizer

from stoker import LLM
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.describe import describe
from tests.support.models.checkpoints import YARN, save_tiny
from tests.support.models.gguf_files import byte_level_vocabulary, convert
from tests.support.models.vocabularies import texts, trained_byte_level, trained_pieces
from tests.support.oracles.llama_cpp import NEAR_TIE
from tests.support.oracles.recording import recording, routes_of
from tests.support.oracles.transformers_oracle import error_of, scored

pytestmark = pytest.mark.slow

# llama.cpp does not apply Unicode normalisation.
TEXT = unicodedata.normalize("NFC", " ".join(texts()))
# llama.cpp needs rows of whole 256-weight blocks, and DeltaNet keys as long as their values.
SHAPE = {"hidden_size": 256, "num_experts_per_tok": 4, "max_position_embeddings": 131072}
HYBRID = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "linear_value_head_dim": 32}
HYBRID |= {"linear_num_value_heads": 8}
WIDE = {"moe_intermediate_size": 256, "intermediate_size": 256}
LATENT = WIDE | {"q_lora_rank": 256, "kv_lora_rank": 256, "v_head_dim": 64, "num_experts_per_tok": 3}
# This mscale is far from 1 and from a tenth of itself, so that misreading the key shows.
MAGNIFIED = {"rope_scaling": YARN | {"factor": 40.0, "mscale": 0.7, "mscale_all_dim": 0.7}}
# Each family's pre-tokenizer, sizes and types. The smallest types are slow to quantise, so each family has a few.
FAMILIES = {
    "olmoe": ("olmo", {"intermediate_size": 256, "num_key_value_heads": 4}, "Q4_0 Q2_K Q5_1 IQ2_XXS Q6_K"),
    "mixtral": (None, {}, "Q4_K Q8_0 IQ4_NL Q3_K Q5_0"),
    "qwen3_moe": ("qwen2", {"moe_intermediate_size": 256}, "Q5_K IQ2_XS Q4_1 IQ4_XS F16"),
    "qwen3_next": ("qwen2", HYBRID, "Q4_K Q6_K IQ3_XXS Q4_0 Q2_K Q8_0 BF16"),
    "qwen3_5_moe_text": ("qwen35", HYBRID, "IQ3_S Q4_K IQ2_S Q5_K Q8_0 IQ4_XS Q4_0"),
    "gpt_oss": ("gpt-4o", {"intermediate_size": 288, "head_dim": 64}, "MXFP4 Q5_0 Q8_0 IQ4_NL Q5_1"),
    "deepseek_v3": ("qwen2", LATENT | MAGNIFIED, "Q4_K Q5_0 Q6_K Q8_0 IQ4_NL"),
    "deepseek_v3 early": ("qwen2", LATENT, "Q5_K Q4_K Q8_0 Q3_K"),
    "glm4_moe_lite": ("qwen2", LATENT, "Q8_0 Q4_0 Q5_K IQ4_XS Q5_1"),
    "glm4_moe": ("qwen2", WIDE, "Q4_K Q6_K Q5_0 Q8_0 IQ4_XS"),
    "gemma4_text": (
        "qwen2",
        WIDE | {"top_k_experts": 4, "head_dim": 64, "global_head_dim": 128},
        "Q4_K Q5_1 Q8_0 Q6_K",
    ),
}

# Limits on the positions' mean error and on each one's, first for F32 and then for quantised files. Some families
# magnify rounding: a DeltaNet carries it on to later tokens, and attention is sharp under a large YaRN factor or, in
# Gemma, without scaling. For Gemma, transformers in BF16 is itself up to 0.8 from transformers in F32.
USUAL_LIMITS = (0.025, 0.1), (0.045, 0.18)
LIMITS = {
    "qwen3_next": ((0.035, 0.25), (0.07, 0.45)),
    "qwen3_5_moe_text": ((0.035, 0.25), (0.07, 0.45)),
    "deepseek_v3": ((0.03, 0.1), (0.07, 0.3)),
    "gemma4_text": ((0.07, 1.3), (0.1, 1.3)),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def original(family, tmp_path_factory):
    """The family's GGUF file in F32, except for one router."""
    folder, (pre, sizes, _) = tmp_path_factory.mktemp(family), FAMILIES[family]
    if pre:
        trained_byte_level(GPT2Tokenizer).save_pretrained(folder / "vocabulary")
    vocabulary = byte_level_vocabulary(folder / "vocabulary", pre) if pre else trained_pieces()[0]
    model_type, *variant = family.split()
    save_tiny(folder, model_type, vocab_size=len(vocabulary["tokenizer.ggml.tokens"]), **SHAPE | sizes)
    contents = convert(folder, **dict.fromkeys(variant, True))
    contents.values = {key: value for key, value in contents.values.items() if "tokenizer" not in key} | vocabulary
    if family == "qwen3_next":
        contents.fuse_gate_and_up()
    if family in ("qwen3_5_moe_text", "glm4_moe"):
        contents.add_drafting_block()
    if family == "gpt_oss":  # unlike the original, this llama.cpp always truncates
        contents.values["{arch}.rope.scaling.yarn_truncate"] = True
    router = "blk.1.ffn_gate_inp.weight"  # llama-quantize leaves routers alone, but not every publisher does
    contents.tensors[router] = gguf.quantize(contents.tensors[router].float().numpy(), Type.Q8_0)
    return contents.write(folder / "f32.gguf", lambda name: Type.Q8_0 if name == router else Type.F32)[0]


@pytest.fixture(scope="module")
def mixed(llama_cpp, family, original):
    """The same file quantised by llama.cpp, with the matrices cycling through the family's types."""
    types, path = FAMILIES[family][2].split(), original.with_name("mixed.gguf")
    matrices = [each.name for each in gguf.GGUFReader(original).tensors if len(each.shape) > 1]
    chosen = [f"^{name}={type_}" for name, type_ in zip(sorted(matrices), itertools.cycle(types)) if "blk" in name]
    options = ["--token-embedding-type", "Q4_0", "--output-tensor-type", "Q6_K"]
    options += ["--imatrix", llama_cpp.importance(original, TEXT[:5000])]
    options += [word for each in chosen if "blk.3" not in each for word in ("--tensor-type", each)]
    llama_cpp.quantise(original, path, "Q8_0", *options)
    assert {each.tensor_type.name for each in gguf.GGUFReader(path).tensors} >= set(types)
    return path


@recording()
def check(llama_cpp, path, mean_limit, limit):
    """Compares every token of some prompts and of their answers. llama.cpp is made to take our routes."""
    with LLM(path, device="cpu", max_model_len=512, max_step_tokens=64) as llm:
        prompts = [llm.tokenize(TEXT[start : start + 300])[:100] for start in range(0, 3000, 300)]
        outputs = llm.generate(prompts, scored(40))
    rests = [prompt[1:] + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
    theirs, shortfall = llama_cpp.logprobs(path, [prompt[:1] for prompt in prompts], rests, map(routes_of, outputs))
    ours = [entry for output in outputs for entry in output.prompt_logprobs + output.logprobs]
    errors = torch.stack([error_of(entry, row) for entry, row in zip(ours, theirs, strict=True)])
    print(f"mean {errors.mean():.4f}, largest {errors.max():.4f}; routes fall short by {shortfall:.4f}")
    assert errors.max() <= limit and errors.mean() <= mean_limit
    assert shortfall <= NEAR_TIE


def test_tokens_match_llama_cpp(llama_cpp, family, original):
    # Unlike gpt-oss's own tokenizer, this llama.cpp ends a word at a combining mark.
    text = "".join(each for each in TEXT if family != "gpt_oss" or unicodedata.category(each)[0] != "M")
    tokenizer = describe(str(original), Options(), Device("cpu")).tokenizer
    assert tokenizer.encode(text, len(text)) == llama_cpp.tokenize(original, text)


def test_logprobs_match_llama_cpp_in_float32(llama_cpp, family, original):
    """Only our own rounding differs here, so even a slightly wrong constant shows."""
    check(llama_cpp, original, *LIMITS.get(family, USUAL_LIMITS)[0])


def test_logprobs_match_llama_cpp_when_quantised(llama_cpp, family, mixed):
    """We round a matrix's inputs to BF16, and llama.cpp rounds them to 8 bits."""
    check(llama_cpp, mixed, *LIMITS.get(family, USUAL_LIMITS)[1])
