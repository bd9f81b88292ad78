import pytest

from tests.support.checkpoints import save_tiny


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """One of each profile, by family. Tokens use every expert, so no near-tie in a router hides a small error."""
    made = {}

    def make(family):
        if family not in made:
            experts = {"num_local_experts" if family == "gpt_oss" else "num_experts": 2}
            made[family] = save_tiny(tmp_path_factory.mktemp(family), family, max_position_embeddings=2048, **experts)
        return made[family]

    return make


@pytest.fixture(params=["qwen3_moe", "qwen3_next", "qwen3_5_moe", "gpt_oss"])
def model(request, models):
    return models(request.param)


@pytest.fixture(params=["qwen3_next", "gpt_oss"])
def hybrid(request, models):
    return models(request.param)
