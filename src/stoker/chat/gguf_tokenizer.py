"""The tokenizer that a GGUF file's vocabulary stands for."""

from dataclasses import dataclass

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from stoker.checkpoint.gguf.metadata import Metadata


@dataclass(frozen=True)
class _Pre:
    """What a file leaves unsaid when it names its pre-tokenizer."""

    words: str
    nfc: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False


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
_PRES = {
    "gpt-2": _Pre(_GPT2_WORDS),
    "gpt-4o": _Pre(_GPT4O_WORDS, ignore_merges=True),
    "llama-bpe": _Pre(_GPT4_WORDS, ignore_merges=True, add_bos=True),
    "olmo": _Pre(_GPT2_WORDS, nfc=True),
    "qwen2": _Pre(_GPT4_WORDS.replace("{1,3}", ""), nfc=True),
    "qwen35": _Pre(_QWEN35_WORDS, nfc=True),
    "refact": _Pre(_GPT2_WORDS),  # llama.cpp splits off digits first, but Granite's own tokenizer does not
}

# A file names one end token, where a model's generation config may have listed several.
# gpt-oss's <|end|> is not one: it closes the reasoning, and the answer follows.
_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "</s>",
)
_SPACE = "\u2581"


def gguf_tokenizer(metadata: Metadata) -> "transformers.PreTrainedTokenizerFast | None":
    """None if the file has no vocabulary."""
    model = metadata.get("tokenizer.ggml.model", str, "none")
    if model in ("none", "no_vocab"):
        return None
    tokens, types = _vocabulary(metadata)
    if model == "gpt2":
        pre = _pre(metadata)
        backend, add_bos = _byte_level(metadata, tokens, pre), pre.add_bos
    elif model == "llama":
        backend, add_bos = _sentencepiece(metadata, tokens, types), True
    else:
        raise metadata.invalid(f"its tokenizer model is {model!r}, and we have gpt2 and llama")
    # These are in the vocabulary already, so they keep their ids.
    backend.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=_named_token(metadata, tokens, "bos"),
        eos_token=_named_token(metadata, tokens, "eos"),
        add_bos_token=metadata.get("tokenizer.ggml.add_bos_token", bool, add_bos),
        add_eos_token=metadata.get("tokenizer.ggml.add_eos_token", bool, False),
        chat_template=metadata.get("tokenizer.chat_template", str, "") or None,
    )


def gguf_end_ids(metadata: Metadata) -> set[int]:
    named = {metadata.get(f"tokenizer.ggml.{role}_token_id", int, -1) for role in ("eos", "eot", "eom")}
    known = {
        id_
        for id_, (token, kind) in enumerate(zip(*_vocabulary(metadata), strict=True))
        if kind == TokenType.CONTROL and token in _END_TOKENS
    }
    return (named | known) - {-1}


def _vocabulary(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Without the made-up tokens that pad it to the embedding's height, which have no text."""
    tokens = metadata.array("tokenizer.ggml.tokens", str, [])
    types = metadata.array("tokenizer.ggml.token_type", int, [int(TokenType.NORMAL)] * len(tokens))
    if len(types) != len(tokens):
        raise metadata.invalid(f"it has {len(tokens)} tokens but {len(types)} token types")
    count = max((id_ + 1 for id_, kind in enumerate(types) if kind != TokenType.UNUSED), default=0)
    return tokens[:count], types[:count]


def _named_token(metadata: Metadata, tokens: list[str], role: str) -> str | None:
    key = f"tokenizer.ggml.{role}_token_id"
    if key not in metadata.values:
        return None
    if not 0 <= (id_ := metadata.get(key, int)) < len(tokens):
        raise metadata.invalid(f"{key} is {id_}, but there are {len(tokens)} tokens")
    return tokens[id_]


def _pre(metadata: Metadata) -> _Pre:
    if (name := metadata.get("tokenizer.ggml.pre", str)) not in _PRES:
        raise metadata.invalid(f"its pre-tokenizer is {name!r}, and we have {', '.join(_PRES)}")
    return _PRES[name]


def _byte_level(metadata: Metadata, tokens: list[str], pre: _Pre) -> Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in metadata.array("tokenizer.ggml.merges", str)]
    backend = _bpe(metadata, tokens, merges, ignore_merges=pre.ignore_merges)
    if pre.nfc:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pre.words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: Metadata, tokens: list[str], types: list[int]) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scoring piece, so each cut of a piece is a merge."""
    scores = metadata.array("tokenizer.ggml.scores", float)
    if len(scores) < len(tokens):
        raise metadata.invalid(f"it has {len(tokens)} tokens but {len(scores)} scores")
    pieces = {
        token: score for token, kind, score in zip(tokens, types, scores, strict=False) if kind == TokenType.NORMAL
    }
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -pieces[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    backend = _bpe(metadata, tokens, merges, byte_fallback=True, unk_token=unknown)
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, True):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend


def _bpe(metadata: Metadata, tokens: list[str], merges: list[tuple[str, str]], **settings: object) -> Tokenizer:
    ids = {token: id_ for id_, token in enumerate(tokens)}
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise metadata.invalid(f"its tokenizer merges {left!r} and {right!r}, which its vocabulary lacks")
    return Tokenizer(models.BPE(ids, merges, **settings))
