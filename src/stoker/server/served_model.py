"""The model that a server offers, with what every route needs to use it."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from stoker.chat.format import ChatFormat
from stoker.checkpoint.gguf.file import PART_SUFFIX
from stoker.errors import StokerError
from stoker.llm import LLM
from stoker.server.activity.prefixes import Prefixes
from stoker.server.activity.request_log import RecentRequests
from stoker.server.request_metrics import RequestMetrics


@dataclass(frozen=True)
class ServedModel:
    llm: LLM
    name: str
    metrics: RequestMetrics
    chat_format: ChatFormat
    recent: RecentRequests
    prefixes: Prefixes

    def routing(self) -> dict[str, Any] | None:
        """Returns the routing statistics, or None without --moe-collect-stats. It blocks, so call it on a thread."""
        try:
            return self.llm.decode_routing_stats()
        except StokerError:
            return None


def default_name(model: str) -> str:
    """Returns the name under which MODEL is served. That of a GGUF file has no folder, part number or suffix."""
    path = PurePath(model.strip())
    return PurePath(PART_SUFFIX.sub(".gguf", path.name)).stem if path.suffix.lower() == ".gguf" else model
