"""Builds Kimi's tokenizer from its tiktoken file of ranked byte strings, without running the checkpoint's code.

transformers has a converter for such files, but it needs the tiktoken package to read one. The tests compare with it.
"""

from base64 import b64decode
from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken, Tokenizer, models

from stoker.chat.bpe import PRE_TOKENIZERS, make_byte_level, merges_of
from stoker.checkpoint.lfs import refuse_lfs_pointer
from stoker.checkpoint.locate import read_json
from stoker.errors import StokerError

TIKTOKEN_FILE = "tiktoken.model"
_RESERVED_IDS = 258  # this many ids follow the ranked tokens, and the config names some of them
# Byte-level BPE spells the bytes that do not print as the characters from 256 on.
_SPELLING = {byte: 256 + at for at, byte in enumerate([*range(33), *range(127, 161), 173])}


def tiktoken_tokenizer(folder: Path) -> "transformers.PreTrainedTokenizerFast":
    tokens, path = _read_tokens(folder / TIKTOKEN_FILE), folder / "tokenizer_config.json"
    config, template = read_json(path), folder / "chat_template.jinja"
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges_of(tokens)))
    make_byte_level(backend, PRE_TOKENIZERS["kimi-k2"])
    try:
        backend.add_tokens(_added_tokens(config["added_tokens_decoder"], len(tokens)))
        names = {key: config.get(key) for key in ("bos_token", "eos_token")}
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=template.read_text("utf-8-sig") if template.exists() else config.get("chat_template"),
            **{key: name["content"] if isinstance(name, dict) else name for key, name in names.items()},
        )
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise StokerError(f"{path} does not fit {TIKTOKEN_FILE} ({error!r}).") from None


def _read_tokens(path: Path) -> list[str]:
    """Returns the tokens in order of rank. Each line of the file has a token in Base64, and its rank."""
    try:
        lines = map(bytes.split, filter(None, path.read_bytes().splitlines()))
        ranked = {int(rank): b64decode(token, validate=True).decode("latin-1") for token, rank in lines}
        if sorted(ranked) != list(range(len(set(ranked.values())))) or len(ranked) < 256:
            raise ValueError("some ranks are missing or repeated")
    except (OSError, ValueError) as error:
        refuse_lfs_pointer(path)
        raise StokerError(f"{path} cannot be read as a tiktoken file ({error}).") from None
    return [ranked[rank].translate(_SPELLING) for rank in range(len(ranked))]


def _added_tokens(described: dict[str, Any], first_id: int) -> list[AddedToken]:
    """Returns the added tokens in order of id, with placeholders for the ids that the config leaves out."""
    named = {int(id_): token for id_, token in described.items()}
    if stray := [id_ for id_ in named if not first_id <= id_ < first_id + _RESERVED_IDS]:
        raise ValueError(f"token {stray[0]} does not follow its {first_id} ranks")
    tokens = (named.get(id_, {"content": f"<|reserved_token_{id_}|>"}) for id_ in range(first_id, max(named) + 1))
    return [AddedToken(token["content"], special=token.get("special", True), normalized=False) for token in tokens]
