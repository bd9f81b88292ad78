"""Matrices that are not quantised."""

from stoker.checkpoint.safetensors.scheme import ModuleTensors, Scheme
from stoker.checkpoint.safetensors.table import FLOATS
from stoker.formats import FORMATS


def scheme(module: ModuleTensors) -> Scheme:
    shape = (module.cols, module.rows) if module.transposed else (module.rows, module.cols)
    array = module.array("weight", FLOATS, shape, transposed=module.transposed)
    fmt = FORMATS[module.entry("weight").dtype.lower()]
    return Scheme(fmt, (array,), lambda weights: (weights.mT if array.transposed else weights,))
