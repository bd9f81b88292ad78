"""A made-up tokenizer and a chat template in Qwen's style, so that a random model can take grammars and tools."""

import random
import string

import gguf
from tokenizers.pre_tokenizers import ByteLevel

_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_SPACE = "\u0120"  # a space, as byte-level BPE spells it
_LONGEST_STEM_BYTES = 7

_CHAT_TEMPLATE = """\
{%- if tools %}<|im_start|>system
You have these tools: {{ tools | tojson }}
Call one like this:
<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
<think>
{% if enable_thinking is false %}
</think>

{% endif %}
{%- endif %}"""


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Adds a byte-level tokenizer of `size` tokens to the file. It has one merge, so prompts are spelt in bytes."""
    words = _words(size - len(_CONTROL_TOKENS) - len(_MARKERS))
    tokens = [*words, *_CONTROL_TOKENS, *_MARKERS]
    types = [gguf.TokenType.NORMAL] * len(words)
    types += [gguf.TokenType.CONTROL] * len(_CONTROL_TOKENS) + [gguf.TokenType.USER_DEFINED] * len(_MARKERS)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(["h e"])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_chat_template(_CHAT_TEMPLATE)


def _words(count: int) -> list[str]:
    """Returns the 256 bytes, and then made-up words.

    A grammar's mask is computed by a walk over the vocabulary's trie, so the trie's size matters. As in a trained BPE
    vocabulary, each word here extends an earlier one by a few letters, which gives about two nodes for each token.
    """
    rng = random.Random(0)
    words = dict.fromkeys([*sorted(ByteLevel.alphabet()), "he"])
    stems = [start + letter for start in ("", _SPACE) for letter in string.ascii_letters]
    while len(words) < count:
        word = rng.choice(stems) + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 3)))
        if word not in words:
            words[word] = None
            if len(word) <= _LONGEST_STEM_BYTES:
                stems.append(word)
    return list(words)
