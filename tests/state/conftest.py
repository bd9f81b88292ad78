import pytest

from tests.support.models.checkpoints import save_tiny

ALL_ROUTED = {
    "gpt_oss": {"num_local_experts": 2},
    "glm4_moe_lite": {"n_routed_experts": 2},
    "deepseek_v4": {"n_routed_experts": 2, "rope_scaling": None},
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Makes tiny models by family. Tokens use every expert, so no near-tie in a router hides a small error."""
    made = {}

    def make(family):
        if family not in made:
            experts = ALL_ROUTED.get(family, {"num_experts": 2})
            made[family] = save_tiny(tmp_path_factory.mktemp(family), family, max_position_embeddings=2048, **experts)
        return made[family]

    return make


@pytest.fixture(
    params=["qwen3_moe", "qwen3_next", "qwen3_5_moe", "gpt_oss", "glm4_moe_lite", "deepseek_v4", "qwen4_exp", "gemma4"]
)
def model(request, models):
    return models(request.param)


@pytest.fixture(params=["qwen3_next", "gpt_oss"])
def hybrid(request, models):
    return models(request.param)
