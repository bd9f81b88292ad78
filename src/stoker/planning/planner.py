"""Turns the options into a plan, before any matrix is read. docs/memory.md gives the rules.

Each function from `make_plan` down to `_divide_memory` makes one decision, by trying the next function with each
alternative: whether the MTP head is loaded, where the n-gram tables go, whether the experts stay on disk, whether
snapshots are kept, where the embedding table goes, how long a step is, whether a vision tower needs memory of its
own, and how the KV pool and the expert cache share what is left.
"""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

from stoker.errors import StokerError
from stoker.hardware.machine import Machine
from stoker.kernels.ops import PAGE_TOKENS
from stoker.kernels.placement import MAX_EXPERTS, MAX_SLOTS
from stoker.options import Options
from stoker.planning import ram_cache
from stoker.planning.layout import DEFAULT_REQUESTS, asks_for_saved_context, lay_out
from stoker.planning.mtp import requires_mtp, wants_mtp
from stoker.planning.plan import CACHED_BACKENDS, Plan
from stoker.planning.sizes import ModelSizes
from stoker.state.layout import pages_for
from stoker.state.offload.staging import STAGING_BYTES as OFFLOAD_STAGING_BYTES

TOKEN_STEP = 1024  # default KV pool sizes are multiples of this many tokens
MIN_STEP_TOKENS = 512
_LONG_STEP_TOKENS = 8192
_DEFAULT_TOKENS = 65536
_USEFUL_TOKENS = 24576  # enough for a coding agent's first prompt and an answer
_MIN_TOKENS = 2048  # a smaller context is used only if the user asks for it
_STEP_SHARE = 1 / 20  # the most of the GPU's budget that a long step's activations may take
_POOL_SHARE_OVER_DISK = 1 / 4  # the KV pool's share of spare RAM with no GPU; the rest caches experts from disk
_DEFAULT_CPU_CACHE_RATE = 0.25  # without a GPU, there is no spare device memory to size the cache by
_HOST_TIER_BYTES = range(256 << 20, 16 << 30)  # bounds on the default RAM for saved context


def make_plan(options: Options, machine: Machine, sizes: ModelSizes) -> Plan:
    """Returns the best plan, which may not fit. Raises only for options that no amount of memory could satisfy."""
    _check_context(options, sizes)
    if sizes.is_dense:
        _check_dense(options)
    if not sizes.mtp or requires_mtp(options):
        return _place_ngram_tables(options, machine, sizes)
    plain = _place_ngram_tables(options, machine, sizes.without_mtp())
    if not wants_mtp(options):
        return plain
    plan = _place_ngram_tables(options, machine, sizes)
    gives_nothing_up = (plan.spare_rows, plan.ple_backend) == (plain.spare_rows, plain.ple_backend)
    return plan if plan.fits and not plan.ram_slots and gives_nothing_up else plain


def _place_ngram_tables(options: Options, machine: Machine, sizes: ModelSizes) -> Plan:
    if sizes.ngram_bytes and options.ple_backend != "disk":
        pinned = _place_experts(options, machine, sizes)
        # A token reads a few small rows of the table, so RAM goes to the experts first.
        if options.ple_backend == "pinned" or (pinned.host.fits and not pinned.ram_slots):
            return replace(pinned, ple_backend="pinned")
    plan = _place_experts(options, machine, replace(sizes, ngram_bytes=0))
    return replace(plan, ple_backend="disk") if sizes.ngram_width else plan


def tries_efficiency_cores(options: Options, machine: Machine, plan: Plan) -> bool:
    """Whether a calibration may raise the plan's threads. Several ranks keep to the cores that they are dealt."""
    runs_experts = not plan.is_dense and (not machine.gpu or plan.backend in ("hybrid", "cpu"))
    is_open = options.moe_cpu_threads is None and options.tp_size == 1
    return runs_experts and is_open and machine.all_core_threads > machine.cpu_threads


def _place_experts(options: Options, machine: Machine, sizes: ModelSizes) -> Plan:
    """Keeps all experts in memory if they fit, and otherwise leaves them on disk."""
    plan = _place_snapshots(options, machine, sizes, on_disk=False)
    if plan.fits or sizes.is_dense:
        return plan
    disk_plan = _place_snapshots(options, machine, sizes, on_disk=True)
    if disk_plan.fits:
        return ram_cache.with_largest_cache(sizes, disk_plan) if disk_plan.ram_slots else disk_plan
    return plan if plan.host.fits else min(plan, disk_plan, key=lambda candidate: candidate.host.used_bytes)


