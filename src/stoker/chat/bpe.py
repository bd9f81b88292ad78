"""What a BPE tokenizer needs beside its vocabulary, for the files that hold no more than that."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers


@dataclass(frozen=True)
class Pre:
    """What a file leaves unsaid about its vocabulary."""

    words: str
    nfc: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False
    first: tuple[str, ...] = ()  # splits that come before that into words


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
_DEEPSEEK = Pre(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
    first=(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+"),
)
PRES = {  # by the name that GGUF gives it
    "deepseek-v3": _DEEPSEEK,
    "glm4": Pre(_GPT4_WORDS, ignore_merges=True),
    "gpt-2": Pre(_GPT2_WORDS),
    "gpt-4o": Pre(_GPT4O_WORDS, ignore_merges=True),
    "joyai-llm": _DEEPSEEK,  # the name in DeepSeek-V4's files
    "kimi-k2": Pre(_KIMI_WORDS, ignore_merges=True),
    "llama-bpe": Pre(_GPT4_WORDS, ignore_merges=True, add_bos=True),
    "olmo": Pre(_GPT2_WORDS, nfc=True),
    "qwen2": Pre(_GPT4_WORDS.replace("{1,3}", ""), nfc=True),
    "qwen35": Pre(_QWEN35_WORDS, nfc=True),
    "refact": Pre(_GPT2_WORDS),  # llama.cpp splits off digits first, but Granite's own tokenizer does not
}


def make_byte_level(backend: Tokenizer, pre: Pre) -> None:
    backend.model.ignore_merges = pre.ignore_merges
    if pre.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in (*pre.first, pre.words)]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()


def merges_of(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken join the two neighbours that make the best piece, so each cut of a piece is a merge.

    The best piece comes first.
    """
    known, lengths = set(pieces), set(map(len, pieces))  # trying each cut of one very long piece would take minutes
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if cut in lengths and piece[:cut] in known and piece[cut:] in known
    ]
