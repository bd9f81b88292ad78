"""Log-probabilities on their way from the device to the host."""

from torch import Tensor

from stoker.output import Logprob


class Logprobs:
    """For each row of `logits`: the log-probability of that row's token, and of the `top` likeliest tokens."""

    def __init__(self, logits: Tensor, tokens: Tensor, top: int) -> None:
        logprobs = logits.log_softmax(-1)
        parts = tokens, logprobs.gather(1, tokens[:, None])[:, 0], *logprobs.topk(min(top, logits.shape[1]))
        self._parts = [part.to("cpu", non_blocking=True) for part in parts]

    def read(self, row: int, top: int) -> Logprob:
        """Call it only once the step has ended on the device."""
        token, logprob, top_logprobs, top_ids = (part[row] for part in self._parts)
        alternatives = zip(top_ids[:top].tolist(), top_logprobs[:top].tolist(), strict=True)
        return Logprob(int(token), float(logprob), dict(alternatives))

    def __len__(self) -> int:
        return len(self._parts[0])
