"""What a server or `stoker run` uses for each setting that a request leaves out. Each field is a flag.

The names and aliases are llama-server's, where it has them. `--help` imports this module, so it must stay light.
"""

import json
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from stoker.errors import StokerError
from stoker.options import CHAT_SECTION, check_fields, declare
from stoker.sampling import USUAL_REPEAT_LAST_N, Sampling

if TYPE_CHECKING:
    from stoker.chat.conversation import Conversation

MAX_BUDGET_MESSAGE_CHARACTERS = 4096
_SWITCHES = "enable_thinking", "thinking"  # the names that templates have for the variable that turns reasoning on
# The variables with which the templates of Qwen, GLM and DeepSeek-V4 keep the reasoning of earlier turns.
_PRESERVING = {"preserve_thinking": True, "clear_thinking": False, "drop_thinking": False}
_SWITCH_WORDS = {"true": "on", "1": "on", "enabled": "on", "false": "off", "0": "off", "disabled": "off"}


@dataclass(frozen=True, kw_only=True)
class SamplingDefaults:
    """Each field means what it does in a request."""

    HELP_SECTION: ClassVar = "Sampling (unset: what the checkpoint recommends)"

    max_tokens: int | None = declare(
        None, "Longest answer. Unset or -1, the rest of the context.", aliases=("--n-predict", "--predict")
    )
    temperature: float | None = declare(None, "0 always takes the likeliest token.", aliases=("--temp",))
    top_k: int | None = declare(None, "Keep this many tokens; 0 keeps all.")
    top_p: float | None = declare(None, "Keep the likeliest tokens up to this probability.")
    min_p: float | None = declare(None, "Drop tokens below this share of the likeliest.")
    repetition_penalty: float | None = declare(None, "On the prompt and the answer.")
    repeat_penalty: float | None = declare(None, f"The same, on only the last {USUAL_REPEAT_LAST_N} tokens.")
    repeat_last_n: int | None = declare(None, "All penalties count only this many of the last tokens.")
    presence_penalty: float | None = declare(None, "On tokens already in the answer.")
    frequency_penalty: float | None = declare(None, "On each occurrence in the answer.")
    seed: int | None = declare(None, "Makes sampling repeatable.")

    def __post_init__(self) -> None:
        if self.repeat_penalty is not None and self.repetition_penalty is not None:
            raise StokerError("Give only one of --repeat-penalty and --repetition-penalty.")
        Sampling(**self.given())  # refuse a bad flag before the model loads

    def given(self) -> dict[str, Any]:
        """Returns keywords for `Sampling`, to be laid over the checkpoint's own."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.max_tokens in (-1, -2):  # llama-server's two ways to say that there is no limit
            given["max_tokens"] = None
        if self.repeat_penalty is not None:
            given["repetition_penalty"] = given.pop("repeat_penalty")
            given.setdefault("repeat_last_n", USUAL_REPEAT_LAST_N)
        elif self.repetition_penalty is not None:
            given.setdefault("repeat_last_n", None)  # even if the checkpoint's own penalty has a window
        return given


@dataclass(frozen=True, kw_only=True)
class ChatDefaults:
    """How the model reasons, and what its chat template is told."""

    HELP_SECTION: ClassVar = CHAT_SECTION

    reasoning: str = declare(
        "auto", "Whether the model thinks, unless a request turns that on or off.", choices=("auto", "on", "off")
    )
    reasoning_effort: str | None = declare(
        None, "How hard it thinks, if its template asks.", choices=("minimal", "low", "medium", "high", "xhigh", "max")
    )
    reasoning_budget: int | None = declare(
        None, "Close the reasoning after this many tokens, so that the answer follows.", least=-1, tokens=True
    )
    reasoning_budget_message: str | None = declare(None, "Text that ends reasoning which the budget cuts short.")
    reasoning_preserve: bool = declare(
        False, "Keep earlier turns' reasoning in the prompt, so that a new question reuses all of the context."
    )
    chat_template_kwargs: str | None = declare(
        None, """Variables for the template, such as '{"preserve_thinking": true}'.""", placeholder="JSON"
    )
    chat_template_date: str | None = declare(
        None, "The date that the template prints, such as 2026-01-31. Unset, today's.", placeholder="DATE"
    )

    def __post_init__(self) -> None:
        word = str(self.reasoning).strip().lower()
        object.__setattr__(self, "reasoning", _SWITCH_WORDS.get(word, word))
        check_fields(self)
        if len(self.reasoning_budget_message or "") > MAX_BUDGET_MESSAGE_CHARACTERS:
            raise StokerError(f"--reasoning-budget-message takes up to {MAX_BUDGET_MESSAGE_CHARACTERS} characters.")
        _ = self.variables, self.pinned_date  # refuse a bad flag before the model loads

    @cached_property
    def variables(self) -> dict[str, Any]:
        try:
            given = json.loads(self.chat_template_kwargs or "{}")
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise StokerError(
                """--chat-template-kwargs needs a JSON object in single quotes, such as '{"preserve_thinking": """
                f"true}}', not {str(self.chat_template_kwargs)[:200]!r}."
            )
        return (_PRESERVING if self.reasoning_preserve else {}) | given

    @cached_property
    def pinned_date(self) -> date | None:
        try:
            return None if self.chat_template_date is None else date.fromisoformat(self.chat_template_date.strip())
        except ValueError:
            raise StokerError(
                f"--chat-template-date needs a year, month and day, as in 2026-01-31, not {self.chat_template_date!r}."
            ) from None

    @property
    def thinking(self) -> bool | None:
        """Whether thinking is on or off by default, through --reasoning or the template's own variable."""
        if self.reasoning != "auto":
            return self.reasoning == "on"
        return next((value for name in _SWITCHES if isinstance(value := self.variables.get(name), bool)), None)

    def applied(self, conversation: "Conversation") -> "Conversation":
        """Returns the conversation with these defaults for whatever its request has left open.

        An effort alone does not turn on thinking that is off by default, since agents send one with every request.
        """
        thinking, effort, variables = conversation.thinking, conversation.effort, dict(self.variables)
        is_switched = any(name in conversation.variables for name in _SWITCHES)
        if self.thinking is not None:
            variables = {name: value for name, value in variables.items() if name not in _SWITCHES}
            if (thinking is None or conversation.is_thinking_implied) and not is_switched:
                thinking = self.thinking and effort != "none"
                effort = effort if thinking else None
        if effort or thinking is False:
            variables.pop("reasoning_effort", None)
        else:
            effort = self.reasoning_effort
        if self.pinned_date:
            variables["strftime_now"] = self.pinned_date  # `ChatTemplate` makes the function of this name give it
        budget = conversation.reasoning_budget
        return replace(
            conversation,
            thinking=thinking,
            effort=effort,
            variables=variables | dict(conversation.variables),
            reasoning_budget=self.reasoning_budget if budget is None or budget < 0 else budget,
            budget_message=conversation.budget_message or self.reasoning_budget_message or "",
        )
