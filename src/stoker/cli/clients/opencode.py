"""Settings for opencode."""

import json
import os
from contextlib import suppress
from typing import Any

from stoker.cli.clients.base import TIMEOUT_MS, LaunchSettings, ServerInfo
from stoker.errors import StokerError

PACKAGE = "opencode-ai"
LEAST_CONTEXT_TOKENS = 24_576

_INLINE = "OPENCODE_CONFIG_CONTENT"  # opencode reads this after the user's and the project's files


def settings(server: ServerInfo) -> LaunchSettings:
    model: dict[str, Any] = {"limit": {"context": server.context_tokens, "output": server.output_tokens}}
    if server.can_see:  # or opencode sends a note in each image's place
        model |= {"attachment": True, "modalities": {"input": ["text", "image"], "output": ["text"]}}
    provider = {
        "name": "Stoker",
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{server.url}/v1",
            "apiKey": server.api_key,
            "headerTimeout": TIMEOUT_MS,
            "chunkTimeout": TIMEOUT_MS,
        },
        "models": {server.model: model},
    }
    config = {
        "provider": {"stoker": provider},
        "enabled_providers": ["stoker"],  # or an agent set to another provider's model would send the chat there
        "model": f"stoker/{server.model}",
        "small_model": f"stoker/{server.model}",
        "autoupdate": False,
    }
    return LaunchSettings([], {_INLINE: json.dumps(_existing_config() | config), "OPENCODE_DISABLE_MODELS_FETCH": "1"})


def _existing_config() -> dict[str, Any]:
    """Returns the inline config that the user has set. It may hold permissions, which must not be lost."""
    with suppress(ValueError):
        if isinstance(config := json.loads(os.environ.get(_INLINE) or "{}"), dict):
            return config
    raise StokerError(f"{_INLINE} is not a plain JSON object, so Stoker cannot add to it. Mend it, or unset it.")
