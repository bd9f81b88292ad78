"""The result of planning: what goes where. `planner.py` decides it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker.hardware.machine import UNLIMITED
from stoker.planning.budget import Budget
from stoker.state.offload.staging import STAGING_BYTES as OFFLOAD_STAGING_BYTES

CACHED_BACKENDS = ("offload", "hybrid")
TOWER_PART = "vision tower"  # the part of the GPU's budget that stays free for images, if they cannot borrow enough
_STAGING_BYTES = 32 << 20  # pinned memory for copying batches to the device and results back


@dataclass(frozen=True)
class Plan:
    backend: str
    expert_slots: int
    slot_classes: Mapping[int, int]  # the number of expert slots of each size in bytes
    num_tokens: int
    max_model_len: int
    max_step_tokens: int
    max_running_requests: int
    spare_rows: int  # state rows for snapshots; 0 if the model needs none, or they do not fit
    graph_sizes: tuple[int, ...]  # batch sizes of the decode graphs
    prompt_graph_sizes: tuple[int, ...]  # token counts of the prefill graphs
    cpu_threads: int
    arena_bytes: int  # the one allocation that holds the KV pool, the requests' state and the expert slots
    weight_bytes: int  # the weights that are loaded at start-up
    host_table_bytes: int  # the embedding table, if it stays in host memory
    gpu: Budget | None
    host: Budget
    kv_host_bytes: int = 0  # RAM for saved context
    spare_slots: int = 0  # extra expert slots that the cache borrows from the KV pool while contexts are short
    is_plain: bool = False  # the plain schedule, with no graphs and no mailbox (docs/hardware.md)
    ple_backend: str | None = None  # where the n-gram tables are, if the model has any
    ram_classes: Mapping[int, int] = field(default_factory=dict)  # like `slot_classes`, for RAM's cache over a disk
    has_mtp: bool = False  # the model's MTP head is loaded
    is_dense: bool = False  # the model has no experts
    most_pinned_bytes: int = UNLIMITED  # of this rank's experts

    @property
    def ram_slots(self) -> int:
        return sum(self.ram_classes.values())

    @property
    def max_batch_tokens(self) -> int:
        """The most tokens in any batch, a graph's padding included."""
        return max(self.max_step_tokens, self.max_running_requests, *self.graph_sizes, *self.prompt_graph_sizes)

    @property
    def rows(self) -> int:
        return self.max_running_requests + self.spare_rows

    @property
    def has_cache(self) -> bool:
        return self.backend in CACHED_BACKENDS

    @property
    def spare_pinned_bytes(self) -> int:
        """The memory that still has to be pinned after the weights have been."""
        return self.host.parts.get("mailbox", 0) + _STAGING_BYTES + OFFLOAD_STAGING_BYTES

    @property
    def sleeping_bytes(self) -> int:
        """How much is copied from the GPU to RAM when the engine sleeps. The expert cache is dropped instead."""
        if not self.gpu:
            return 0
        cache_bytes = self.gpu.parts["expert slots"] if self.has_cache else 0
        return self.gpu.parts["dense weights"] + self.arena_bytes - cache_bytes

    @property
    def budgets(self) -> list[Budget]:
        return [self.gpu, self.host] if self.gpu else [self.host]

    @property
    def fits(self) -> bool:
        return all(budget.fits for budget in self.budgets)
