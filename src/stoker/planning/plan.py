"""What goes where, once `plan.py` has decided it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker.planning.budget import Budget
from stoker.state.offload.staging import STAGING_BYTES as OFFLOAD_STAGING_BYTES

CACHED_BACKENDS = ("offload", "hybrid")
_STAGING_BYTES = 32 << 20  # pinned, for batches and results on their way


@dataclass(frozen=True)
class Plan:
    backend: str
    expert_slots: int
    slot_classes: Mapping[int, int]
    num_tokens: int
    max_model_len: int
    max_step_tokens: int
    max_running_requests: int
    spare_rows: int  # 0 if the model needs no checkpoints, or there is no room for them
    graph_sizes: tuple[int, ...]  # in sequences
    prompt_graph_sizes: tuple[int, ...]  # in tokens
    cpu_threads: int
    arena_bytes: int
    weight_bytes: int  # that start-up loads
    host_table_bytes: int
    gpu: Budget | None
    host: Budget
    kv_host_bytes: int = 0
    spare_slots: int = 0  # more that the cache has in the KV pool, while contexts are short
    is_plain: bool = False
    ple_backend: str | None = None  # if the model has n-gram tables
    ram_classes: Mapping[int, int] = field(default_factory=dict)  # slots by size, if the experts stay on disk

    @property
    def ram_slots(self) -> int:
        return sum(self.ram_classes.values())

    @property
    def rows(self) -> int:
        return self.max_running_requests + self.spare_rows

    @property
    def has_cache(self) -> bool:
        return self.backend in CACHED_BACKENDS

    @property
    def spare_pinned_bytes(self) -> int:
        """What must still be pinned after the weights."""
        return self.host.parts.get("mailbox", 0) + _STAGING_BYTES + OFFLOAD_STAGING_BYTES

    @property
    def budgets(self) -> list[Budget]:
        return [self.gpu, self.host] if self.gpu else [self.host]

    @property
    def fits(self) -> bool:
        return all(budget.fits for budget in self.budgets)
