import pytest

from stoker.checkpoint.gguf.mmproj_file import find_mmproj_file

MODEL = "Qwen3.6-35B-A3B-UD-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        (MODEL, ["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf", "Qwen3.6-35B-A3B-Q8_0.gguf"], 1),
        (MODEL, ["mmproj-model-f16.gguf"], 0),
        (MODEL, ["mmproj-Qwen3.5-35B-A3B-f16.gguf", "Qwen3.6-35B-A3B.mmproj-Q8_0.gguf"], 1),
        (f"Q4_K_M/{MODEL}", ["mmproj-BF16.gguf"], 0),
        (MODEL, ["mmproj-Qwen3.5-35B-A3B-f16.gguf"], None),
        (MODEL, ["mmproj-F16.gguf", "Qwen3.5-35B-A3B-Q4_K_M.gguf"], None),  # it could be either model's
    ],
)
def test_only_a_tower_that_is_tied_to_the_model_is_found(tmp_path, model, others, expected):
    for path in (tmp_path / "models" / name for name in (model, *others)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    found = find_mmproj_file(tmp_path / "models" / model, None)
    assert (found and found.name) == (None if expected is None else others[expected])
