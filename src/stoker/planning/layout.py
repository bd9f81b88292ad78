"""Adds up the memory for one choice of backend, expert slots and KV pool. `planner.py` makes the choice."""

from stoker.hardware.machine import UNLIMITED, Gpu, Machine, process_bytes
from stoker.kernels.placement import MAX_SLOTS
from stoker.options import Options
from stoker.planning import ram_cache
from stoker.planning.budget import COLLECTIVE_BYTES, DRIVER_BYTES, GRAPH_LAYER_BYTES, gpu_budget, host_budget
from stoker.planning.plan import CACHED_BACKENDS, TOWER_PART, Plan
from stoker.planning.sizes import ModelSizes
from stoker.planning.speculation import QUERY_LENS
from stoker.state.layout import pages_for
from stoker.state.lending import block_pages, lendable_blocks
from stoker.state.offload.staging import STAGING_BYTES as OFFLOAD_STAGING_BYTES

DEFAULT_REQUESTS = 8
# The default number of running requests is lowered until their fixed state takes at most this share of the device's
# memory, because a single user gains more from cached experts.
_STATE_SHARE = 1 / 32
_PROMPT_GRAPH_SIZES = (256, 128, 64, 32, 16)  # longer prompts compute for long enough to hide the kernel launches
_SPARE_ROWS = 2  # state rows that are left for snapshots even when the batch is full


