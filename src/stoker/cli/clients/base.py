"""The argument and the result of each client module's `settings`."""

from dataclasses import dataclass

DEFAULT_URL = "http://127.0.0.1:1919"
TIMEOUT_MS = 4 * 60 * 60 * 1000  # a CPU can take hours over a long prompt


@dataclass(frozen=True)
class ServerInfo:
    url: str  # without /v1
    api_key: str
    model: str
    context_tokens: int
    can_see: bool = False

    @property
    def output_tokens(self) -> int:
        """The longest answer. Clients reserve this much context, so their usual 32,000 would fill a small one."""
        return min(self.context_tokens // 4, 32_000)


@dataclass(frozen=True)
class LaunchSettings:
    arguments: list[str]  # other users of the machine can read these, so never put the key here
    environment: dict[str, str | None]  # None removes a variable
