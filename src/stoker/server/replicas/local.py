"""`--replicas`: runs replicas on this machine, under a private Ray. The front runs in this process."""

import asyncio
import logging
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import FrameType

import psutil
import uvicorn
from ray import serve

from stoker.checkpoint.locate import Location
from stoker.errors import EngineError, StokerError
from stoker.hardware.cgroups import cgroup_free_bytes
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.local_ray import local_ray
from stoker.hardware.machine import UNLIMITED
from stoker.options import Options
from stoker.server.limits.descriptors import LimitedServer
from stoker.server.limits.unread import UnreadClosingServer
from stoker.server.listen import DRAIN_SECONDS
from stoker.server.replicas.application import engines, gpus_per_replica
from stoker.server.replicas.front import Front
from stoker.server.replicas.replica import ReplicaSettings

_RAY_BYTES = 2**30  # RAM for Ray's own processes
_NAME = "stoker"
# Stoker's message, or a traceback.
_FAILURE = re.compile(r"Error:\n(?:.*^stoker\.errors\.\w+: )?(.*)", re.MULTILINE | re.DOTALL)


@contextmanager
def replicated(settings: ReplicaSettings, count: int) -> Iterator[uvicorn.Server]:
    """Starts the replicas, and yields the front's server once all of them are ready."""
    options = _share(settings.options, count)
    application = engines(replace(settings, options=options), count)
    Location.find(settings.model)  # a wrong name should not wait for Ray
    with local_ray("--replicas") as ray:
        needed, found = count * gpus_per_replica(options), int(ray.cluster_resources().get("GPU", 0))
        if needed > found:
            raise StokerError(f"{count} replicas need {needed} GPUs, but there are {found}. Lower --replicas.")
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        # The controller would show a refusal as a traceback, and a replica logs its own troubles.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
        [handle] = serve.run_many([serve.RunTarget(application, _NAME, None)], wait_for_applications_running=False)
        _wait_until_ready()
        try:
            yield _Server(Front(handle, settings.access))
        finally:
            with suppress(TimeoutError):
                serve.delete(_NAME)  # which waits for the saves


class _Server(LimitedServer, UnreadClosingServer):
    def __init__(self, front: Front) -> None:
        limit = int(DRAIN_SECONDS) + 2  # for a client that does not read its error
        super().__init__(uvicorn.Config(front, lifespan="off", log_level="warning", timeout_graceful_shutdown=limit))
        self._front = front

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        loop, drains = asyncio.get_running_loop(), sig == signal.SIGTERM and not self.should_exit
        loop.call_soon_threadsafe(loop.call_later, DRAIN_SECONDS * drains, self._front.stopping.set)
        super().handle_exit(sig, frame)


def _wait_until_ready() -> None:
    """Raises at the first replica that fails to start. Serve would retry it for ever once another one runs."""
    while (status := serve.status().applications[_NAME]).status != "RUNNING":
        messages = "".join(deployment.message for deployment in status.deployments.values())
        if failure := _FAILURE.search(messages):
            raise EngineError(f"A replica could not start. {failure[1].strip()}")
        if status.status == "DEPLOY_FAILED":
            raise EngineError(f"The replicas could not start. {status.message} {messages}")
        time.sleep(0.1)


def _share(options: Options, count: int) -> Options:
    """Gives each replica its share of the cores and of the free memory, unless the flags set them."""
    is_gpu = Device(options.device).is_gpu
    free = min(psutil.virtual_memory().available, cgroup_free_bytes() or UNLIMITED) - _RAY_BYTES
    return replace(
        options,
        device=options.device if is_gpu else "cpu",
        moe_cpu_threads=options.moe_cpu_threads or max(1, default_threads(beside_gpu=is_gpu) // count),
        host_memory=options.host_memory or max(2**20, free // count),
    )