def lay_out(
    options: Options,
    machine: Machine,
    sizes: ModelSizes,
    on_disk: bool,
    step_tokens: int,
    backend: str,
    slots: int,
    tokens: int,
) -> Plan:
    """Returns the plan with `slots` expert slots and a KV pool of `tokens` tokens, whether or not it fits."""
    requests = _running_requests(options, machine, sizes)
    graph_sizes = _graph_sizes(options, machine, requests)
    prompt_sizes = _prompt_graph_sizes(machine, step_tokens) if graph_sizes else ()
    spare_rows = _SPARE_ROWS * (sizes.state.needs_snapshots and sizes.keeps_snapshots)
    state_bytes = sizes.state.fixed_bytes(requests + spare_rows, step_tokens)
    kv_bytes = pages_for(tokens) * sizes.state.page_bytes
    slots_bytes = sizes.cache_bytes(slots)
    on_device = {
        "dense weights": sizes.dense_bytes,
        "KV pool": kv_bytes,
        "working memory": sizes.working_bytes(step_tokens + max(prompt_sizes, default=0), requests),
    }
    on_host = {"embedding table": sizes.table_bytes} if sizes.table_bytes else {}
    if sizes.ngram_bytes:
        on_host["n-gram table"] = sizes.ngram_bytes
    if state_bytes:
        on_device["request state"] = state_bytes
    if slots:
        on_device["expert slots"] = slots_bytes
    if machine.gpu:
        cache_bytes = slots_bytes if backend in CACHED_BACKENDS else 0
        if reserved := _tower_reserve(machine.gpu, sizes, min(step_tokens, tokens or step_tokens), cache_bytes):
            on_device[TOWER_PART] = reserved
    if machine.gpu and options.tp_size > 1:
        on_device["collectives"] = COLLECTIVE_BYTES
    threads = max(1, (options.moe_cpu_threads or machine.cpu_threads) // options.tp_size)
    posted_tokens, kv_host_bytes = max((step_tokens, *graph_sizes)), int(options.kv_host_memory or 0) // options.tp_size
    if on_disk := on_disk and backend != "resident":
        on_host |= ram_cache.host_parts(sizes, posted_tokens * (backend != "offload"), threads)
    elif backend != "resident":
        on_host["expert bank"] = sizes.expert_bytes
        if backend == "hybrid" or (backend == "cpu" and machine.gpu):
            on_host["mailbox"] = sizes.mailbox_bytes(posted_tokens)
    if asks_for_saved_context(options):
        on_host["saved context"] = kv_host_bytes + OFFLOAD_STAGING_BYTES
    on_host["process"] = process_bytes(beside_gpu=machine.gpu is not None)
    driver_bytes = DRIVER_BYTES + GRAPH_LAYER_BYTES * sizes.arithmetic.layers * _graphs(
        options, graph_sizes, prompt_sizes
    )
    return Plan(
        backend=backend,
        expert_slots=slots,
        slot_classes=sizes.slot_classes(slots),
        num_tokens=tokens,
        max_model_len=options.max_model_len or min(sizes.max_positions, tokens),
        max_step_tokens=min(step_tokens, tokens),
        max_running_requests=requests,
        spare_rows=spare_rows,
        graph_sizes=graph_sizes,
        prompt_graph_sizes=tuple(size for size in prompt_sizes if size <= tokens),
        cpu_threads=threads,
        arena_bytes=kv_bytes + state_bytes + slots_bytes,
        weight_bytes=sizes.dense_bytes + sizes.table_bytes + sizes.ngram_bytes + sizes.expert_bytes * (not on_disk),
        host_table_bytes=sizes.table_bytes,
        gpu=gpu_budget(options, machine.gpu, {"driver context": driver_bytes} | on_device) if machine.gpu else None,
        host=host_budget(options, machine, on_host if machine.gpu else on_device | on_host),
        kv_host_bytes=kv_host_bytes,
        spare_slots=_spare_slots(options, sizes, slots, tokens) if backend in CACHED_BACKENDS else 0,
        is_plain=machine.is_plain,
        ram_classes=ram_cache.ram_classes(sizes) if on_disk else {},
        has_mtp=sizes.mtp is not None,
        is_dense=sizes.is_dense,
        most_pinned_bytes=UNLIMITED if (most := options.moe_pinned_memory) is None else int(most) // options.tp_size,
    )


def asks_for_saved_context(options: Options) -> bool:
    return bool(options.kv_store or options.kv_host_memory)


def _tower_reserve(gpu: Gpu, sizes: ModelSizes, step_tokens: int, cache_bytes: int) -> int:
    """Returns what the largest image needs beyond a step's activations and the part of the cache that can be freed."""
    kept_bytes = sizes.experts_per_layer * max(sizes.record_bytes, default=0) if gpu.can_shrink_cache else cache_bytes
    return max(0, sizes.tower_bytes - step_tokens * sizes.activation_bytes - max(0, cache_bytes - kept_bytes))


def _running_requests(options: Options, machine: Machine, sizes: ModelSizes) -> int:
    budget = gpu_budget(options, machine.gpu, {}) if machine.gpu else host_budget(options, machine, {})
    affordable = int(budget.limit_bytes * _STATE_SHARE) // max(1, sizes.state.fixed_bytes(1, 0))
    return options.max_running_requests or max(1, min(DEFAULT_REQUESTS, affordable))


def _spare_slots(options: Options, sizes: ModelSizes, slots: int, tokens: int) -> int:
    """Returns how many slots the expert cache can borrow from an idle KV pool. A cache of a given size borrows none."""
    if options.moe_cache_size is not None or options.moe_cache_rate is not None or not tokens:
        return 0
    in_block = block_pages(pages_for(tokens)) * sizes.state.page_bytes // max(sizes.record_bytes)
    return min(in_block * len(lendable_blocks(pages_for(tokens))), min(sizes.experts, MAX_SLOTS) - slots)


def _graph_sizes(options: Options, machine: Machine, requests: int) -> tuple[int, ...]:
    """Returns the decode batch sizes to capture, largest first so that the others can reuse its memory.

    A GPU pads a batch to the next size at no cost. On the CPU padding is real work, so every size gets a graph.
    """
    largest = 0 if machine.is_plain else requests
    largest = min(largest, 64 if options.cuda_graph_max_bs is None else options.cuda_graph_max_bs)
    return tuple(n for n in range(largest, 0, -1) if not machine.gpu or n in (1, 2, 4, largest) or n % 8 == 0)


def _prompt_graph_sizes(machine: Machine, step_tokens: int) -> tuple[int, ...]:
    return tuple(size for size in _PROMPT_GRAPH_SIZES if machine.gpu and size <= step_tokens)


def _graphs(options: Options, batch_sizes: tuple[int, ...], prompt_sizes: tuple[int, ...]) -> int:
    """Returns the most graphs that are captured. Statistics have a second one of each decode step, which times it."""
    largest = max(batch_sizes, default=0) if options.speculate != "off" else 0
    with_drafts = sum(len(query_lens) for batch, query_lens in QUERY_LENS.items() if batch // 2 < largest)
    return len(prompt_sizes) + (len(batch_sizes) + with_drafts) * (1 + options.moe_collect_stats)
