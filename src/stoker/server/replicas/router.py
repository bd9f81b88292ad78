"""Chooses the replica for a request."""

from typing import Any

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.request_router import PendingRequest, RunningReplica


class ReplicaRouter(ConsistentHashRouter):
    """Routes by the hash of the session id, unless that is a replica's id or its replica is far busier than another."""

    def initialize_state(self, **settings: Any) -> None:
        super().initialize_state(num_fallback_replicas=0)  # with fallbacks, a slow replica would lose its sessions
        self._batch: int = settings["batch"]

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns the candidates as replica list, of which Ray takes the replica with the shortest queue."""
        hashed = await super().choose_replicas(candidate_replicas, pending_request)
        if not (hashed and pending_request):
            return hashed
        if named := [
            replica
            for replica in candidate_replicas
            if replica.replica_id.unique_id == pending_request.metadata.session_id
        ]:
            return [named]
        preferred = hashed[0][0]
        return [
            [
                preferred,
                *(
                    replica
                    for replica in candidate_replicas
                    if self._load(replica) + self._batch <= self._load(preferred)
                ),
            ]
        ]

    def _load(self, replica: RunningReplica) -> int:
        return self.replica_queue_len_cache.get(replica.replica_id) or 0
