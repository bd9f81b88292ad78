"""Reasoning that comes back at the start of an assistant message's text, as `LLM.chat` returns it."""

from typing import NamedTuple

from stoker.chat.control import as_control_tokens

_TAGS = ("<think>", "</think>"), ("<|channel>thought", "<channel|>")


class InlineReasoning(NamedTuple):
    """A message's text in four parts, which add up to it."""

    opening: str  # with any white space before the tag; empty if the prompt had opened the reasoning
    reasoning: str
    closing: str  # empty if the reasoning goes on to the end
    answer: str

    @property
    def with_real_tags(self) -> str:
        return as_control_tokens(self.opening) + self.reasoning + as_control_tokens(self.closing) + self.answer


def inline_reasoning(text: str, template: str, generation_prompt: str = "") -> InlineReasoning | None:
    """None unless the text starts with reasoning in the template's tags, or `generation_prompt` opens reasoning."""
    for opening, closing in _TAGS:
        if text.lstrip().startswith(opening) and closing in template:
            end = text.index(opening) + len(opening)
            return InlineReasoning(text[:end], *text[end:].partition(closing))
        if generation_prompt.rstrip().endswith(opening) and closing in text:
            return InlineReasoning("", *text.partition(closing))
    return None
