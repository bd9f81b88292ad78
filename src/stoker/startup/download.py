"""Downloads a model's weights, but only once their headers have shown that it will run and fit on this machine."""

import logging
from pathlib import Path

from stoker.checkpoint.hub import download, is_on_hub
from stoker.checkpoint.shard import Shard
from stoker.errors import StokerError
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.options import Options
from stoker.planning.advice import fitting_plan
from stoker.planning.describe import ModelDescription, describe
from stoker.planning.mtp import head_may_fail

log = logging.getLogger("stoker")


def describe_downloaded(name: str, options: Options, device: Device) -> ModelDescription:
    """Describes rank 0's share of the model, after downloading any weights that are still on the hub."""
    described = describe(name, options, device, shard := Shard(0, options.tp_size))
    if not described.needs_download:
        return described
    plan = fitting_plan(options, Machine.here(device, options.tp_size), described.sizes(options))
    if plan.has_mtp and (head := [Path(file.path) for file in described.mtp_files if is_on_hub(file.path)]):
        with head_may_fail(options):
            download(head)  # it is then found beside the model
    if tower := [Path(file.path) for file in described.tower_files if is_on_hub(file.path)]:
        try:
            download(tower)
        except StokerError as error:  # it can still serve text
            log.warning("The model will not see. %s", error)
    return describe(str(described.location.download()), options, device, shard)
