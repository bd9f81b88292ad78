"""What a client's module is given, and what it gives back."""

from dataclasses import dataclass

PATIENCE_MS = 4 * 60 * 60 * 1000  # a CPU can take hours over a long prompt


@dataclass(frozen=True)
class Target:
    url: str  # without /v1
    api_key: str
    model: str
    context_tokens: int

    @property
    def output_tokens(self) -> int:
        """Clients keep this much of the context free, so their usual 32,000 would leave a small one no room."""
        return min(self.context_tokens // 4, 32_000)


@dataclass(frozen=True)
class Settings:
    arguments: list[str]  # other users of the machine can read these, so the key belongs in the environment
    environment: dict[str, str | None]  # None removes a variable
