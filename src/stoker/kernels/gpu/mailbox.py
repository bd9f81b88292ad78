"""The GPU's side of the mailbox. `kernels/mailbox.py` gives the protocol."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from stoker.kernels import mailbox as words
from stoker.kernels.gpu.chain import ChainedKernel, launch_next_early, wait_for_previous
from stoker.kernels.gpu.launch import in_torch
from stoker.kernels.mailbox import Mailbox
from stoker.kernels.ops import Routed

_POSTED, _ANSWERED, _ARRIVED = tl.constexpr(words.POSTED), tl.constexpr(words.ANSWERED), tl.constexpr(words.ARRIVED)
_LAYER, _TOKENS = tl.constexpr(words.LAYER), tl.constexpr(words.TOKENS)
_WEIGHT_ON_INPUT, _SHARE = tl.constexpr(words.WEIGHT_ON_INPUT), tl.constexpr(words.SHARE)
_BUSY, _FAILED = tl.constexpr(words.BUSY), tl.constexpr(words.FAILED)

# GPU vendors have no common clock, so time is counted in polls. Each is a PCIe round trip of about a microsecond.
_POLLS_PER_CHECK = tl.constexpr(1000)  # polls between two reads of the host's FAILED
_CHECKS_PER_SECOND = 1000


@triton.constexpr_function
def _uncached() -> str:
    """The cache modifier that a poll needs besides `volatile`.

    For AMD, Triton 3.7 drops `volatile`, and LLVM then moves the poll out of its loop. `.cv` keeps it there.
    """
    return ".cv" if not triton.knobs.runtime.interpret and is_hip() else ""


@triton.jit
def load_fresh(words: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    """Loads words that the host or another kernel may write while this kernel runs."""
    return tl.load(words, mask, cache_modifier=_uncached(), volatile=True)


@ChainedKernel
@triton.jit(do_not_specialize=["layer"])
def _post(
    x: tl.tensor, routes: tl.tensor, weights: tl.tensor, share: tl.tensor, needed: tl.tensor,
    control: tl.tensor, shadow: tl.tensor, box_x: tl.tensor, box_routes: tl.tensor, box_weights: tl.tensor,
    layer: tl.int32, WEIGHT_ON_INPUT: tl.constexpr, H: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token, tokens = tl.program_id(0), tl.num_programs(0)
    cols, ranks = tl.arange(0, triton.next_power_of_2(H)), tl.arange(0, triton.next_power_of_2(K))
    row = tl.load(x + token * H + cols, cols < H)
    experts = tl.load(routes + token * K + ranks, ranks < K, -1)
    gates = tl.load(weights + token * K + ranks, ranks < K)
    fields = tl.arange(0, 4)
    part = tl.full((4,), -1, tl.int32) if share is None else tl.load(share + fields, fields < 3)
    number, skip = tl.load(shadow + _POSTED) + 1, tl.load(shadow + _FAILED) != 0
    if needed is not None:
        skip |= tl.load(needed) == 0
    if skip:
        return
    tl.store(box_x + token * H + cols, row, cols < tl.where(tl.max(experts) >= 0, H, 0))
    tl.store(box_routes + token * K + ranks, experts, ranks < K)
    tl.store(box_weights + token * K + ranks, gates, ranks < K)
    if token == 0:
        tl.store(control + _BUSY, 1)
        tl.store(control + _LAYER, layer)
        tl.store(control + _TOKENS, tokens)
        tl.store(control + _WEIGHT_ON_INPUT, 1 if WEIGHT_ON_INPUT else 0)
        tl.store(control + _SHARE + fields, part, fields < 3)
    # The atomic is also the fence that makes this row reach the host before POSTED does. It is on device memory,
    # because not every PCIe link carries atomics.
    tl.debug_barrier()
    if tl.atomic_add(shadow + _ARRIVED, 1, sem="acq_rel", scope="sys") == tokens - 1:
        tl.store(control + _POSTED, number, cache_modifier=".wt")
        tl.store(shadow + _POSTED, number)
        tl.store(shadow + _ARRIVED, 0)


def post(mailbox: Mailbox, layer: int, routed: Routed, needed: Tensor | None) -> None:
    box = mailbox.control, mailbox.shadow, mailbox.x, mailbox.routes, mailbox.weights
    header = layer, routed.weight_on_input, routed.x.shape[1], routed.routes.shape[1]
    _post[(len(routed.x),)](routed.x, routed.routes, routed.weights, routed.share, needed, *box, *header)


@triton.jit
def _poll(control: tl.tensor, shadow: tl.tensor, answered: tl.tensor, alive: tl.tensor, checks: tl.tensor) -> tl.tuple:
    posted, polls = load_fresh(shadow + _POSTED), tl.full((), 0, tl.int32)
    alive &= load_fresh(shadow + _FAILED) == 0
    while alive & (posted - answered > 0):  # the numbers may wrap
        answered, polls = load_fresh(control + _ANSWERED), polls + 1
        if polls == _POLLS_PER_CHECK:
            polls, checks = tl.full((), 0, tl.int32), checks - 1
            alive = (load_fresh(control + _FAILED) == 0) & (checks > 0)
    return answered, alive


@ChainedKernel
@triton.jit(do_not_specialize=["checks"])
def _await_answer(control: tl.tensor, shadow: tl.tensor, checks: tl.int32) -> None:
    """Polls with one warp. Reads of one pinned word are serialised, so on an H100 each extra warp adds a microsecond.

    The first poll starts before the earlier kernels end, which hides the round trip. If the post had not been made by
    then, the second poll does the real waiting.
    """
    launch_next_early()
    answered, alive = _poll(control, shadow, load_fresh(shadow + _ANSWERED), checks > 0, checks)
    wait_for_previous(True)
    answered, alive = _poll(control, shadow, answered, alive, checks)
    tl.store(shadow + _ANSWERED, answered)
    if not alive:
        tl.store(shadow + _FAILED, 1)
        tl.store(control + _FAILED, 1, cache_modifier=".wt")


def await_answer(mailbox: Mailbox, tokens: int = 0) -> None:
    """The kernel follows the other kinds of wait too, since it is what tells the device of a failure."""
    wait, slow_from = mailbox.stream_wait, mailbox.slow_from_tokens
    if wait:
        in_torch(wait.until_zero)
    elif slow_from is not None and tokens >= slow_from:
        in_torch(mailbox.wait_on_host)
    checks = int(mailbox.longest_wait_seconds * _CHECKS_PER_SECOND)
    _await_answer[(1,)](mailbox.control, mailbox.shadow, checks, num_warps=1)
