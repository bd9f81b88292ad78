"""What every route is given."""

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
        """None without --moe-collect-stats. It waits for the statistics' thread, so keep it off the event loop."""
        try:
            return self.llm.decode_routing_stats()
        except StokerError:
            return None
