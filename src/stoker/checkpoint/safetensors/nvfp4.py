"""NVFP4. ModelOpt's global scale multiplies the weights, while that of compressed-tensors divides them."""

from torch import Tensor

from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme
from stoker.formats import NVFP4, Planes


def scheme(module: ModuleTensors) -> Scheme | None:
    divides = "weight_global_scale" in module.entries
    if not divides and "weight_scale_2" not in module.entries:
        return None
    arrays = (
        module.array("weight_packed" if divides else "weight", ["U8"], (module.rows, module.cols // 2), "NVFP4"),
        module.array("weight_scale", ["F8_E4M3"], (module.rows, module.cols // 16), "NVFP4"),
        module.scalar("weight_global_scale" if divides else "weight_scale_2"),
    )

    def to_planes(codes: Tensor, scales: Tensor, overall: Tensor) -> Planes:
        multiplier = 1 / overall.float() if divides else overall.float()
        return codes, scales, multiplier.expand(-1, *NVFP4.planes[-1].shape(codes.shape[1], 1))

    return Scheme(NVFP4, arrays, to_planes)
