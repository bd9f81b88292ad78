"""Runs tuning workers: one in this process, or a Ray actor on each of this machine's GPUs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Protocol

from stoker.errors import StokerError
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.local_ray import local_ray
from stoker.tune.evaluator import DeviceLost
from stoker.tune.worker import TuneSetup, TuneWorker

Arguments = Callable[[int], tuple[object, ...]]  # gives a token count's arguments, once a worker is free to take it


class WorkerPool(Protocol):
    size: int

    def call_all(self, method: str, *arguments: object) -> list[Any]:
        """Calls the method on every worker, and returns all their results."""

    def map_counts(self, method: str, counts: Sequence[int], arguments: Arguments) -> Iterator[Any]:
        """Calls the method once for each token count, on whichever worker is free. Yields results as they come."""


class _InProcess:
    size = 1

    def __init__(self, worker: TuneWorker) -> None:
        self._worker = worker

    def call_all(self, method: str, *arguments: object) -> list[Any]:
        return [getattr(self._worker, method)(*arguments)]

    def map_counts(self, method: str, counts: Sequence[int], arguments: Arguments) -> Iterator[Any]:
        return (getattr(self._worker, method)(*arguments(tokens)) for tokens in counts)


class _RayActors:
    def __init__(self, ray: Any, actors: list[Any]) -> None:
        self._ray, self._actors, self.size = ray, actors, len(actors)

    def call_all(self, method: str, *arguments: object) -> list[Any]:
        with self._own_errors():
            return self._ray.get([getattr(actor, method).remote(*arguments) for actor in self._actors])

    def map_counts(self, method: str, counts: Sequence[int], arguments: Arguments) -> Iterator[Any]:
        pool = self._ray.util.ActorPool(self._actors)
        with self._own_errors():
            yield from pool.map_unordered(lambda actor, n: getattr(actor, method).remote(*arguments(n)), counts)

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        """Raises a worker's own error in place of Ray's wrapper around it."""
        try:
            yield
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), StokerError | DeviceLost):
                raise cause from None
            if isinstance(error, self._ray.exceptions.RayActorError):
                reason = str(error).strip().splitlines()[-1]
                raise StokerError(f"A Ray worker ended ({reason}). Run the command again to resume.") from None
            raise


@contextmanager
def worker_pool(setup: TuneSetup, *, under_ray: bool) -> Iterator[WorkerPool]:
    if not under_ray:
        with closing(TuneWorker(setup)) as worker:
            yield _InProcess(worker)
        return
    is_gpu = Device(setup.device).is_gpu
    with local_ray("--ray") as ray:
        # Two workers on the same cores would disturb each other's timings.
        count = int(ray.cluster_resources().get("GPU", 0)) if is_gpu else 1
        if not count:
            raise StokerError("Ray finds no GPU. Leave out --ray.")
        threads = max(1, (setup.threads or default_threads(beside_gpu=is_gpu)) // count)
        actor = ray.remote(num_cpus=0, num_gpus=int(is_gpu))(TuneWorker)
        yield _RayActors(ray, [actor.remote(replace(setup, threads=threads)) for _ in range(count)])
