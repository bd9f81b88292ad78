"""Starts a private Ray instance, which sends no telemetry and listens only on this machine."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from tempfile import TemporaryDirectory
from types import ModuleType
from unittest.mock import patch

from stoker.errors import StokerError

_SETTINGS = {  # Ray reads some as it is imported, and its processes inherit them
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps it to loopback
    "RAY_memory_monitor_refresh_ms": "0",  # its monitor kills workers when RAM is 95% full, which a plan may intend
    "RAY_SERVE_SLOW_STARTUP_WARNING_S": "1800",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
    "RAY_DEDUP_LOGS": "0",  # Ray takes lines that differ only in their numbers for repeats
    "RAY_COLOR_PREFIX": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's controller warns of its own calls
}


def import_ray(flag: str, module: str = "ray") -> ModuleType:
    """Imports Ray with our settings. `flag` is the option that needs it, for the error if it is not installed."""
    os.environ.update(_SETTINGS)
    try:
        return import_module(module)
    except ModuleNotFoundError:
        message = f"{flag} needs Ray. Run `pip install '.[ray]'` in Stoker's clone, or leave {flag} out."
        raise StokerError(message) from None


@contextmanager
def local_ray(flag: str) -> Iterator[ModuleType]:
    ray, on_sigterm = import_ray(flag), signal.getsignal(signal.SIGTERM)
    # A full object store spills requests to disk, and Ray opens its own folders to every user.
    private = TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True)
    try:
        # Even with the dashboard and statistics off, Ray starts their process, which asks clouds' metadata addresses.
        with patch("ray._private.node.Node.start_api_server", lambda node, **_: setattr(node, "_webui_url", None)):
            ray.init(
                "local",
                num_cpus=1,
                include_dashboard=False,
                object_store_memory=1 << 28,
                object_spilling_directory=f"{private.name}/spilled",
                logging_level=logging.ERROR,
            )
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler exits with another status
        yield ray
    finally:
        ray.shutdown()
        private.cleanup()
