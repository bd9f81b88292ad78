"""Where ranks meet: a folder that only their user can enter, with a socket from each rank to rank 0."""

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
BEAT_SECONDS = 1.0  # every rank tells rank 0 this often that it is alive, and how far it has got

_FOLDER_KEY = "stoker/folder"


class Seat(Protocol):
    """A rank's place among the others while they start. All make the same calls in the same order."""

    @property
    def shard(self) -> Shard: ...

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value."""

    def join(self, device: Device) -> Collectives: ...


class Alone:
    shard = WHOLE

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def join(self, device: Device) -> Collectives:
        return NO_COLLECTIVES


class Line:
    """Any thread sends, and one receives. The connection's own pickler would put tensors in shared memory."""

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
    """This process's rank, if torchrun has started them all."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or ranks == 1 or os.environ["WORLD_SIZE"] == "1":
        return None
    if {os.environ["WORLD_SIZE"], os.environ["LOCAL_WORLD_SIZE"]} != {str(ranks)}:
        raise StokerError(f"--tp-size {ranks} needs torchrun --nproc-per-node {ranks}, on one machine.")
    return int(os.environ["RANK"])


def folder_through_torchrun(folder: Path | None) -> Path:
    """Rank 0 gives it."""
    store, _, _ = next(import_module("torch.distributed").rendezvous("env://"))
    key = f"{_FOLDER_KEY}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    if folder:
        store.set(key, os.fsencode(folder))
    return Path(os.fsdecode(store.get(key)))
