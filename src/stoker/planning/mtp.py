"""Decides whether a model's MTP head is wanted, finds its tensors, and builds it. No matrix is read.

Unless the head is required, the planner may still leave it out.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stoker.checkpoint.config import Config
from stoker.checkpoint.dense_format import with_q8_0_dense
from stoker.checkpoint.file_version import FileVersion
from stoker.checkpoint.gguf.file import GgufFile
from stoker.checkpoint.gguf.mtp_file import find_mtp_file
from stoker.checkpoint.gguf.source import GgufSource
from stoker.checkpoint.locate import Location
from stoker.checkpoint.mtp import has_mtp, weights_for_mtp
from stoker.checkpoint.quantisation import Quantisation
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.checkpoint.source import TensorSource
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.layers.decoder import Decoder
from stoker.models import gguf_family_for, mtp_builder_for, renamer_for
from stoker.options import Options

log = logging.getLogger("stoker")


def requires_mtp(options: Options) -> bool:
    return options.speculate == "mtp" or (options.speculate == "auto" and options.draft_model is not None)


def wants_mtp(options: Options) -> bool:
    if requires_mtp(options):
        return True
    return options.speculate == "auto" and options.draft_tokens > 0 and not options.random_weights


@contextmanager
def head_may_fail(options: Options) -> Iterator[None]:
    """Turns an error in the block into a line in the log, unless the head is required."""
    try:
        yield
    except StokerError as error:
        if requires_mtp(options):
            raise
        log.info("The model's MTP head is left out, since it cannot be used: %s", error)


@dataclass(frozen=True)
class WithMtp:
    """A model with its head."""

    model: Decoder
    weights: Weights
    files: Sequence[FileVersion]  # those that hold the head, unless they are the model's


def with_mtp(
    location: Location, model_type: str, config: Config, model: Decoder, weights: Weights, options: Options
) -> WithMtp | None:
    """Returns None if the head is not wanted, or if it is optional and is missing or cannot be read."""
    if not wants_mtp(options):
        return None
    build = mtp_builder_for(model_type)
    with head_may_fail(options):
        if build and (found := _find_tensors(location, model_type, config, weights.source, options)):
            both = weights_for_mtp(weights, found[0])
            return WithMtp(model.with_mtp(build(config, both, model)), both, found[1])
    if not requires_mtp(options):
        return None
    if not build:
        raise StokerError(
            f"Stoker has no MTP head for {model_type} models. Leave out --speculate mtp and --draft-model."
        )
    raise StokerError("The model's files have no MTP head. Name one with --draft-model, or leave out --speculate mtp.")


def _find_tensors(
    location: Location, model_type: str, config: Config, source: TensorSource, options: Options
) -> tuple[TensorSource, Sequence[FileVersion]] | None:
    """Returns the source of the head's tensors, and its files unless they are the model's."""
    files: Sequence[FileVersion] = ()
    if has_mtp(source) and (options.random_weights or not options.draft_model):
        return source, files
    if options.random_weights:
        source = RandomSource(Quantisation(), options.random_format)
    elif options.draft_model:
        source, files = _open(Path(options.draft_model.strip()).expanduser(), model_type, config)
    elif location.is_gguf and (path := find_mtp_file(location.config, location.repo)):
        source, files = _open(path, model_type, config)
    else:
        return None
    return with_q8_0_dense(source) if options.dense_format == "q8_0" else source, files


def _open(path: Path, model_type: str, config: Config) -> tuple[TensorSource, Sequence[FileVersion]]:
    """Opens a head's own file. Its shapes are checked against the model's config as the head is built."""
    source: TensorSource
    if path.suffix.lower() == ".safetensors":
        source = SafetensorsSource(path.with_name("config.json"), [path], renamer_for(model_type, config))
        files = source.files
    else:
        file = GgufFile.open(path)
        own_type, family = gguf_family_for(file.metadata)
        if mtp_builder_for(own_type) is not mtp_builder_for(model_type):
            raise StokerError(f"{path} is of the {own_type} family, so it has no MTP head for this {model_type} model.")
        source, files = GgufSource(file, family, config), file.parts
    if not has_mtp(source):
        raise StokerError(f"{path} holds no MTP head. Stoker drafts only with the head that was trained with a model.")
    return source, files
