"""Builds a tokenizer from the vocabulary in a GGUF file's metadata."""

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from stoker.chat.bpe import PRE_TOKENIZERS, PreTokenizer, make_byte_level, merges_of
from stoker.checkpoint.gguf.metadata import Metadata

# A file names one end token, where a model's generation config may have listed several.
# So these count as end tokens too. gpt-oss's <|end|> is not among them: it closes only the reasoning.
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
# These end an answer only for one tokenizer model or pre-tokenizer. In other families they may mean something else.
_FAMILY_END_TOKENS = {
    "gemma4": ("<eos>", "<turn|>", "<|tool_response>"),
    "glm4": ("<|user|>", "<|observation|>"),
    "kimi-k2": ("[EOS]", "[EOT]"),
}
_SPACE = "\u2581"
_MAX_TOKEN_CHARACTERS = 1 << 14  # without a limit, a few tokens could decode to gigabytes


def gguf_tokenizer(metadata: Metadata) -> "transformers.PreTrainedTokenizerFast | None":
    """Returns the file's tokenizer, or None if the file has no vocabulary."""
    model = metadata.get("tokenizer.ggml.model", str, "none")
    if model in ("none", "no_vocab"):
        return None
    tokens, types = _vocabulary(metadata)
    if model == "gpt2":
        pre = _pre_tokenizer(metadata)
        backend, add_bos = _bpe(metadata, tokens, _merges(metadata)), pre.add_bos
        make_byte_level(backend, pre)
    elif model == "llama":
        backend, add_bos = _sentencepiece(metadata, tokens, types), True
    elif model == "gemma4":
        backend, add_bos = _character_bpe(metadata, tokens, types, _merges(metadata), space_first=False), True
    else:
        raise metadata.invalid(f"its tokenizer model is {model!r}, and we have gpt2, llama and gemma4")
    # These are in the vocabulary already, so they keep their ids.
    backend.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    try:
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token=_named_token(metadata, tokens, "bos"),
            eos_token=_named_token(metadata, tokens, "eos"),
            # The first Gemma 4 files ask for no start token, but the model writes nonsense without one.
            add_bos_token=metadata.get("tokenizer.ggml.add_bos_token", bool, add_bos) or model == "gemma4",
            add_eos_token=metadata.get("tokenizer.ggml.add_eos_token", bool, False),
            chat_template=metadata.get("tokenizer.chat_template", str, "") or None,
        )
    except ValueError as error:  # for example, if the start or end token is blank
        raise metadata.invalid(f"its start or end token cannot be added to a prompt ({error})") from None


def gguf_end_ids(metadata: Metadata) -> set[int]:
    named = {metadata.get(f"tokenizer.ggml.{role}_token_id", int, -1) for role in ("eos", "eot", "eom")}
    kinds = (metadata.get(f"tokenizer.ggml.{key}", str, "") for key in ("model", "pre"))
    of_family = {token for kind in kinds for token in _FAMILY_END_TOKENS.get(kind, ())}
    known = {
        id_
        for id_, (token, kind) in enumerate(zip(*_vocabulary(metadata), strict=True))
        if (kind == TokenType.CONTROL and token in _END_TOKENS) or token in of_family
    }
    return (named | known) - {-1}


def _vocabulary(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Returns the tokens and their types, without the unused ones that pad the list to the embedding's size."""
    tokens = metadata.array("tokenizer.ggml.tokens", str, [])
    types = metadata.array("tokenizer.ggml.token_type", int, [int(TokenType.NORMAL)] * len(tokens))
    if len(types) != len(tokens):
        raise metadata.invalid(f"it has {len(tokens)} tokens but {len(types)} token types")
    if (longest := max(map(len, tokens), default=0)) > _MAX_TOKEN_CHARACTERS:
        raise metadata.invalid(f"it has a token of {longest} characters, and the limit is {_MAX_TOKEN_CHARACTERS}")
    count = max((id_ + 1 for id_, kind in enumerate(types) if kind != TokenType.UNUSED), default=0)
    return tokens[:count], types[:count]


def _named_token(metadata: Metadata, tokens: list[str], role: str) -> str | None:
    key = f"tokenizer.ggml.{role}_token_id"
    if key not in metadata.values:
        return None
    if not 0 <= (id_ := metadata.get(key, int)) < len(tokens):
        raise metadata.invalid(f"{key} is {id_}, but there are {len(tokens)} tokens")
    return tokens[id_]


def _pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    if (name := metadata.get("tokenizer.ggml.pre", str)) not in PRE_TOKENIZERS:
        raise metadata.invalid(f"its pre-tokenizer is {name!r}, and we have {', '.join(PRE_TOKENIZERS)}")
    return PRE_TOKENIZERS[name]


def _merges(metadata: Metadata) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in metadata.array("tokenizer.ggml.merges", str)]


def _sentencepiece(metadata: Metadata, tokens: list[str], types: list[int]) -> Tokenizer:
    scores = metadata.array("tokenizer.ggml.scores", float)
    if len(scores) < len(tokens):
        raise metadata.invalid(f"it has {len(tokens)} tokens but {len(scores)} scores")
    score_of = {
        token: score for token, kind, score in zip(tokens, types, scores, strict=False) if kind == TokenType.NORMAL
    }
    merges = merges_of(sorted(score_of, key=lambda token: -score_of[token]))
    return _character_bpe(metadata, tokens, types, merges, space_first=True)


def _character_bpe(
    metadata: Metadata, tokens: list[str], types: list[int], merges: list[tuple[str, str]], *, space_first: bool
) -> Tokenizer:
    """Builds SentencePiece's kind of BPE: over characters, with U+2581 for a space and bytes for unknown characters."""
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    backend = _bpe(metadata, tokens, merges, byte_fallback=True, unk_token=unknown)
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, space_first):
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
