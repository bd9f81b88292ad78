"""The sampling fields of every API, under OpenAI's, vLLM's, llama-server's and Ollama's names."""

import math
import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from stoker.chat.conversation import Json
from stoker.sampling import USUAL_REPEAT_LAST_N, Sampling
from stoker.server.body import Fields, Items, Unsupported, at_most, check_length
from stoker.server.errors import RequestError
from stoker.server.fields import unsupported

MAX_STOP_TOKENS = 4096
MAX_BIASES = 2**18  # a whole vocabulary
# Of those that a request gives, the first wins.
_LENGTH_FIELDS = "n_predict", "num_predict", "max_output_tokens", "max_completion_tokens", "max_tokens"


def documented_range(minimum: float, maximum: float | None = None) -> Any:
    """States a range in the OpenAPI schema only. `Sampling` enforces it."""
    bounds: Json = {"minimum": minimum} if maximum is None else {"minimum": minimum, "maximum": maximum}
    return Field(json_schema_extra=bounds)


class SamplingOptions(Fields):
    """The sampling fields, which may stand at the top level of a request or in Ollama's `options`."""

    unsupported: ClassVar[Unsupported] = unsupported.SAMPLERS

    # As in `Sampling`, which checks their ranges:
    temperature: Annotated[float | None, documented_range(0)] = None
    top_k: Annotated[int | None, documented_range(-1)] = None
    top_p: Annotated[float | None, documented_range(0, 1)] = None
    min_p: Annotated[float | None, documented_range(0, 1)] = None
    repetition_penalty: Annotated[float | None, documented_range(0.01, 100)] = None
    presence_penalty: Annotated[float | None, documented_range(-2, 2)] = None
    frequency_penalty: Annotated[float | None, documented_range(-2, 2)] = None
    repeat_last_n: Annotated[int | None, documented_range(-1)] = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    min_tokens: Annotated[int | None, documented_range(0)] = None
    stop: Items[str] | None = None
    include_stop_str_in_output: bool | None = None
    stop_token_ids: Annotated[Items[int], at_most(MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None

    # Names for the limit on an answer's tokens. A negative number means no limit.
    max_tokens: Annotated[int, Field(ge=-1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=-1)] | None = None
    n_predict: Annotated[int, Field(ge=-2)] | None = None
    num_predict: Annotated[int, Field(ge=-2)] | None = None

    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None  # on the last `repeat_last_n` tokens
    cache_prompt: bool = True

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _stop_list(cls, stop: Any) -> Any:
        """Takes one string or a list, and drops empty strings, which settings pages send to mean none."""
        stops = [stop] if isinstance(stop, str) else stop
        return [text for text in stops if text != ""] if isinstance(stops, list) else stops

    @field_validator("logit_bias", mode="plain", json_schema_input_type=dict[int, float] | list[tuple[int, float]])
    @classmethod
    def _biases(cls, given: Any) -> dict[int, float]:
        """Takes OpenAI's object or llama-server's list of pairs, in which `false` bans a token."""
        check_length(given, MAX_BIASES)
        biases: dict[int, float] = defaultdict(float)
        for pair in given.items() if isinstance(given, dict) else given if isinstance(given, list) else [None]:
            match pair:
                case [int() | str() as token, int() | float() as bias] if str(token).isdecimal() and bias is not True:
                    biases[int(token)] += -math.inf if bias is False else min(max(bias, -1e9), 1e9)
                case _:
                    raise ValueError("It takes token ids, not text, each with a number or false")
        return dict(biases)

    def settings(self) -> Json:
        """Returns the fields that the request gave, as keywords for `Sampling`."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        settings = {name: value for name, value in given.items() if name in _SAME_IN_SAMPLING}
        if lengths := [given[name] for name in _LENGTH_FIELDS if name in given]:
            settings["max_tokens"] = None if lengths[0] < 0 else lengths[0]
        if self.repeat_penalty is not None:
            if settings.setdefault("repetition_penalty", self.repeat_penalty) != self.repeat_penalty:
                raise RequestError("Give only one of repeat_penalty and repetition_penalty.", param="repeat_penalty")
            settings.setdefault("repeat_last_n", USUAL_REPEAT_LAST_N)
        elif self.repetition_penalty is not None:
            settings.setdefault("repeat_last_n", None)  # even if the checkpoint's own penalty has a window
        if not self.cache_prompt:
            settings["cache_salt"] = secrets.token_hex()
        return settings


_SAME_IN_SAMPLING = SamplingOptions.model_fields.keys() & {field.name for field in fields(Sampling)}


class SamplingFields(SamplingOptions):
    options: SamplingOptions = SamplingOptions()

    def sampling(self, defaults: Mapping[str, Any], **overrides: Any) -> Sampling:
        return Sampling(**{**defaults, **self.options.settings(), **self.settings(), **overrides})
