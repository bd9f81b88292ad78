"""Adds an MTP head to a model that has been described, if the options ask for one and the files have one.

Under `--speculate auto` the planner may still leave the head out.
"""

import logging

from stoker.checkpoint.config import Config
from stoker.checkpoint.mtp import has_mtp, weights_for_mtp
from stoker.checkpoint.weights import Weights
from stoker.errors import StokerError
from stoker.layers.decoder import Decoder
from stoker.models import mtp_builder_for
from stoker.options import Options

log = logging.getLogger("stoker")


def with_mtp(
    name: str, model_type: str, config: Config, model: Decoder, weights: Weights, options: Options
) -> tuple[Decoder, Weights]:
    is_required = options.speculate == "mtp"
    if not is_required and (options.speculate != "auto" or options.random_weights):
        return model, weights
    build, source = mtp_builder_for(model_type), weights.source
    if not build or not has_mtp(source):
        if is_required:
            raise StokerError(f"--speculate mtp needs an MTP head, and {name} has none. Use --speculate lookup.")
        return model, weights
    try:
        both = weights_for_mtp(weights, source)
        return model.with_mtp(build(config, both, model)), both
    except StokerError as error:
        if is_required:
            raise
        log.info("The model's MTP head is not used, since it cannot be read: %s", error)
        return model, weights