def _place_snapshots(options: Options, machine: Machine, sizes: ModelSizes, on_disk: bool) -> Plan:
    """Gives up the state rows for snapshots if the model fits only without them."""
    plan = _place_embedding(options, machine, sizes, on_disk)
    if plan.spare_rows and not plan.fits and not asks_for_saved_context(options):
        without = _place_embedding(options, machine, replace(sizes, keeps_snapshots=False), on_disk)
        return without if without.fits else plan
    return plan if on_disk else _with_default_saved_context(options, plan)


def _with_default_saved_context(options: Options, plan: Plan) -> Plan:
    """Gives saved context half of the spare RAM, unless the user has set its size.

    Without a GPU the KV pool is in RAM already, so only a model with snapshots gets any: a few unrelated requests would
    evict all of its snapshots. With --sleep-idle-seconds, the RAM that sleeping needs does not count as spare.
    """
    spare_bytes = plan.host.spare_bytes - (plan.sleeping_bytes if options.sleep_idle_seconds >= 0 else 0)
    nbytes = min(spare_bytes // 2, _HOST_TIER_BYTES.stop // options.tp_size)
    if options.kv_host_memory is not None or not (plan.gpu or plan.spare_rows) or nbytes < _HOST_TIER_BYTES.start:
        return plan
    parts = {**plan.host.parts, "saved context": nbytes + OFFLOAD_STAGING_BYTES}
    return replace(plan, host=replace(plan.host, parts=parts), kv_host_bytes=nbytes)


def _place_embedding(options: Options, machine: Machine, sizes: ModelSizes, on_disk: bool) -> Plan:
    """Leaves the embedding table in host memory if that has room, and otherwise puts it on the device."""
    if machine.gpu and sizes.table_bytes and (plan := _plan_steps(options, machine, sizes, on_disk)).host.fits:
        return plan
    return _plan_steps(options, machine, sizes.with_tables_on_device(), on_disk)


def _plan_steps(options: Options, machine: Machine, sizes: ModelSizes, on_disk: bool) -> Plan:
    """Picks the longest step that leaves room for a useful KV pool."""
    useful_tokens = min(_USEFUL_TOKENS, _wanted_tokens(options, sizes))
    for step_tokens in _step_sizes(options, machine, sizes, on_disk):
        plan = _leave_room_for_tower(options, machine, sizes, step_tokens, on_disk)
        # If only the host is short of memory, stop here: moving the embedding to the GPU costs less than shorter steps.
        if (plan.fits or (sizes.table_bytes and plan.gpu and plan.gpu.fits)) and plan.num_tokens >= useful_tokens:
            break
    if plan.has_cache and sizes.experts_per_layer > MAX_EXPERTS:
        raise StokerError(f"The cache takes up to {MAX_EXPERTS} experts per layer. Use --moe-backend resident or cpu.")
    return _with_long_steps(options, machine, sizes, plan)


def _check_context(options: Options, sizes: ModelSizes) -> None:
    """Checks that one sequence of full length fits in the KV pool, so that the oldest request can always finish."""
    if (options.max_model_len or 0) > sizes.max_positions:
        raise StokerError(
            f"--max-model-len is {options.max_model_len}, but this model reads at most {sizes.max_positions} tokens. "
            "Some models can read more with --rope-scaling yarn and --rope-scale."
        )
    if options.num_tokens and (options.max_model_len or 0) > options.num_tokens:
        raise StokerError(f"--max-model-len {options.max_model_len} does not fit in --num-tokens {options.num_tokens}.")


def _check_dense(options: Options) -> None:
    """Refuses the options that ask for something which only experts can give. Those that tune them are ignored."""
    if options.moe_record_trace is not None:
        raise StokerError("This model is dense, so it has no routing to record. Leave out --moe-record-trace.")
    if options.random_format:
        raise StokerError(
            "--random-format sets the format of experts, and this model is dense. Name a quantised model instead, "
            "or use --dense-format q8_0."
        )


def _wanted_tokens(options: Options, sizes: ModelSizes) -> int:
    """Returns the size that the KV pool would have with unlimited memory."""
    usable = (options.max_running_requests or DEFAULT_REQUESTS) * (options.max_model_len or sizes.max_positions)
    return options.num_tokens or max(options.max_model_len or 0, min(_DEFAULT_TOKENS, usable))


def _step_sizes(options: Options, machine: Machine, sizes: ModelSizes, on_disk: bool) -> tuple[int, ...]:
    """Returns the step lengths to try, best first.

    Longer is better where experts are copied over PCIe or read from disk, since that happens once per step however many
    tokens it has.
    """
    if options.max_step_tokens:
        return (options.max_step_tokens,)
    moves_experts = on_disk or (machine.gpu and options.moe_backend != "cpu" and not sizes.is_dense)
    return (4096, 2048, 1024, MIN_STEP_TOKENS) if moves_experts else (1024, MIN_STEP_TOKENS)


def _with_long_steps(options: Options, machine: Machine, sizes: ModelSizes, plan: Plan) -> Plan:
    """Lengthens the steps further if that is cheap. The memory comes from the expert cache, never from the KV pool."""
    if options.max_step_tokens or not plan.gpu or not plan.has_cache:
        return plan
    if _LONG_STEP_TOKENS * sizes.activation_bytes > _STEP_SHARE * plan.gpu.limit_bytes:
        return plan
    same_pool = replace(options, num_tokens=plan.num_tokens)
    longer = _leave_room_for_tower(same_pool, machine, sizes, _LONG_STEP_TOKENS, on_disk=plan.ram_slots > 0)
    return longer if longer.fits else plan


def _leave_room_for_tower(
    options: Options, machine: Machine, sizes: ModelSizes, step_tokens: int, on_disk: bool
) -> Plan:
    """Plans as for text alone if the vision tower can then borrow its memory, and otherwise sets that aside first."""
    text = _divide_memory(options, machine, replace(sizes, tower_bytes=0), step_tokens, on_disk)
    if not sizes.tower_bytes or not machine.gpu:
        return text
    steps = min(step_tokens, _wanted_tokens(options, sizes))
    plan = lay_out(options, machine, sizes, on_disk, steps, text.backend, text.expert_slots, text.num_tokens)
    if plan.gpu and plan.gpu.fits:
        return plan
    plan = _divide_memory(options, machine, sizes, step_tokens, on_disk)
    if plan.backend != text.backend:  # the experts are no longer resident, so there is a cache to borrow from
        return _leave_room_for_tower(replace(options, moe_backend=plan.backend), machine, sizes, step_tokens, on_disk)
    return plan


def _divide_memory(options: Options, machine: Machine, sizes: ModelSizes, step_tokens: int, on_disk: bool) -> Plan:
    """Divides the device's memory: first the sizes that the user gave, then the KV pool, and the rest to the cache."""
    laid_out = partial(lay_out, options, machine, sizes, on_disk, min(step_tokens, _wanted_tokens(options, sizes)))
    backend, slots, grows = _fewest_experts(options, machine, sizes)
    bare = laid_out(backend, slots, 0)
    free_bytes = (bare.gpu or bare.host).spare_bytes
    if on_disk and not machine.gpu:
        free_bytes = int(free_bytes * _POOL_SHARE_OVER_DISK)
    uncached_bytes = sizes.expert_bytes - sizes.cache_bytes(slots) if grows else 0
    # Without a GPU, all free memory is contested, because the rest of the machine can use whatever the pool leaves.
    contested_bytes = uncached_bytes if machine.gpu else free_bytes
    tokens = options.num_tokens or _default_tokens(options, sizes, free_bytes, contested_bytes)
    if grows:
        free_bytes -= pages_for(tokens) * sizes.state.page_bytes
        if options.moe_backend == "auto" and free_bytes >= uncached_bytes:
            return laid_out("resident", sizes.experts, tokens)
        more = range(slots + 1, min(sizes.experts, MAX_SLOTS) + 1)
        slots += bisect_right(more, sizes.cache_bytes(slots) + free_bytes, key=sizes.cache_bytes)
    return laid_out(backend, slots, tokens)


def _fewest_experts(options: Options, machine: Machine, sizes: ModelSizes) -> tuple[str, int, bool]:
    """Returns the backend, the fewest experts that the device must hold, and whether the cache may grow beyond that."""
    if sizes.is_dense:
        return "resident", 0, False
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


def _default_tokens(options: Options, sizes: ModelSizes, free_bytes: int, contested_bytes: int) -> int:
    """Returns the KV pool's default size in tokens. Of the `free_bytes`, `contested_bytes` have another use."""

    def tokens_in(nbytes: int) -> int:
        return nbytes // sizes.state.page_bytes * PAGE_TOKENS // TOKEN_STEP * TOKEN_STEP

    one_sequence = min(options.max_model_len or sizes.max_positions, tokens_in(free_bytes // 2))
    fair = max(_USEFUL_TOKENS, one_sequence, tokens_in(free_bytes - contested_bytes))
    affordable = max(options.max_model_len or _MIN_TOKENS, min(fair, tokens_in(free_bytes)))
    return min(_wanted_tokens(options, sizes), affordable)
