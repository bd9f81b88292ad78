"""The program of a rank other than 0: `python -m stoker.startup.follower FOLDER RANK`."""

import logging
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from stoker.checkpoint.threads import keep_torch_to_one_thread
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.parallel.follower import Follower, exit_now
from stoker.parallel.offloading import FollowerTransfers
from stoker.parallel.rendezvous import share_folder_through_torchrun, torchrun_rank
from stoker.planning.describe import describe
from stoker.startup.load import LoadedRank, LoadSpec, load_rank, open_outer_store

log = logging.getLogger("stoker")


def follow_under_torchrun(options: Options) -> None:
    """torchrun runs the user's program on every rank. This returns only on rank 0, or without torchrun."""
    if rank := torchrun_rank(options.tp_size):
        follow(share_folder_through_torchrun(None), rank)


def follow(folder: Path, rank: int) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 finishes its requests first, and needs the others for that
        signal.signal(number, signal.SIG_IGN)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"Rank {rank}: %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.WARNING)
    try:
        follower = Follower(folder, rank)
    except OSError:  # rank 0 has gone, and has said why
        exit_now(1)
    try:
        _serve(follower, _load(follower, follower.load_spec))
    except Exception as error:
        follower.fail(error)


def _load(follower: Follower, spec: LoadSpec) -> LoadedRank:
    os.sched_setaffinity(0, spec.cpus[follower.shard.rank])
    device = Device(spec.options.device).of_rank(follower.shard.rank, spec.first_card)
    description = describe(spec.name, spec.options, device, follower.shard)
    return load_rank(spec, description, follower, open_outer_store(spec.options))


def _serve(follower: Follower, rank: LoadedRank) -> NoReturn:
    keep_torch_to_one_thread()
    device = rank.model_runner.device
    transfers = FollowerTransfers(rank.connector, device) if rank.connector else None

    def close() -> None:
        device.synchronize()
        for part in (transfers, rank.model_runner.backend.calibrated):
            if part:
                part.close()

    follower.serve(rank.runner, device, {"close": close, **(transfers.methods if transfers else {})})


if __name__ == "__main__":
    follow(Path(sys.argv[1]), int(sys.argv[2]))
