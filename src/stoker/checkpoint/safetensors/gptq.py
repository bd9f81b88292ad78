"""GPTQ. Everything is transposed, and an int32 holds eight columns of one row."""

from torch import Tensor

from stoker.checkpoint.safetensors.awq import scales_and_zeros
from stoker.checkpoint.safetensors.int4 import UnpackedRows, int4_scheme, nibbles
from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme


def scheme(module: ModuleTensors) -> Scheme | None:
    settings = module.settings
    if "qweight" not in module.entries or str(settings.get("quant_method")).lower() != "gptq":
        return None
    for bits in (2, 3, 8):  # AutoRound and GPTQModel can give some modules another width than the config's `bits`
        if module.shape("qweight") == (module.cols * bits // 32, module.rows):
            raise module.entry("qweight").refusal(f"holds {bits}-bit integers, and we read 4-bit ones")
    codes = module.array("qweight", ["I32"], (module.cols // 8, module.rows), "4-bit GPTQ", transposed=True)
    group, arrays = scales_and_zeros(module, "4-bit GPTQ")
    # Version 1 of the format stores each zero point minus one.
    shift = 0 if str(settings.get("checkpoint_format") or settings.get("format")).lower() == "gptq_v2" else 1

    def to_rows(words: Tensor, scales: Tensor, zeros: Tensor) -> UnpackedRows:
        return words.mT, scales.mT, (nibbles(zeros) + shift).mT

    # Most files have a g_idx that changes nothing. Finding that out here would take a read for each matrix, so we trust
    # the config's desc_act, and loading checks it.
    index_key = "g_idx" if "g_idx" in module.entries or settings.get("desc_act") else None
    ordered = index_key is not None and bool(settings.get("desc_act", True))
    return int4_scheme(module, group, [codes, *arrays], to_rows, index_key, ordered)
