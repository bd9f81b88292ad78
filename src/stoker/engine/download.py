"""A model's weights are downloaded only once its headers have shown that it runs, and fits, on this machine."""

from stoker.engine.advice import Advisor
from stoker.engine.describe import Described, describe
from stoker.engine.options import Options
from stoker.engine.plan import make_plan
from stoker.engine.sizes import ModelSizes
from stoker.errors import StokerError
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine


def describe_downloaded(name: str, options: Options, device: Device) -> Described:
    described = describe(name, options, device)
    if described.to_download is None:
        return described
    machine, sizes = Machine.here(device), ModelSizes.of(described.model, described.weights)
    if not (plan := make_plan(options, machine, sizes)).fits:
        raise StokerError(Advisor(options, machine, sizes).refusal(plan))
    return describe(str(described.to_download.download()), options, device)
