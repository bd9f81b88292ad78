"""The device that runs the dense layers, and the few things that we ask of its driver."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.hardware.cards import pci_folder
from stoker.hardware.driver import refuse_old_driver, refuse_unsupported_card
from stoker.hardware.gpu_memory import safely_free_bytes

_POLL_SECONDS = 1e-4


class Device:
    """A GPU, or the CPU standing in for one. On the CPU nothing is queued: work is done when its call returns."""

    def __init__(self, kind: str = "auto") -> None:
        found = torch.accelerator.current_accelerator(check_available=True)
        gpu = found.type if found and found.type in ("cuda", "xpu") else None
        if not gpu and kind in ("auto", "cuda"):
            refuse_old_driver()
        kind = (gpu or "cpu") if kind == "auto" else kind
        if kind not in ("cpu", gpu):
            raise StokerError(
                f"torch {torch.__version__} finds no {kind} device. Install its GPU build, or use --device cpu."
            )
        self.is_gpu = kind != "cpu"
        self.is_cuda = kind == "cuda"  # ROCm too
        self.torch = torch.device(f"{kind}:{torch.accelerator.current_device_index()}" if self.is_gpu else kind)
        self.name = torch.get_device_module(kind).get_device_name() if self.is_gpu else "CPU"
        if self.is_cuda:
            refuse_unsupported_card(self.name)
        self.renew_graph_pool()

    @property
    def vendor(self) -> str:
        if not self.is_cuda:
            return "intel" if self.is_gpu else "cpu"
        return "nvidia" if torch.version.hip is None else "amd"

    @property
    def is_laptop(self) -> bool:
        """Goes by the card's name. Before the RTX 30 series, not all of NVIDIA's laptop cards say so in theirs."""
        return "Laptop" in self.name or "Max-Q Design" in self.name

    @property
    def has_graphs(self) -> bool:
        return self.is_cuda or not self.is_gpu

    @property
    def has_clock(self) -> bool:
        """Whether kernels can read a clock on this device."""
        return self.vendor in ("cpu", "nvidia")

    @property
    def reaches_any_address(self) -> bool:
        """Whether a kernel can reach any address by an offset from a tensor.

        On AMD it cannot, since Triton assumes that offsets from a tensor under 2 GiB fit in 32 bits.
        """
        return self.vendor in ("cpu", "nvidia")

    @property
    def card(self) -> int:
        return self.torch.index or 0

    @property
    def cards(self) -> int:
        """The number of GPUs that this process can see."""
        return torch.accelerator.device_count() if self.is_gpu else 1

    def of_rank(self, rank: int, first_card: int) -> "Device":
        """Returns a rank's device, and makes it the calling thread's current one. Cards are dealt round-robin."""
        if self.is_gpu:
            torch.accelerator.set_device_index((first_card + rank) % self.cards)
        return Device(self.torch.type)

    def nodes_of_ranks(self, ranks: int) -> list[int]:
        """The NUMA node of each rank's card, or -1 where that is unknown."""
        if not self.is_cuda:
            return [-1] * ranks
        cards = (torch.cuda.get_device_properties((self.card + rank) % self.cards) for rank in range(ranks))
        files = (pci_folder(card) / "numa_node" for card in cards)
        return [int(file.read_text()) if file.exists() else -1 for file in files]

    def make_current(self) -> None:
        """Selects this device for the calling thread, which otherwise starts on the first GPU."""
        if self.is_gpu:
            torch.accelerator.set_device_index(self.torch.index)

    def free_bytes(self) -> int:
        """A GPU's free memory, after emptying torch's cache. For the host's, see `Machine`."""
        self.release_unused()
        runtime = torch.get_device_module(self.torch)
        return safely_free_bytes(self.vendor, runtime.get_device_properties(), runtime.mem_get_info()[0])

    def release_unused(self) -> None:
        """Returns the blocks that torch's allocator has cached to the driver."""
        if self.is_gpu:
            torch.accelerator.empty_cache()

    def release_matmul_workspace(self) -> None:
        """Frees the cuBLAS workspace that torch keeps after a matmul. It would split the activations' block."""
        if self.is_cuda:
            torch._C._cuda_clearCublasWorkspaces()

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.accelerator.synchronize()

    @property
    def is_capturing(self) -> bool:
        return self.is_cuda and torch.cuda.is_current_stream_capturing()

    def synchronize_unless_capturing(self) -> None:
        if not self.is_capturing:
            self.synchronize()

    def record_event(self, *, timed: bool = False) -> torch.Event | None:
        """Records an event on the current stream. Returns None on the CPU, where nothing is queued."""
        if not self.is_gpu:
            return None
        event = torch.Event(self.torch, enable_timing=timed)
        event.record(torch.accelerator.current_stream())
        return event

    def sleep_until(self, event: torch.Event | None) -> None:
        """Waits for an event without spinning on a core."""
        while event and not event.query():
            time.sleep(_POLL_SECONDS)

    def new_stream(self) -> Callable[[], None]:
        """Creates a stream, and returns a function that makes it the calling thread's current stream."""
        stream = torch.Stream(self.torch) if self.is_gpu else None

        def enter() -> None:
            self.make_current()
            if stream is not None:
                torch.accelerator.set_stream(stream)

        return enter

    def staged(self, host: Tensor) -> Tensor:
        """Returns `host` in pinned memory, from which the GPU can copy without blocking the caller."""
        return host.pin_memory() if self.is_gpu else host

    def upload(self, host: Tensor) -> Tensor:
        return self.staged(host).to(self.torch, non_blocking=True)

    def renew_graph_pool(self) -> None:
        """Call it once all graphs are gone, since torch cannot reuse their scratch memory then."""
        self._graph_pool = torch.cuda.graph_pool_handle() if self.is_cuda else None

    def capture(self, work: Callable[[], None], *, alone: bool = False) -> Callable[[], None]:
        """Captures the GPU work that `work` queues in a CUDA graph, and returns the function that replays it.

        Graphs share their scratch memory, and torch cannot reuse that once all of them are gone. So a graph that is
        soon dropped is captured `alone`.
        """
        graph, pool = torch.cuda.CUDAGraph(), None if alone else self._graph_pool
        with _collector_paused(), torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            work()
        return graph.replay


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Keeps Python's garbage collector from running during a capture.

    It might free an earlier engine's pinned memory. CUDA forbids that on a capturing thread, and fails the capture.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class SideStream:
    """Another stream on the device, for work that overlaps that on the current one. Without a GPU, it runs in turn."""

    def __init__(self, device: Device | None = None) -> None:
        self._stream = torch.Stream(device.torch, priority=-1) if device and device.is_gpu else None
        self.overlaps = self._stream is not None

    def record_event(self) -> torch.Event | None:
        return self._stream.record_event() if self._stream else None

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Switches to the side stream, which first waits for all that the current stream has queued so far."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.accelerator.current_stream())
        with self._stream:
            yield

    def wait_for(self, event: torch.Event | None) -> None:
        """Makes the current stream, not the host, wait for an event that was recorded inside `branch`."""
        if event is not None:
            torch.accelerator.current_stream().wait_event(event)

    def join(self) -> None:
        """Makes the current stream wait for all that the side stream has queued."""
        if self._stream is not None:
            torch.accelerator.current_stream().wait_stream(self._stream)
