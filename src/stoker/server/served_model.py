"""The model that a server offers, with what every route needs to use it."""

from dataclasses import dataclass
from typing import Any

from stoker.chat.format import ChatFormat
from stoker.errors import StokerError
from stoker.llm import LLM
from stoker.server.request_metrics import RequestMetrics


@dataclass(frozen=True)
class ServedModel:
    llm: LLM
    name: str
    metrics: RequestMetrics
    chat_format: ChatFormat

    def routing(self) -> dict[str, Any] | None:
        """Returns the routing statistics, or None without --moe-collect-stats. It blocks, so call it on a thread."""
        try:
            return self.llm.decode_routing_stats()
        except StokerError:
            return None
