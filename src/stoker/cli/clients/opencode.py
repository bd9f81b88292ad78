"""opencode."""

import json
import os
from contextlib import suppress
from typing import Any

from stoker.cli.clients.base import PATIENCE_MS, Settings, Target
from stoker.errors import StokerError

PACKAGE = "opencode-ai"
LEAST_CONTEXT_TOKENS = 24_576

_INLINE = "OPENCODE_CONFIG_CONTENT"  # read after the user's and the project's files


def settings(target: Target) -> Settings:
    provider = {
        "name": "Stoker",
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{target.url}/v1",
            "apiKey": target.api_key,
            "headerTimeout": PATIENCE_MS,
            "chunkTimeout": PATIENCE_MS,
        },
        "models": {target.model: {"limit": {"context": target.context_tokens, "output": target.output_tokens}}},
    }
    config = {
        "provider": {"stoker": provider},
        "enabled_providers": ["stoker"],  # or an agent that names another's model would send the conversation there
        "model": f"stoker/{target.model}",
        "small_model": f"stoker/{target.model}",
        "autoupdate": False,
    }
    return Settings([], {_INLINE: json.dumps(_users_own() | config), "OPENCODE_DISABLE_MODELS_FETCH": "1"})


def _users_own() -> dict[str, Any]:
    """It may hold permissions, which must not be lost."""
    with suppress(ValueError):
        if isinstance(config := json.loads(os.environ.get(_INLINE) or "{}"), dict):
            return config
    raise StokerError(f"{_INLINE} is not a plain JSON object, so Stoker cannot add to it. Mend it, or unset it.")
