"""The dialects: how each family of models writes reasoning and tool calls. A family's file holds all of its markers."""

from stoker.chat.dialects.base import Dialect
from stoker.chat.dialects.deepseek_v3 import DeepSeekV3, DeepSeekV31
from stoker.chat.dialects.deepseek_v4 import DeepSeekV4
from stoker.chat.dialects.gemma4 import Gemma4
from stoker.chat.dialects.glm import Glm45, Glm47
from stoker.chat.dialects.granite import Granite
from stoker.chat.dialects.harmony import Harmony
from stoker.chat.dialects.kimi import Kimi
from stoker.chat.dialects.qwen_json import QwenJson
from stoker.chat.dialects.qwen_xml import QwenXml
from stoker.errors import StokerError

# The order matters: a model gets the first dialect whose signature occurs in its chat template.
DIALECTS: dict[str, Dialect] = {
    "gpt-oss": Harmony(),
    "deepseek-v4": DeepSeekV4(),
    "deepseek-v3": DeepSeekV3(),
    "deepseek-v3.1": DeepSeekV31(),
    "kimi": Kimi(),
    "gemma4": Gemma4(),
    "glm-4.5": Glm45(),
    "glm-4.7": Glm47(),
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
