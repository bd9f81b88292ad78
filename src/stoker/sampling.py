"""How a request picks its tokens and when it stops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from stoker.errors import StokerError

MAX_LOGPROBS = 128
MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1024
MAX_SALT_CHARACTERS = 1024
USUAL_REPEAT_LAST_N = 64  # the default in llama.cpp and Ollama


def _integer(default: int | None, low: int, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (Integral, low, high)})


def _real(default: float, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (Real, low, high)})


@dataclass(frozen=True)
class ReasoningBudget:
    """A limit on an answer's reasoning, with what the engine must know of the dialect in order to enforce it."""

    tokens: int
    is_reasoning: bool  # the prompt has opened a thought
    opener: str  # a regex for the text that opens one
    closers: tuple[str, ...]  # each of these texts ends one
    closing: tuple[tuple[int, ...], ...]  # for each token of a forced end, the ids that it may have


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """One request's settings. Log-probabilities are the model's own, before any setting has changed the logits.

    Biases and any grammar apply first, then penalties, temperature, top-k, top-p and min-p.
    """

    max_tokens: int | None = _integer(None, 0)  # None runs to the end of the context; 0 only scores the prompt
    min_tokens: int = _integer(0, 0)  # no stop token or stop string ends the answer before it has this many
    temperature: float = _real(1.0, 0)  # 0 is greedy
    top_k: int = _integer(0, -1)  # 0 and -1 keep every token
    top_p: float = _real(1.0, 0, 1)
    min_p: float = _real(0.0, 0, 1)
    repetition_penalty: float = _real(1.0, 0.01, 100)  # for tokens in the prompt or the answer
    presence_penalty: float = _real(0.0, -2, 2)  # for tokens in the answer
    frequency_penalty: float = _real(0.0, -2, 2)  # for each time that a token occurs in the answer
    # If set, all three penalties count only the last N tokens of the prompt and the answer, as in llama.cpp.
    repeat_last_n: int | None = _integer(None, -1)  # 0 disables the penalties, and -1 is the whole context
    seed: int | None = _integer(None, -(2**63), 2**64 - 1)  # -1 is the same as None
    stop: str | Sequence[str] = ()  # the text ends before the first of these
    include_stop_str_in_output: bool = False  # end the text after the stop string instead
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = _integer(None, 0, MAX_LOGPROBS)  # report each new token's, and this many alternatives
    prompt_logprobs: int | None = _integer(None, 0, MAX_LOGPROBS)  # the same for each token of the prompt
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)  # added to logits; -inf bans a token
    keep_special: Sequence[str] = ()  # special tokens that stay in the text
    cache_salt: str = ""  # cached and saved context is shared only between requests with the same salt
    # At most one of these three may constrain the answer.
    json_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    regex: str | None = None
    grammar: str | None = None  # in GBNF, or in llguidance's Lark
    # The server and `stoker run` set this from a chat's dialect. It is not a part of the public API.
    reasoning_budget: ReasoningBudget | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "keep_special", tuple(self.keep_special or ()))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        object.__setattr__(self, "seed", None if self.seed == -1 else self.seed)
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.metadata and value is not setting.default:
                _check_range(setting.name, value, *setting.metadata["range"])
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

    @property
    def has_grammar(self) -> bool:
        return (self.json_schema, self.regex, self.grammar) != (None, None, None)

    @property
    def has_penalties(self) -> bool:
        penalties = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        return penalties != (1, 0, 0) and self.repeat_last_n != 0


def _check_range(name: str, value: Any, kind: type, low: float, high: float) -> None:
    if not isinstance(value, kind) or not low <= value <= high or value == math.inf:  # type: ignore[operator]
        noun = "a whole number" if kind is Integral else "a number"
        bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise StokerError(f"{name} must be {noun} {bounds}, not {value!r}.")


def _is_bias(bias: Any) -> bool:
    # Real covers float and int too, but is several times slower to check, and there may be a bias for every token.
    return isinstance(bias, (float, int, Real)) and (abs(float(bias)) <= 100 or bias == -math.inf)
