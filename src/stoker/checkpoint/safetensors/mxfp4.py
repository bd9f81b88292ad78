"""MXFP4. gpt-oss, DeepSeek-V4, compressed-tensors and ModelOpt store the same bytes under different names."""

from stoker.checkpoint.safetensors.fp8 import SCALE_KEYS
from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme
from stoker.formats.floating import MXFP4

_CODE_TYPES, _SCALE_TYPES = ("U8", "I8"), ("U8", "F8_E8M0")


def scheme(module: ModuleTensors) -> Scheme | None:
    codes = next((key for key in ("blocks", "weight_packed", "weight") if module.dtype(key) in _CODE_TYPES), None)
    scales = "scales" if codes == "blocks" else next((k for k in SCALE_KEYS if module.dtype(k) in _SCALE_TYPES), None)
    if codes is None or scales is None:
        return None
    rows, groups = module.rows, module.cols // 32
    arrays = (
        module.array(codes, _CODE_TYPES, (rows, groups, 16) if codes == "blocks" else (rows, groups * 16), "MXFP4"),
        module.array(scales, _SCALE_TYPES, (rows, groups), "MXFP4"),
    )
    return Scheme(MXFP4, arrays, lambda *planes: planes)
