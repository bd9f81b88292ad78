"""The layer shapes to tune: those of a model, from its config or headers, or one that is given by its sizes."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from stoker.checkpoint.locate import Location
from stoker.checkpoint.shard import Shard, SplitError
from stoker.errors import StokerError
from stoker.experts.trace import read_trace
from stoker.formats import FORMATS, ExpertLayout
from stoker.hardware.device import Device
from stoker.kernels.tables import Shape
from stoker.options import Options
from stoker.planning.describe import describe


def shapes_of(model: str, format_name: str | None = None) -> list[Shape]:
    """Returns the model's distinct expert shapes. Formats come from local weights if there are any, else the config."""
    folder = Location.find(model).folder
    has_weights = folder is not None and any(folder.glob("*.safetensors"))
    options = Options(random_weights=bool(format_name) or not has_weights, random_format=format_name)
    layers = describe(model, options, Device("cpu")).weights.without_mtp.expert_layers
    if not layers:
        raise StokerError(f"{model} is a dense model, and only the kernels of experts are tuned. It needs no tuning.")
    return list(dict.fromkeys(layer.shape for layer in layers))


def bare_shape(experts: int, top_k: int, hidden: int, width: int, format_name: str) -> Shape:
    fmt = FORMATS[format_name]
    if top_k > experts:
        raise StokerError(f"--top-k is {top_k}, but there are only {experts} experts.")
    for flag, size in (("--hidden", hidden), ("--width", width)):
        if size % fmt.col_multiple:
            raise StokerError(f"{flag} is {size}, but {format_name} needs a multiple of {fmt.col_multiple}.")
    return Shape(ExpertLayout(hidden, width, fmt, fmt, fmt), experts, top_k)


def rank_shapes(shapes: Iterable[Shape], ranks: int) -> list[Shape]:
    """Returns the shapes that tensor-parallel ranks run. A width that does not split evenly gives two."""
    try:
        shares = [(x, Shard(rank, ranks).experts(x.layout, x.experts, 0)) for x in shapes for rank in range(ranks)]
    except SplitError as error:
        raise StokerError(f"--tp-size {ranks} cannot split this layer: {error}.") from None
    return list(dict.fromkeys(share.of(whole) for whole, share in shares))


def routes_for(shape: Shape, path: Path) -> np.ndarray:
    trace = read_trace(path)
    if trace.experts.shape[2] != shape.top_k or trace.num_experts > shape.experts:
        raise StokerError(
            f"{path} routes to {trace.experts.shape[2]} of {trace.num_experts} experts, but the layer to {shape.top_k} "
            f"of {shape.experts}. Name a trace of this model."
        )
    return trace.experts
