"""How a request picks its tokens and when it stops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from stoker.errors import StokerError

MAX_LOGPROBS = 128
MAX_STOP_STRINGS = 256


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Biases and any grammar apply first, then penalties, temperature, top-k, top-p and min-p.

    Log-probabilities are the model's own, from before any of these.
    """

    max_tokens: int | None = None  # None runs to the end of the context; 0 only scores the prompt
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 keep every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the answer
    presence_penalty: float = 0.0  # on tokens of the answer
    frequency_penalty: float = 0.0  # likewise, once per occurrence
    seed: int | None = None
    stop: str | Sequence[str] = ()  # the text ends before the first of these
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report each new token's, and this many alternatives
    prompt_logprobs: int | None = None  # likewise for the prompt
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)  # added to these tokens' logits
    keep_special: Sequence[str] = ()  # special tokens that stay in the text
    # The answer matches one of these:
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    regex: str | None = None
    grammar: str | None = None  # in llguidance's Lark

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "keep_special", tuple(self.keep_special or ()))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        self._check("temperature", Real, 0, math.inf)
        self._check("top_k", Integral, -1, math.inf)
        self._check("top_p", Real, 0, 1)
        self._check("min_p", Real, 0, 1)
        self._check("repetition_penalty", Real, 0.01, 100)
        self._check("presence_penalty", Real, -2, 2)
        self._check("frequency_penalty", Real, -2, 2)
        for name, low, high in [
            ("max_tokens", 0, math.inf),
            ("seed", -(2**63), 2**64 - 1),
            ("logprobs", 0, MAX_LOGPROBS),
            ("prompt_logprobs", 0, MAX_LOGPROBS),
        ]:
            if getattr(self, name) is not None:
                self._check(name, Integral, low, high)
        if len(self.stop) > MAX_STOP_STRINGS or not all(isinstance(text, str) and text for text in self.stop):
            raise StokerError(f"stop takes up to {MAX_STOP_STRINGS} strings, none of them empty.")
        if not all(isinstance(bias, Real) and -100 <= float(bias) <= 100 for bias in self.logit_bias.values()):
            raise StokerError("logit_bias takes token ids, each with a number from -100 to 100.")
        forms = [form for form in (self.json_schema, self.regex, self.grammar) if form is not None]
        if len(forms) + (bool(forms) and self.ignore_eos) > 1:
            raise StokerError("Give only one of json_schema, regex and grammar, and none of them with ignore_eos.")

    def _check(self, name: str, kind: type, low: float, high: float) -> None:
        value = getattr(self, name)
        if not isinstance(value, kind) or not low <= value <= high or value == math.inf:  # type: ignore[operator]
            noun = "a whole number" if kind is Integral else "a number"
            bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
            raise StokerError(f"{name} must be {noun} {bounds}, not {value!r}.")

    @property
    def has_grammar(self) -> bool:
        return (self.json_schema, self.regex, self.grammar) != (None, None, None)

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
