"""The cases of the expert cache's policy, of the copies, and of the mailbox."""

from collections.abc import Callable
from dataclasses import fields, replace

import torch
from torch import Tensor

from stoker.kernels import mailbox as words
from stoker.kernels.check.compare import assert_equal
from stoker.kernels.check.inputs import ROW_TOKENS, Inputs, Op
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.mailbox import Mailbox
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.placement import (
    COPY_UNIT,
    FETCHED_SLICES,
    PAIRS,
    PROMOTION,
    CacheTables,
    Demand,
    Placement,
    Source,
    SplitRule,
)

_RULE = SplitRule(link_cost=50, cpu_cost=70, cpu_token_cost=1, cpu_start_cost=30)  # both sides get some misses
_CLOCK = 1 << 20


def assign(op: Op, inputs: Inputs, tables: CacheTables, demand: Demand, record_bytes: int) -> None:
    """The reference is the C++ kernel. The op and the reference each start from a copy of the same full cache."""
    tables = _full_cache(inputs, tables)
    tokens, top_k = demand.ids.shape
    ids = inputs.like(demand.ids).copy_(inputs.routes(tokens, top_k, tables.slot_of.shape[1]))
    counters = None if demand.counters is None else inputs.like(demand.counters)
    demand = replace(demand, ids=ids, routes=inputs.like(ids), rule=_RULE.tensor(inputs.device), counters=counters)
    host_tables = _copy_tables(tables, lambda table: table.to("cpu", copy=True))
    host_demand = replace(demand, ids=ids.cpu(), routes=torch.zeros_like(ids, device="cpu"), rule=demand.rule.cpu())

    expected = CpuKernels(1).assign(host_tables, replace(host_demand, counters=None), record_bytes)
    actual = op(tables, demand, record_bytes)
    for name in ("slot_of", "scores", "owners", "slot_scores", "clock"):
        assert_equal(name, getattr(tables, name), getattr(host_tables, name))
    copies = -(-int(expected.transfers[FETCHED_SLICES]) // expected.slices)
    listed = [FETCHED_SLICES, *range(PAIRS, PAIRS + 2 * copies)]
    assert_equal("the list of fetches", actual.transfers[listed], expected.transfers[listed])
    if not demand.is_prefetch:
        assert_equal("routes", demand.routes, host_demand.routes)
        for name in ("hits", "fetched", "host"):
            assert_equal(name, getattr(actual, name), getattr(expected, name))


def _copy_tables(tables: CacheTables, copy: Callable[[Tensor], Tensor]) -> CacheTables:
    return CacheTables(*(copy(getattr(tables, field.name)) for field in fields(tables)))


def _full_cache(inputs: Inputs, model: CacheTables) -> CacheTables:
    tables = replace(_copy_tables(model, inputs.like), gain=model.gain, lift=model.lift)
    owners = inputs.floats(tables.scores.numel()).argsort()[: len(tables.owners)]
    inputs.fill_integers(tables.scores, _CLOCK // 2, _CLOCK)
    tables.clock.fill_(_CLOCK)
    tables.owners.fill_(-1)[: len(owners)] = owners
    tables.slot_scores[: len(owners)] = tables.scores.flatten()[owners]
    tables.slot_of.fill_(-1).view(-1)[owners] = torch.arange(len(owners), dtype=torch.int32, device=inputs.device)
    return tables


def fetch(
    op: Op,
    inputs: Inputs,
    placement: Placement,
    addresses: Tensor,
    slots: Slots,
    record_bytes: int,
    kind: Source,
) -> None:
    source, target, addresses = _source_and_slot(inputs, addresses, slots, record_bytes)
    transfers = inputs.like(placement.transfers)
    transfers[FETCHED_SLICES] = placement.slices
    op(replace(placement, transfers=transfers), addresses, slots, record_bytes, kind)
    assert_equal("the slot", target, source)


def promote(op: Op, inputs: Inputs, placement: Placement, addresses: Tensor, slots: Slots) -> None:
    """The op must copy the second and third COPY_UNITs of a record, and leave the first alone."""
    source, target, addresses = _source_and_slot(inputs, addresses, slots, 3 * COPY_UNIT)
    transfers = inputs.like(placement.transfers)
    transfers[PROMOTION + 2], transfers[PROMOTION + 3] = 1, 3
    op(replace(placement, transfers=transfers), addresses, slots)
    source[: COPY_UNIT // source.itemsize] = 0
    assert_equal("the slot", target, source)


def _source_and_slot(inputs: Inputs, addresses: Tensor, slots: Slots, nbytes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns random words, a zeroed slot 0, and an address table that points every expert at those words."""
    inputs.forget_experts()
    target, *others = (record.view(torch.int32) for record in inputs.records(slots, nbytes, 2))
    is_apart = others and others[0].data_ptr() - target.data_ptr() >= nbytes
    source = others[0] if is_apart else inputs.scratch(nbytes).view(torch.int32)
    return inputs.fill_integers(source, 1, 1 << 31), target.zero_(), inputs.like(addresses).fill_(source.data_ptr())


def gather(op: Op, inputs: Inputs, memory: Tensor, extents: Tensor, staging: Tensor) -> None:
    """The caller has chosen `extents` that swap the two halves of `staging`, at the start of the pool."""
    expected = inputs.fill_integers(memory[: len(staging)], 1, 256).roll(len(staging) // 2)
    op(memory, extents, staging.zero_())
    assert_equal("staging", staging, expected)


def scatter(op: Op, inputs: Inputs, memory: Tensor, extents: Tensor, staging: Tensor) -> None:
    """`extents` swap the two halves of `staging`, as in `gather`."""
    expected = inputs.fill_integers(inputs.like(staging), 1, 256)
    memory[: len(staging)] = 0
    op(memory, extents, staging.copy_(expected.roll(len(staging) // 2)))
    assert_equal("memory", memory[: len(staging)], expected)


def _unattended(inputs: Inputs, mailbox: Mailbox) -> Mailbox:
    """Returns a mailbox with the same pinned buffers, and control words that no CPU thread watches."""
    control, shadow = inputs.like(mailbox.control), inputs.like(mailbox.shadow)
    mailbox = replace(mailbox, stream_wait=None, slow_from_tokens=None)
    return replace(mailbox, control=control, shadow=shadow, longest_wait_seconds=words.TRIAL_WAIT_SECONDS)


def post(op: Op, inputs: Inputs, mailbox: Mailbox, layer: int, routed: Routed, needed: Tensor | None) -> None:
    mailbox, x = _unattended(inputs, mailbox), inputs.fill(routed.x[:ROW_TOKENS])
    routes = inputs.fill_integers(inputs.like(routed.routes[:ROW_TOKENS]), 0, 1000)
    weights = inputs.random_like(routed.weights[:ROW_TOKENS])
    share, needed = (None if tensor is None else inputs.like(tensor).fill_(1) for tensor in (routed.share, needed))
    op(mailbox, layer, Routed(x, routes, weights, share=share), needed)
    header = mailbox.control[[words.POSTED, words.LAYER, words.TOKENS, words.SHARE, words.BUSY]]
    assert_equal("the header", header, torch.tensor([1, layer, len(x), -1 if share is None else 1, 1]))
    for name, sent in (("x", x), ("routes", routes), ("weights", weights)):
        assert_equal(name, getattr(mailbox, name).flatten()[: sent.numel()], sent.flatten())


def await_answer(op: Op, inputs: Inputs, mailbox: Mailbox) -> None:
    """`op` gets a mailbox whose last post has been answered."""
    mailbox = _unattended(inputs, mailbox)
    mailbox.shadow[words.POSTED] = mailbox.control[words.ANSWERED] = 5
    op(mailbox)
    assert_equal("answered and failed", mailbox.shadow[[words.ANSWERED, words.FAILED]], torch.tensor([5, 0]))
