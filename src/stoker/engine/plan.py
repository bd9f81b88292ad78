"""Resolves the options once, before any matrix is read, into what goes where. docs/memory.md gives the rules."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

from stoker.engine import ram_cache
from stoker.engine.budget import COLLECTIVE_BYTES, DRIVER_BYTES, gpu_budget, host_budget
from stoker.engine.options import Options
from stoker.engine.planned import CACHED_BACKENDS
from stoker.engine.planned import Plan as Plan
from stoker.engine.sizes import ModelSizes
from stoker.errors import StokerError
from stoker.hardware.machine import Machine, process_bytes
from stoker.kernels.ops import PAGE_TOKENS
from stoker.kernels.placement import MAX_EXPERTS, MAX_SLOTS
from stoker.state.lending import block_pages, lendable_blocks
from stoker.state.offload.admission import STAGING_BYTES as OFFLOAD_STAGING_BYTES
from stoker.state.profile import pages_for

TOKEN_STEP = 1024  # sizes that we choose are multiples of this
MIN_STEP_TOKENS = 512
_LONG_STEP_TOKENS = 8192
_DEFAULT_TOKENS = 65536
_USEFUL_TOKENS = 24576  # a coding agent's first prompt, and an answer
_MIN_TOKENS = 2048  # a smaller context has to be asked for
_DEFAULT_REQUESTS = 8
_STATE_SHARE = 1 / 32  # of the device's memory, for the default requests' state: one user gains more from experts
_STEP_SHARE = 1 / 20  # likewise, for a long step's activations
_POOL_SHARE_OVER_DISK = 1 / 4  # of a CPU's spare memory: the rest saves reads
_DEFAULT_CPU_CACHE_RATE = 0.25  # where the CPU stands in for a GPU, it has no spare memory to fill
_PROMPT_GRAPH_SIZES = (256, 128, 64, 32, 16)  # a longer prompt's work hides its launches
_SPARE_ROWS = 2  # for checkpoints, even while every request runs
_HOST_TIER_BYTES = range(256 << 20, 16 << 30)  # by default


def make_plan(options: Options, machine: Machine, sizes: ModelSizes) -> Plan:
    """Raises for options that no machine could serve. A plan that only lacks memory is returned, and does not fit."""
    _check_context(options, sizes)
    if sizes.ngram_bytes and options.ple_backend != "disk":
        pinned = _place_experts(options, machine, sizes)
        # A token reads a few small rows of the table, so RAM goes to the experts first.
        if options.ple_backend == "pinned" or (pinned.host.fits and not pinned.ram_slots):
            return replace(pinned, ple_backend="pinned")
    plan = _place_experts(options, machine, replace(sizes, ngram_bytes=0))
    return replace(plan, ple_backend="disk") if sizes.ngram_width else plan


def _place_experts(options: Options, machine: Machine, sizes: ModelSizes) -> Plan:
    plan = _place_checkpoints(options, machine, sizes, on_disk=False)
    if plan.fits:
        return plan
    least = _place_checkpoints(options, machine, sizes, on_disk=True)
    if least.fits:
        return ram_cache.grown(sizes, least) if least.ram_slots else least
    return plan if plan.host.fits else min(plan, least, key=lambda each: each.host.used_bytes)


def _place_checkpoints(options: Options, machine: Machine, sizes: ModelSizes, on_disk: bool) -> Plan:
    plan = _place_tables(options, machine, sizes, on_disk)
    if plan.spare_rows and not plan.fits and not _asks_for_tiers(options):
        without = _place_tables(options, machine, replace(sizes, keeps_checkpoints=False), on_disk)
        return without if without.fits else plan
    return plan if on_disk else _with_default_tier(options, plan)


def _asks_for_tiers(options: Options) -> bool:
    return bool(options.kv_store or options.kv_host_memory)


def _with_default_tier(options: Options, plan: Plan) -> Plan:
    """With no GPU the KV pool is in RAM already, but a few side requests would still evict every checkpoint."""
    nbytes = min(plan.host.spare_bytes // 2, _HOST_TIER_BYTES.stop // options.tp_size)
    if options.kv_host_memory is not None or not (plan.gpu or plan.spare_rows) or nbytes < _HOST_TIER_BYTES.start:
        return plan
    parts = {**plan.host.parts, "saved context": nbytes + OFFLOAD_STAGING_BYTES}
    return replace(plan, host=replace(plan.host, parts=parts), kv_host_bytes=nbytes)


def _place_tables(options: Options, machine: Machine, sizes: ModelSizes, on_disk: bool) -> Plan:
    if machine.gpu and sizes.table_bytes and (plan := _plan_steps(options, machine, sizes, on_disk)).host.fits:
        return plan
    return _plan_steps(options, machine, sizes.with_tables_on_device(), on_disk)


def _plan_steps(options: Options, machine: Machine, sizes: ModelSizes, on_disk: bool) -> Plan:
    useful_tokens = min(_USEFUL_TOKENS, _wanted_tokens(options, sizes))
    for step_tokens in _step_sizes(options, machine, on_disk):
        plan = _share_out(options, machine, sizes, step_tokens, on_disk)
        # Where the host is short, moving its table costs less than smaller steps do.
        if (plan.fits or (sizes.table_bytes and plan.gpu and plan.gpu.fits)) and plan.num_tokens >= useful_tokens:
            break
    if plan.has_cache and sizes.experts_per_layer > MAX_EXPERTS:
        raise StokerError(f"The cache takes up to {MAX_EXPERTS} experts per layer. Use --moe-backend resident or cpu.")
    return _with_long_steps(options, machine, sizes, plan)


def _check_context(options: Options, sizes: ModelSizes) -> None:
    """One sequence always fits the pool, so the oldest can always finish."""
    if (options.max_model_len or 0) > sizes.max_positions:
        raise StokerError(
            f"--max-model-len is {options.max_model_len}, but this model reads at most {sizes.max_positions} tokens."
        )
    if options.num_tokens and (options.max_model_len or 0) > options.num_tokens:
        raise StokerError(f"--max-model-len {options.max_model_len} does not fit in --num-tokens {options.num_tokens}.")


def _wanted_tokens(options: Options, sizes: ModelSizes) -> int:
    """The KV pool, if memory were no object."""
    usable = (options.max_running_requests or _DEFAULT_REQUESTS) * (options.max_model_len or sizes.max_positions)
    return options.num_tokens or max(options.max_model_len or 0, min(_DEFAULT_TOKENS, usable))


def _running_requests(options: Options, machine: Machine, sizes: ModelSizes) -> int:
    budget = gpu_budget(options, machine.gpu, {}) if machine.gpu else host_budget(options, machine, {})
    affordable = int(budget.limit_bytes * _STATE_SHARE) // max(1, sizes.state.fixed_bytes(1, 0))
    return options.max_running_requests or max(1, min(_DEFAULT_REQUESTS, affordable))


def _step_sizes(options: Options, machine: Machine, on_disk: bool) -> tuple[int, ...]:
    """The best first: an expert crosses the link, or is read, once per step, however many tokens that has."""
    if options.max_step_tokens:
        return (options.max_step_tokens,)
    streams_experts = on_disk or (machine.gpu and options.moe_backend != "cpu")
    return (4096, 2048, 1024, MIN_STEP_TOKENS) if streams_experts else (1024, MIN_STEP_TOKENS)


def _with_long_steps(options: Options, machine: Machine, sizes: ModelSizes, plan: Plan) -> Plan:
    """The cache pays for them, and never the context."""
    if options.max_step_tokens or not plan.gpu or not plan.has_cache:
        return plan
    if _LONG_STEP_TOKENS * sizes.activation_bytes > _STEP_SHARE * plan.gpu.limit_bytes:
        return plan
    same_pool = replace(options, num_tokens=plan.num_tokens)
    longer = _share_out(same_pool, machine, sizes, _LONG_STEP_TOKENS, on_disk=plan.ram_slots > 0)
    return longer if longer.fits else plan


def _share_out(options: Options, machine: Machine, sizes: ModelSizes, step_tokens: int, on_disk: bool) -> Plan:
    """What was asked for comes first, then the context. A cache of no given size takes the rest."""
    lay_out = partial(_lay_out, options, machine, sizes, on_disk, min(step_tokens, _wanted_tokens(options, sizes)))
    backend, slots, grows = _fewest_experts(options, machine, sizes)
    bare = lay_out(backend, slots, 0)
    room = (bare.gpu or bare.host).spare_bytes
    if on_disk and not machine.gpu:
        room = int(room * _POOL_SHARE_OVER_DISK)
    uncached_bytes = sizes.expert_bytes - sizes.cache_bytes(slots) if grows else 0
    # On the CPU, all the memory that the pool leaves is of use to the rest of the machine.
    tokens = options.num_tokens or _default_tokens(options, sizes, room, uncached_bytes if machine.gpu else room)
    if grows:
        room -= pages_for(tokens) * sizes.state.page_bytes
        if options.moe_backend == "auto" and room >= uncached_bytes:
            return lay_out("resident", sizes.experts, tokens)
        more = range(slots + 1, min(sizes.experts, MAX_SLOTS) + 1)
        slots += bisect_right(more, sizes.cache_bytes(slots) + room, key=sizes.cache_bytes)
    return lay_out(backend, slots, tokens)


def _fewest_experts(options: Options, machine: Machine, sizes: ModelSizes) -> tuple[str, int, bool]:
    """The backend, the experts that the device must hold, and whether it takes more if there is room."""
    asked = options.moe_cache_size if options.moe_cache_rate is None else round(options.moe_cache_rate * sizes.experts)
    backend = options.moe_backend
    if backend == "auto":
        if machine.gpu or options.moe_hybrid_max_fetch is not None:
            backend = "hybrid"
        else:
            backend = "cpu" if asked is None else "offload"
    if machine.is_plain and (backend == "hybrid" or (backend == "cpu" and machine.gpu)):
        backend = "offload"
    if backend not in CACHED_BACKENDS:
        return backend, sizes.experts if backend == "resident" else 0, False
    if asked is None and machine.gpu:
        return backend, sizes.top_k, True
    if asked is None:
        asked = max(sizes.top_k, round(_DEFAULT_CPU_CACHE_RATE * sizes.experts))
    if asked < sizes.top_k:
        raise StokerError(
            f"A cache of {asked} slots cannot hold the {sizes.top_k} experts that one token uses in a layer. "
            f"Raise --moe-cache-size to {sizes.top_k} or more, or use --moe-backend cpu."
        )
    return backend, min(asked, sizes.experts, MAX_SLOTS), False


def _default_tokens(options: Options, sizes: ModelSizes, room_bytes: int, contested_bytes: int) -> int:
    """The pool's part of `room_bytes`, of which `contested_bytes` have another use."""

    def tokens_in(nbytes: int) -> int:
        return nbytes // sizes.state.page_bytes * PAGE_TOKENS // TOKEN_STEP * TOKEN_STEP

    one_sequence = min(options.max_model_len or sizes.max_positions, tokens_in(room_bytes // 2))
    fair = max(_USEFUL_TOKENS, one_sequence, tokens_in(room_bytes - contested_bytes))
    affordable = max(options.max_model_len or _MIN_TOKENS, min(fair, tokens_in(room_bytes)))
    return min(_wanted_tokens(options, sizes), affordable)


def _lay_out(
    options: Options,
    machine: Machine,
    sizes: ModelSizes,
    on_disk: bool,
    step_tokens: int,
    backend: str,
    slots: int,
    tokens: int,
) -> Plan:
    requests = _running_requests(options, machine, sizes)
    graph_sizes = _graph_sizes(options, machine, requests)
    prompt_sizes = _prompt_graph_sizes(machine, step_tokens) if graph_sizes else ()
    spare_rows = _SPARE_ROWS * (sizes.state.needs_checkpoints and sizes.keeps_checkpoints)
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
    if _asks_for_tiers(options):
        on_host["saved context"] = kv_host_bytes + OFFLOAD_STAGING_BYTES
    on_host["process"] = process_bytes(beside_gpu=machine.gpu is not None)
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
        gpu=gpu_budget(options, machine.gpu, {"driver context": DRIVER_BYTES} | on_device) if machine.gpu else None,
        host=host_budget(options, machine, on_host if machine.gpu else on_device | on_host),
        kv_host_bytes=kv_host_bytes,
        spare_slots=_spare_slots(options, sizes, slots, tokens) if backend in CACHED_BACKENDS else 0,
        is_plain=machine.is_plain,
        ram_classes=ram_cache.ram_classes(sizes) if on_disk else {},
    )


def _spare_slots(options: Options, sizes: ModelSizes, slots: int, tokens: int) -> int:
    """A cache whose size was given keeps it."""
    if options.moe_cache_size is not None or options.moe_cache_rate is not None or not tokens:
        return 0
    in_block = block_pages(pages_for(tokens)) * sizes.state.page_bytes // max(sizes.record_bytes)
    return min(in_block * len(lendable_blocks(pages_for(tokens))), min(sizes.experts, MAX_SLOTS) - slots)


def _graph_sizes(options: Options, machine: Machine, requests: int) -> tuple[int, ...]:
    """The largest first, so that the others fit in its memory. Padding is free on a GPU, and real work on the CPU."""
    largest = 0 if machine.is_plain else requests
    largest = min(largest, 64 if options.cuda_graph_max_bs is None else options.cuda_graph_max_bs)
    return tuple(n for n in range(largest, 0, -1) if not machine.gpu or n in (1, 2, 4, largest) or n % 8 == 0)


def _prompt_graph_sizes(machine: Machine, step_tokens: int) -> tuple[int, ...]:
    return tuple(size for size in _PROMPT_GRAPH_SIZES if machine.gpu and size <= step_tokens)
