"""The machine that `stoker plan` is asked about: this one, with whatever the flags describe put in its place."""

from dataclasses import asdict, replace

from stoker.errors import StokerError
from stoker.hardware.device import Device
from stoker.hardware.machine import UNLIMITED, Gpu, Machine, asks_for_plain, with_threads_here
from stoker.options import Options
from stoker.planning.budget import CONTEXT_BYTES
from stoker.planning.machine_flags import MachineFlags

_OTHER_MACHINE_THREADS = 8
_OTHER_MACHINE_HOST_BYTES = 60 << 30  # what is free of 64 GiB


def asked_machines(options: Options, flags: MachineFlags) -> list[Machine]:
    """Returns each rank's machine. If both its GPU and its RAM are described, nothing is taken from this one."""
    ranks = options.tp_size
    if not is_other_gpu(options, flags):
        first = Device(options.device)
        machines = [Machine.here(first.of_rank(rank, first.card), ranks) for rank in range(ranks)]
        first.make_current()
    else:
        name, gpu = _other_gpu(options, flags)
        if options.host_memory or flags.specification.ram_gb_s:
            other = Machine(name, gpu, _OTHER_MACHINE_HOST_BYTES, _OTHER_MACHINE_THREADS, distrusted=asks_for_plain())
        else:
            other = with_threads_here(replace(Machine.here(Device("cpu")), name=name, gpu=gpu), ranks)
        machines = [other] * ranks
    given = {name: rate for name, rate in asdict(flags.specification).items() if rate}
    if not machines[0].gpu and given.keys() - {"ram_gb_s"}:
        raise StokerError(
            "The flags describe a GPU, but the plan has none. "
            + ("Leave out --device cpu." if options.device == "cpu" else "Give its size with --gpu-memory.")
        )
    return [
        replace(
            machine,
            host_bytes=UNLIMITED if options.host_memory else machine.host_bytes,
            held_bytes=0,  # the other ranks' processes do not exist yet
            pinnable_bytes=machine.pinnable_bytes if flags.pinnable_bytes is None else flags.pinnable_bytes,
            specification=replace(machine.specification, **given),
        )
        for machine in machines
    ]


def is_other_gpu(options: Options, flags: MachineFlags) -> bool:
    return options.device != "cpu" and (options.gpu_memory is not None or flags.card is not None)


def _other_gpu(options: Options, flags: MachineFlags) -> tuple[str, Gpu]:
    """An idle card. Of one that is named, --gpu-memory is the budget, as it would be at start-up."""
    has_graphs = options.device != "xpu"
    if card := flags.card_model:
        nbytes = card.gib << 30
        gpu = Gpu(nbytes, nbytes - CONTEXT_BYTES, has_graphs, card.reaches_any_address)
        return f"{card.name} of {card.gib} GiB", gpu
    nbytes = int(options.gpu_memory or 0)
    return f"A GPU of {nbytes / 2**30:g} GiB", Gpu(nbytes, UNLIMITED, has_graphs, options.device != "xpu")
