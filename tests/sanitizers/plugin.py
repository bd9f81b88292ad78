"""Puts a build of scripts/sanitize.sh in place of the installed extension."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location

_spec = spec_from_file_location("stoker.kernels._native", os.environ["STOKER_SANITIZED"])
assert _spec.name not in sys.modules, "the installed extension is loaded already"
native = sys.modules[_spec.name] = module_from_spec(_spec)
_spec.loader.exec_module(native)


def pytest_configure():
    """AddressSanitizer knows where a block of the heap ends, but not where a mapping does."""
    import torch

    from stoker.hardware import memory

    memory._map = lambda count: torch.zeros(count, dtype=torch.uint8).numpy()
