"""Budgets what the PCIe link copies while the GPU runs a layer's dense part and the link has no misses to fetch.

- *Router prefetch*, in decode, copies the experts that the next layer's router picks from this layer's hidden state.
- *Layer prefetch*, in long prompts, copies any of the next layer's experts, since such a step needs nearly all of them.
- *Promotion* finishes copying an expert that the CPU ran, so that it is a hit in later steps.
"""

from dataclasses import dataclass

from stoker.checkpoint.weights import Weights
from stoker.experts.bank import ExpertBank
from stoker.experts.calibration.costs import Calibration
from stoker.experts.schedule import NextRouter
from stoker.kernels.placement import ANY_BYTES

# These three estimate the time from one layer's experts to the next layer's.
_LAYER_SECONDS = 20e-6  # the fixed part in decode
_DECODE_SLOWDOWN = 1.5  # decode reads its dense weights this much slower than the GPU can
_PREFILL_SLOWDOWN = 3.5  # a prompt's layer takes this many times as long as its FLOPs would in one large GEMM

_PREFETCH_OVERRUN = 0.25  # router prefetch may outlast the idle time by this share of an expert
_PROMOTED_SHARE = 0.75  # of the idle time, since a promotion that runs late holds up the next post to the CPU
_LAYER_PREFETCH_ROUTES = 16  # with fewer routes per expert on average, too many experts would be copied in vain
_LAYER_PREFETCH_LAYERS = 3  # the cache must hold this many layers' experts, or layer prefetch would empty it


@dataclass(frozen=True)
class IdleBudget:
    """How the link's idle time after one layer is divided."""

    promotion_bytes: int = 0
    router_prefetch_bytes: int = 0
    layer_prefetch_bytes: int = 0
    predicts: bool = False  # whether the next layer's router runs


@dataclass(frozen=True)
class IdleLink:
    """How much the link can copy while the GPU runs one layer's dense part, and what it is allowed to copy."""

    decode_bytes: int = 0  # in a decode step
    bytes_per_prompt_token: int = 0  # in prefill; 0 turns layer prefetch off
    promotes: bool = True
    router_prefetch: bool = False
    has_mtp: bool = False  # the bank's last layer is an MTP head's, which need not run after the layer before it

    def budget(
        self, bank: ExpertBank, slots: int, layer: int, tokens: int, top_k: int, next_router: NextRouter | None
    ) -> IdleBudget:
        """Divides the idle time after `layer`."""
        promotes = self.promotes and self.decode_bytes > 0
        last = min(bank.pinned_layers, len(bank.layouts) - self.has_mtp) - 1
        if layer >= last:  # no layer is left to prefetch for, and the LM head hides a whole promotion
            return IdleBudget(promotion_bytes=ANY_BYTES * (promotes and layer < bank.pinned_layers))
        record_bytes, prompt_bytes = bank.layouts[layer + 1].record_bytes, tokens * self.bytes_per_prompt_token
        is_long = tokens * top_k >= _LAYER_PREFETCH_ROUTES * bank.experts
        if is_long and prompt_bytes >= record_bytes and slots >= _LAYER_PREFETCH_LAYERS * bank.experts:
            return IdleBudget(layer_prefetch_bytes=prompt_bytes)
        whole_experts = int(self.decode_bytes / record_bytes + _PREFETCH_OVERRUN)
        predicts = self.router_prefetch and next_router is not None and whole_experts > 0
        # A benchmark that replays a trace still predicts, so that it times the launches that users run.
        prefetch_bytes = whole_experts * record_bytes if predicts and next_router and not next_router.is_blind else 0
        promotion_bytes = max(0, int(_PROMOTED_SHARE * self.decode_bytes) - prefetch_bytes) if promotes else 0
        return IdleBudget(promotion_bytes, prefetch_bytes, predicts=predicts)


NO_IDLE_COPIES = IdleLink()


def idle_bytes(weights: Weights, calibration: Calibration | None) -> tuple[int, int]:
    """Estimates `IdleLink.decode_bytes` and `IdleLink.bytes_per_prompt_token`.

    There is no calibration when the CPU stands in for a GPU. Fixed values then let it run the same schedule.
    """
    layers, matrices = weights.without_mtp.expert_layers, weights.without_mtp.layer_matrices
    layout = layers[0].layout
    if calibration is None:
        return layout.record_bytes // 2, layout.record_bytes // 64
    dense_bytes = sum(each.format.nbytes(each.rows, each.cols) for each in matrices) / len(layers)
    dense_weights = sum(each.rows * each.cols for each in matrices) / len(layers)
    decode_seconds = _LAYER_SECONDS + _DECODE_SLOWDOWN * dense_bytes / calibration.gpu_bytes_per_s
    token_flop = 2 * (dense_weights + 3 * layers[0].top_k * layout.hidden * layout.width)
    token_seconds = _PREFILL_SLOWDOWN * token_flop / calibration.gpu_flops
    return round(decode_seconds * calibration.link_bytes_per_s), round(token_seconds * calibration.link_bytes_per_s)
