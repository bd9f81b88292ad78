"""How a request picks its tokens and when it stops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from stoker.errors import StokerError

MAX_LOGPROBS = 128
MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1024
MAX_SALT_CHARACTERS = 1024
USUAL_REPEAT_LAST_N = 64  # the default in llama.cpp and Ollama


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Biases and any grammar apply first, then penalties, temperature, top-k, top-p and min-p.

    Log-probabilities are the model's own, from before any of these.
    """

    max_tokens: int | None = None  # None runs to the end of the context; 0 only scores the prompt
    min_tokens: int = 0  # no stop token or stop string ends the answer before it has this many
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 keep every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the answer
    presence_penalty: float = 0.0  # on tokens of the answer
    frequency_penalty: float = 0.0  # likewise, once per occurrence
    # As in llama.cpp, all three penalties then apply to the last this many tokens, of the prompt or the answer.
    repeat_last_n: int | None = None  # 0 turns them off, and -1 is the whole context
    seed: int | None = None  # -1 is the same as None
    stop: str | Sequence[str] = ()  # the text ends before the first of these
    include_stop_str_in_output: bool = False  # the text ends after it instead
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # report each new token's, and this many alternatives
    prompt_logprobs: int | None = None  # likewise for the prompt
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)  # added to logits; -inf bans a token
    keep_special: Sequence[str] = ()  # special tokens that stay in the text
    cache_salt: str = ""  # cached and saved context is shared only between requests with the same salt
    # The answer matches one of these:
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    regex: str | None = None
    grammar: str | None = None  # in GBNF, or in llguidance's Lark

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "keep_special", tuple(self.keep_special or ()))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        object.__setattr__(self, "seed", None if self.seed == -1 else self.seed)
        self._check("min_tokens", Integral, 0, math.inf)
        self._check("temperature", Real, 0, math.inf)
        self._check("top_k", Integral, -1, math.inf)
        self._check("top_p", Real, 0, 1)
        self._check("min_p", Real, 0, 1)
        self._check("repetition_penalty", Real, 0.01, 100)
        self._check("presence_penalty", Real, -2, 2)
        self._check("frequency_penalty", Real, -2, 2)
        for name, low, high in [
            ("max_tokens", 0, math.inf),
            ("repeat_last_n", -1, math.inf),
            ("seed", -(2**63), 2**64 - 1),
            ("logprobs", 0, MAX_LOGPROBS),
            ("prompt_logprobs", 0, MAX_LOGPROBS),
        ]:
            if getattr(self, name) is not None:
                self._check(name, Integral, low, high)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise StokerError(f"min_tokens is {self.min_tokens}, which is more than max_tokens, {self.max_tokens}.")
        if not isinstance(self.cache_salt, str) or len(self.cache_salt) > MAX_SALT_CHARACTERS:
            raise StokerError(f"cache_salt must be text of up to {MAX_SALT_CHARACTERS} characters.")
        if len(self.stop) > MAX_STOP_STRINGS or not all(isinstance(text, str) and text for text in self.stop):
            raise StokerError(f"stop takes up to {MAX_STOP_STRINGS} strings, none of them empty.")
        if any(len(text) > MAX_STOP_CHARACTERS for text in self.stop):
            raise StokerError(f"A string in stop is over the limit of {MAX_STOP_CHARACTERS:,} characters.")
        if not all(isinstance(token, Integral) for token in self.stop_token_ids):
            raise StokerError("stop_token_ids takes whole numbers.")
        if not all(map(_is_bias, self.logit_bias.values())):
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
        penalties = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        return penalties != (1, 0, 0) and self.repeat_last_n != 0


def _is_bias(bias: Any) -> bool:
    return isinstance(bias, Real) and (abs(float(bias)) <= 100 or bias == -math.inf)
