"""Which replica a request goes to."""

from typing import Any

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.request_router import PendingRequest, RunningReplica


class ReplicaRouter(ConsistentHashRouter):
    """Ray's hash of the session, unless the session is a replica's id, or its replica is far busier than another."""

    def initialize_state(self, **settings: Any) -> None:
        super().initialize_state(num_fallback_replicas=0)  # or a replica that is slow to reply would lose its turn
        self._batch: int = settings["batch"]

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray takes the shortest queue in the first list."""
        hashed = await super().choose_replicas(candidate_replicas, pending_request)
        if not (hashed and pending_request):
            return hashed
        if named := [
            one for one in candidate_replicas if one.replica_id.unique_id == pending_request.metadata.session_id
        ]:
            return [named]
        home = hashed[0][0]
        return [[home, *(one for one in candidate_replicas if self._load(one) + self._batch <= self._load(home))]]

    def _load(self, replica: RunningReplica) -> int:
        return self.replica_queue_len_cache.get(replica.replica_id) or 0
