"""How models write reasoning and tool calls, a file for each way."""

from stoker.chat.dialects.base import Dialect
from stoker.chat.dialects.granite import Granite
from stoker.chat.dialects.harmony import Harmony
from stoker.chat.dialects.qwen_json import QwenJson
from stoker.chat.dialects.qwen_xml import QwenXml
from stoker.errors import StokerError

# The first whose signature is in a model's template is the model's.
DIALECTS: dict[str, Dialect] = {
    "gpt-oss": Harmony(),
    "qwen-xml": QwenXml(),
    "qwen-json": QwenJson(),
    "granite": Granite(),
    "plain": Dialect(),
}


def dialect_for(name: str, template: str) -> Dialect:
    name = name.strip().lower().replace("_", "-")
    if name == "auto":
        return next(dialect for dialect in DIALECTS.values() if dialect.signature in template)
    if name not in DIALECTS:
        raise StokerError(f"--dialect must be one of auto, {', '.join(DIALECTS)}, not {name!r}.")
    return DIALECTS[name]
