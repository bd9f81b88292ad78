"""Makes Ctrl-Z wait until the GPU has finished the steps that are queued.

Such a step waits in a kernel for the CPU's experts. A stopped process would leave that kernel spinning, and the driver
of a card with a display would kill it, and with it the engine.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker.errors import EngineError


@contextmanager
def suspending_between_steps(while_gpu_idles: Callable[[Callable[[], None]], None]) -> Iterator[None]:
    """`while_gpu_idles` is that of `stoker.llm`, bound to the model. Call this on the main thread."""
    is_pending = threading.Lock()

    def suspend() -> None:
        try:
            while_gpu_idles(_stop_process)
        except EngineError:  # the engine has ended, so no step is left
            _stop_process()
        finally:
            is_pending.release()

    def on_ctrl_z(*_: object) -> None:
        if is_pending.acquire(blocking=False):  # on a thread, since the interrupted code may hold the engine's lock
            threading.Thread(target=suspend, name="stoker-suspend", daemon=True).start()

    usual = signal.signal(signal.SIGTSTP, on_ctrl_z)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, usual)


def _stop_process() -> None:
    """Returns once the process has been continued. A signal to the calling thread takes effect before it goes on."""
    signal.raise_signal(signal.SIGSTOP)
