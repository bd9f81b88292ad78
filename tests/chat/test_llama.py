"""Llama 3 has no dialect of its own: it chats as its template says, and is refused tools."""

import pytest
from tokenizers import AddedToken, pre_tokenizers
from transformers import GPT2Tokenizer

from stoker import StokerError
from stoker.chat.conversation import Call, Conversation, Message, Tool
from stoker.chat.format import ChatFormat
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.chat.tokenizer import Tokenizer
from tests.support.models.chat_models import prompt_text, published

MARKERS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "Why?")]


@pytest.mark.parametrize("template", ["llama3", "llama3_1", "llama3_2"])
def test_llama_3_chats_as_in_transformers_and_is_refused_tools(tmp_path, template):
    theirs = GPT2Tokenizer({byte: id_ for id_, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    theirs.add_tokens([AddedToken(marker, special=True, normalized=False) for marker in MARKERS])
    theirs.bos_token, theirs.eos_token, theirs.chat_template = MARKERS[0], MARKERS[-1], published(template)
    theirs.save_pretrained(tmp_path)
    form, day = ChatFormat(Tokenizer(tmp_path, len(theirs), set(), False)), {"date_string": "1 May 2025"}

    messages, fields = [Message(*turn) for turn in TURNS], [{"role": role, "content": text} for role, text in TURNS]
    ours = form.prepare(Conversation(messages, variables=day), AnswerConstraints(), 4096).prompt
    assert ours == theirs.apply_chat_template(fields, add_generation_prompt=True, **day).input_ids
    with pytest.raises(StokerError, match="cannot use tools"):
        form.render(Conversation(messages, [Tool("f")]))

    # These templates refuse two calls in one message, which a conversation begun with another model may have.
    calls = [Call("first_tool", "{}", "a"), Call("second_tool", "{}", "b")]
    earlier = [Message("assistant", "Looking.", calls=calls), Message("tool", "Sunny", call_id="a")]
    prompt = prompt_text(form, Conversation([*messages, *earlier]))
    assert all(word in prompt for word in ("Looking.", "first_tool", "second_tool", "Sunny"))
