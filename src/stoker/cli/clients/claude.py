"""Settings for Claude Code."""

import json

from stoker.cli.clients.base import TIMEOUT_MS, LaunchSettings, ServerInfo

PACKAGE = "@anthropic-ai/claude-code"
LEAST_CONTEXT_TOKENS = 49_152

_MODELS = [
    "ANTHROPIC_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
    *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("HAIKU", "SONNET", "OPUS", "FABLE")),
]
_TIMEOUTS = ["API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS"]
_OTHER_PROVIDERS = [
    f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "GATEWAY")
]
_OTHER_CREDENTIALS = ["ANTHROPIC_API_KEY", "ANTHROPIC_CUSTOM_HEADERS", "CLAUDE_CODE_OAUTH_TOKEN"]


def settings(server: ServerInfo) -> LaunchSettings:
    limits = {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.output_tokens),
        **dict.fromkeys(_TIMEOUTS, str(TIMEOUT_MS)),
    }
    overrides = {
        "env": limits,  # the user's settings.json overrides the environment, and --settings overrides both
        "permissions": {
            "deny": ["WebSearch"],  # a tool that Anthropic's servers run
            # In auto mode the served model would judge which commands are safe, from a prompt of 33k tokens.
            "disableAutoMode": "disable",
        },
    }
    return LaunchSettings(
        ["--settings", json.dumps(overrides)],
        {
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_AUTH_TOKEN": server.api_key,
            "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # or settings.json could replace the address, key and model
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",  # or it rewrites the model "opus" in settings.json as "opus[1m]"
            **dict.fromkeys(_MODELS, server.model),
            **dict.fromkeys(_OTHER_PROVIDERS + _OTHER_CREDENTIALS),
            **limits,  # repeated here, since a user's own --settings would replace ours
        },
    )
