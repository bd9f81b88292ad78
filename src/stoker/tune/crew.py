"""Runs workers: one in this process, or under Ray one on each of this machine's GPUs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Protocol

from stoker.errors import StokerError
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.local_ray import local_ray
from stoker.tune.trials import DeviceLost
from stoker.tune.worker import Job, Worker

Arguments = Callable[[int], tuple[object, ...]]  # for a token count; it is called when a worker is free for that


class Crew(Protocol):
    size: int

    def ask(self, method: str, *arguments: object) -> list[Any]:
        """Every worker's answer."""

    def share_out(self, method: str, counts: Sequence[int], arguments: Arguments) -> Iterator[Any]:
        """An answer for each token count, as they come."""


class _Alone:
    size = 1

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def ask(self, method: str, *arguments: object) -> list[Any]:
        return [getattr(self._worker, method)(*arguments)]

    def share_out(self, method: str, counts: Sequence[int], arguments: Arguments) -> Iterator[Any]:
        return (getattr(self._worker, method)(*arguments(tokens)) for tokens in counts)


class _Actors:
    def __init__(self, ray: Any, actors: list[Any]) -> None:
        self._ray, self._actors, self.size = ray, actors, len(actors)

    def ask(self, method: str, *arguments: object) -> list[Any]:
        with self._own_errors():
            return self._ray.get([getattr(actor, method).remote(*arguments) for actor in self._actors])

    def share_out(self, method: str, counts: Sequence[int], arguments: Arguments) -> Iterator[Any]:
        pool = self._ray.util.ActorPool(self._actors)
        with self._own_errors():
            yield from pool.map_unordered(lambda actor, n: getattr(actor, method).remote(*arguments(n)), counts)

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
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
def hired(job: Job, *, under_ray: bool) -> Iterator[Crew]:
    if not under_ray:
        with closing(Worker(job)) as worker:
            yield _Alone(worker)
        return
    is_gpu = Device(job.device).is_gpu
    with local_ray("--ray") as ray:
        # Two workers on the same cores would time each other.
        count = int(ray.cluster_resources().get("GPU", 0)) if is_gpu else 1
        if not count:
            raise StokerError("Ray finds no GPU. Leave out --ray.")
        threads = max(1, (job.threads or default_threads(beside_gpu=is_gpu)) // count)
        actor = ray.remote(num_cpus=0, num_gpus=int(is_gpu))(Worker)
        yield _Actors(ray, [actor.remote(replace(job, threads=threads)) for _ in range(count)])
