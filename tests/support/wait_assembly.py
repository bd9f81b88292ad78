"""Prints as JSON the assembly of the mailbox's wait for each argument, such as sm_86 or gfx1201."""

import json
import sys

from stoker.hardware.device import Device
from stoker.kernels.gpu import ahead, launch, mailbox
from stoker.kernels.mailbox import Mailbox
from tests.support.compile_only import target_of


def assembly(architecture):
    ahead.aim_at(target_of(architecture))
    [wait] = launch.rehearse(lambda: mailbox.await_answer(Mailbox.allocate(Device("cpu"), 1, 1, 64, 1.0)))
    wait.function.device_caches.clear()  # they remember the last target
    return wait.compile().asm["ptx" if architecture.startswith("sm_") else "amdgcn"]


if __name__ == "__main__":
    print(json.dumps({architecture: assembly(architecture) for architecture in sys.argv[1:]}))
