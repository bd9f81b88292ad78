"""Codex CLI."""

import json

from stoker.cli.clients.base import PATIENCE_MS, Settings, Target

PACKAGE = "@openai/codex"
LEAST_CONTEXT_TOKENS = 24_576


def settings(target: Target) -> Settings:
    overrides = {
        "model": target.model,
        "model_provider": "stoker",
        "model_providers.stoker.name": "Stoker",
        "model_providers.stoker.base_url": f"{target.url}/v1",
        "model_providers.stoker.wire_api": "responses",
        "model_providers.stoker.env_key": "STOKER_API_KEY",
        "model_providers.stoker.stream_idle_timeout_ms": PATIENCE_MS,
        "model_context_window": target.context_tokens,
        # Codex has no output limit, and an answer that reaches the end of the context fails the turn.
        "model_auto_compact_token_limit": target.context_tokens - target.output_tokens,
        "web_search": "disabled",  # a tool that OpenAI's servers run
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
    }
    # These values read the same in JSON and TOML, but for JSON's escapes of characters beyond 16 bits.
    pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items()]
    return Settings([word for pair in pairs for word in ("--config", pair)], {"STOKER_API_KEY": target.api_key})
