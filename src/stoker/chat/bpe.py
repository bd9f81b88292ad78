"""The pre-tokenizers and merges of BPE tokenizers, for file formats that hold little more than a vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    """How a family splits text before BPE, with the other settings that GGUF implies by a pre-tokenizer's name."""

    words: str  # a regex that matches one word
    nfc: bool = False  # text is normalised to Unicode's NFC first
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False
    first: tuple[str, ...] = ()  # regexes that split the text before `words` does


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT4_WORDS = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
_GPT4O_WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
)
_QWEN35_WORDS = _CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _BLANKS
_KIMI_UPPER, _KIMI_LOWER = (letters[:-1] + r"&&[^\p{Han}]]" for letters in (_UPPER, _LOWER))
_KIMI_WORDS = r"\p{Han}+|" + _GPT4O_WORDS.replace(_UPPER, _KIMI_UPPER).replace(_LOWER, _KIMI_LOWER).replace("/", "")
_DEEPSEEK = PreTokenizer(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
    first=(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+"),
)
PRE_TOKENIZERS = {  # by their names in GGUF
    "deepseek-v3": _DEEPSEEK,
    "glm4": PreTokenizer(_GPT4_WORDS, ignore_merges=True),
    "gpt-2": PreTokenizer(_GPT2_WORDS),
    "gpt-4o": PreTokenizer(_GPT4O_WORDS, ignore_merges=True),
    "joyai-llm": _DEEPSEEK,  # the name in DeepSeek-V4's files
    "kimi-k2": PreTokenizer(_KIMI_WORDS, ignore_merges=True),
    **dict.fromkeys(["llama-bpe", "llama-v3", "llama3"], PreTokenizer(_GPT4_WORDS, ignore_merges=True, add_bos=True)),
    "olmo": PreTokenizer(_GPT2_WORDS, nfc=True),
    "qwen2": PreTokenizer(_GPT4_WORDS.replace("{1,3}", ""), nfc=True),
    "qwen35": PreTokenizer(_QWEN35_WORDS, nfc=True),
    "refact": PreTokenizer(_GPT2_WORDS),  # llama.cpp splits off digits first, but Granite's own tokenizer does not
    "smollm": PreTokenizer(_GPT2_WORDS, first=(r"\p{N}",)),
}


def make_byte_level(backend: Tokenizer, pre: PreTokenizer) -> None:
    backend.model.ignore_merges = pre.ignore_merges
    if pre.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in (*pre.first, pre.words)]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()


def merges_of(tokens_by_rank: Sequence[str]) -> list[tuple[str, str]]:
    """Derives BPE merges from a vocabulary that is sorted with the best token first.

    SentencePiece and tiktoken join the two neighbours that make the best token, so every way to split a token into two
    others is a merge.
    """
    known = set(tokens_by_rank)
    lengths = set(map(len, tokens_by_rank))  # looking up every split of one very long token would take minutes
    return [
        (token[:cut], token[cut:])
        for token in tokens_by_rank
        for cut in range(1, len(token))
        if cut in lengths and token[:cut] in known and token[cut:] in known
    ]
