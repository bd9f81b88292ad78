"""What the link does while the GPU is busy with something other than misses: it promotes, and it copies guesses."""

from dataclasses import dataclass

from stoker.checkpoint.weights import Weights
from stoker.experts.bank import ExpertBank
from stoker.experts.calibration.costs import Calibration
from stoker.kernels.placement import ANY_BYTES

# From one layer's experts to the next one's, a decode step takes this long, and reads its weights this much slower
# than the GPU can. A prompt's layer takes this many times as long as its multiplications would in one large GEMM.
_LAYER_SECONDS, _DECODE_SLOWDOWN, _PREFILL_SLOWDOWN = 20e-6, 1.5, 3.5
_OVERRUN = 0.25  # of an expert, by which guesses may outlast the idle time
_PROMOTED_SHARE = 0.75  # of the idle time: a promotion that runs late holds up the next post to the CPU
_STREAMED_ROUTES = 16  # per expert, on average: with fewer, too many would be copied in vain
_STREAMED_LAYERS = 3  # a cache must hold this many layers' experts, or streaming would empty it


@dataclass(frozen=True)
class Spending:
    """Of the idle link after one layer, in bytes."""

    promotion: int = 0
    guess: int = 0  # for what the next router picks from this layer's hidden state
    stream: int = 0  # for any of the next layer's experts, since a long step needs nearly all


@dataclass(frozen=True)
class IdleLink:
    """The bytes that the link can copy in the time that the GPU takes over a layer."""

    decode_bytes: int = 0
    bytes_per_prompt_token: int = 0
    promotes: bool = True
    guesses: bool = False

    def spend(self, bank: ExpertBank, slots: int, layer: int, tokens: int, top_k: int, can_guess: bool) -> Spending:
        promotes = self.promotes and self.decode_bytes > 0
        if layer >= bank.pinned_layers - 1:  # the last promotion ends while the head runs
            return Spending(promotion=ANY_BYTES * (promotes and layer < bank.pinned_layers))
        record, streamed = bank.layouts[layer + 1].record_bytes, tokens * self.bytes_per_prompt_token
        is_long = tokens * top_k >= _STREAMED_ROUTES * bank.experts
        if is_long and streamed >= record and slots >= _STREAMED_LAYERS * bank.experts:
            return Spending(stream=streamed)
        guess = record * int(self.decode_bytes / record + _OVERRUN) * (self.guesses and can_guess)
        return Spending(promotion=max(0, int(_PROMOTED_SHARE * self.decode_bytes) - guess) * promotes, guess=guess)


def idle_bytes(weights: Weights, calibration: Calibration | None) -> tuple[int, int]:
    """`IdleLink`'s two figures. None is for the CPU in a GPU's place, which only has to run the same schedule."""
    layers, matrices = weights.expert_layers, weights.layer_matrices
    layout = layers[0].layout
    if calibration is None:
        return layout.record_bytes // 2, layout.record_bytes // 64
    dense_bytes = sum(each.format.nbytes(each.rows, each.cols) for each in matrices) / len(layers)
    dense_weights = sum(each.rows * each.cols for each in matrices) / len(layers)
    decode_seconds = _LAYER_SECONDS + _DECODE_SLOWDOWN * dense_bytes / calibration.gpu_bytes_per_s
    token_flop = 2 * (dense_weights + 3 * layers[0].top_k * layout.hidden * layout.width)
    token_seconds = _PREFILL_SLOWDOWN * token_flop / calibration.gpu_flops
    return round(decode_seconds * calibration.link_bytes_per_s), round(token_seconds * calibration.link_bytes_per_s)
