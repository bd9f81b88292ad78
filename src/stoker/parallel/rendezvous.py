"""How ranks find each other: in a folder that only their user can enter, where each connects to rank 0's socket."""

import os
import pickle
import threading
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from stoker.checkpoint.shard import WHOLE, Shard
from stoker.errors import StokerError
from stoker.hardware.collectives import NO_COLLECTIVES, Collectives
from stoker.hardware.device import Device

SOCKET = "socket"
HEARTBEAT_SECONDS = 1.0  # every follower tells rank 0 this often that it is alive, and how far it has got

_FOLDER_KEY = "stoker/folder"


class RankGroup(Protocol):
    """One rank's view of all ranks during start-up. They must all make the same calls in the same order."""

    @property
    def shard(self) -> Shard: ...

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, in the order of the ranks."""

    def connect_devices(self, device: Device) -> Collectives: ...


class SingleRank:
    shard = WHOLE

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def connect_devices(self, device: Device) -> Collectives:
        return NO_COLLECTIVES


class Channel:
    """A connection on which any thread may send and one thread receives.

    It pickles messages itself, because the connection's own pickler would move tensors to shared memory.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lock = threading.Lock()

    def send(self, *message: Any) -> None:
        data = pickle.dumps(message)
        with self._lock:
            self.connection.send_bytes(data)

    def receive(self) -> Any:
        return pickle.loads(self.connection.recv_bytes())


def torchrun_rank(ranks: int) -> int | None:
    """Returns this process's rank if torchrun has started the ranks, and otherwise None."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or ranks == 1 or os.environ["WORLD_SIZE"] == "1":
        return None
    if {os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]} != {str(ranks)}:
        raise StokerError(f"--tp-size {ranks} needs torchrun --nproc-per-node {ranks}, on one machine.")
    return int(os.environ["RANK"])


def share_folder_through_torchrun(folder: Path | None) -> Path:
    """Rank 0 passes its folder and the others pass None. Every rank gets the folder back."""
    store, _, _ = next(import_module("torch.distributed").rendezvous("env://"))
    key = f"{_FOLDER_KEY}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    if folder:
        store.set(key, os.fsencode(folder))
    return Path(os.fsdecode(store.get(key)))
