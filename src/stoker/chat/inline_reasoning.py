"""Finds reasoning that a client sends back in tags at the start of a message's text, as `LLM.chat` returns it."""

from typing import NamedTuple

from stoker.chat.control import as_control_tokens
from stoker.chat.parsing.thoughts import THOUGHT_SYNTAXES


class InlineReasoning(NamedTuple):
    """A message's text in four parts, which add up to it."""

    opening: str  # with any white space before the tag; empty if the prompt had opened the reasoning
    reasoning: str
    closing: str  # empty if the reasoning goes on to the end
    answer: str

    @property
    def with_real_tags(self) -> str:
        """The text, with its two tags made control tokens."""
        return as_control_tokens(self.opening) + self.reasoning + as_control_tokens(self.closing) + self.answer


def inline_reasoning(text: str, template: str, generation_prompt: str = "") -> InlineReasoning | None:
    """Splits the text if it starts with the template's opening tag, or if `generation_prompt` ends with that tag."""
    for opening, closing in ((syntax.opening, syntax.closing) for syntax in THOUGHT_SYNTAXES):
        if text.lstrip().startswith(opening) and closing in template:
            end = text.index(opening) + len(opening)
            return InlineReasoning(text[:end], *text[end:].partition(closing))
        if generation_prompt.rstrip().endswith(opening) and closing in text:
            return InlineReasoning("", *text.partition(closing))
    return None
