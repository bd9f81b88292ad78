"""Settings for Codex CLI."""

import json

from stoker.cli.clients.base import TIMEOUT_MS, LaunchSettings, ServerInfo

PACKAGE = "@openai/codex"
LEAST_CONTEXT_TOKENS = 24_576


def settings(server: ServerInfo) -> LaunchSettings:
    overrides = {
        "model": server.model,
        "model_provider": "stoker",
        "model_providers.stoker.name": "Stoker",
        "model_providers.stoker.base_url": f"{server.url}/v1",
        "model_providers.stoker.wire_api": "responses",
        "model_providers.stoker.env_key": "STOKER_API_KEY",
        "model_providers.stoker.stream_idle_timeout_ms": TIMEOUT_MS,
        "model_context_window": server.context_tokens,
        # Codex has no output limit, and an answer that reaches the end of the context fails the turn.
        "model_auto_compact_token_limit": server.context_tokens - server.output_tokens,
        "web_search": "disabled",  # a tool that OpenAI's servers run
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
    }
    # These values are the same in JSON and TOML, except for JSON's \u escapes of characters beyond 16 bits.
    pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items()]
    return LaunchSettings([word for pair in pairs for word in ("--config", pair)], {"STOKER_API_KEY": server.api_key})
