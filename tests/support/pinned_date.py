"""Granite's chat template prints today's date. Tests of its real weights pin it, so their prompts never change."""

from stoker.chat.conversation import Conversation, Message
from stoker.chat.defaults import ChatDefaults
from stoker.llm import chat_format

PINNED_DATE = ChatDefaults(chat_template_date="2027-01-01")


def chat_prompts(llm, questions):
    """Returns, for each question, the tokens of a chat that asks it on the pinned date."""
    form = chat_format(llm, "auto", PINNED_DATE)
    encode = form.image_marks(llm.max_model_len).encode
    return [encode(form.render(Conversation([Message("user", question)]))) for question in questions]
