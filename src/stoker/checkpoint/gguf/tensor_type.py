"""Lists GGUF's tensor types and the sizes of their blocks, whether or not we can run them."""

from enum import IntEnum

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


class NewerType(IntEnum):
    """The types that llama.cpp has added since the last release of the `gguf` package."""

    Q2_0 = 42
    F8_E4M3 = 43


TensorType = GGMLQuantizationType | NewerType

# For each type, the weights and the bytes in one block.
BLOCK_SIZES: dict[TensorType, tuple[int, int]] = {NewerType.Q2_0: (64, 18), NewerType.F8_E4M3: (1, 1)}
BLOCK_SIZES.update(GGML_QUANT_SIZES.items())

TYPES_BY_ID = {int(type_): type_ for type_ in BLOCK_SIZES}
TYPES_BY_NAME = {type_.name: type_ for type_ in BLOCK_SIZES}

_REMOVED = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
_REMOVED |= {36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}


def describe_unknown(type_id: int) -> str:
    """Says where a type that is not listed comes from, and what the user can do."""
    advice = "Pick a GGUF file of another quantisation, such as Q4_K_M"
    if type_id in _REMOVED:
        return f"the tensor type {_REMOVED[type_id]}, which llama.cpp has removed and Stoker does not read. {advice}."
    return (
        f"the tensor type {type_id}, which this version of Stoker does not know. Such files are made by a fork of "
        f"llama.cpp, such as ik_llama.cpp, or by a release that is newer than Stoker. {advice}, or upgrade Stoker."
    )
