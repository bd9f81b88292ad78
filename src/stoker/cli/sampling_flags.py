"""The flags that change a model's recommended sampling settings."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from stoker.options import declare
from stoker.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    """Each field is the one of that name in `Sampling`, and its aliases are llama-server's names."""

    HELP_SECTION: ClassVar = "Sampling (unset: what the checkpoint recommends)"

    max_tokens: int | None = declare(
        None, "Longest answer. Unset, the rest of the context.", aliases=("--n-predict", "--predict")
    )
    temperature: float | None = declare(None, "0 always takes the likeliest token.", aliases=("--temp",))
    top_k: int | None = declare(None, "Keep this many tokens; 0 keeps all.")
    top_p: float | None = declare(None, "Keep the likeliest tokens up to this probability.")
    min_p: float | None = declare(None, "Drop tokens below this share of the likeliest.")
    repetition_penalty: float | None = declare(None, "On the prompt and the answer.")
    presence_penalty: float | None = declare(None, "On tokens already in the answer.")
    frequency_penalty: float | None = declare(None, "On each occurrence in the answer.")
    seed: int | None = declare(None, "Makes sampling repeatable.")

    def __post_init__(self) -> None:
        Sampling(**self.given())  # refuse a bad flag before the model loads

    def given(self) -> dict[str, Any]:
        """Returns keywords for `Sampling`, to be laid over the model's own."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.repetition_penalty is not None:
            given["repeat_last_n"] = None  # the flag's penalty has no window, even if the checkpoint's own does
        return given
