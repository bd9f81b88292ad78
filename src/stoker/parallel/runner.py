"""Several ranks behind the `Runner` interface: every call goes to the followers, and then to rank 0's own runner."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NoReturn

from stoker.engine.runner import Completion, ForwardOutput, NextTokens, Runner
from stoker.engine.step import Step
from stoker.errors import EngineError
from stoker.parallel.leader import Leader


class ParallelRunner:
    """If a step breaks off on rank 0, the ranks' collectives can never match again, so all of them are stopped."""

    def __init__(self, own: Runner, leader: Leader) -> None:
        self._own, self._leader = own, leader
        self._replies: Sequence[Future[Any]] = ()  # each is done when its follower has ended the current step

    def forward(self, step: Step) -> ForwardOutput:
        self._replies = self._leader.call("step", step)
        try:
            return self._own.forward(step)
        except Exception as error:
            self._fail(repr(error))

    def finish(self, sampled: NextTokens | None = None) -> Completion:
        try:
            return _CompletionOnAllRanks(self._own.finish(sampled), self._replies, self._leader)
        except Exception as error:
            self._fail(repr(error))

    def abort_step(self) -> None:
        self._fail("rank 0 ran out of memory")

    def set_budget(self, nbytes: int) -> str | None:
        return self._first_refusal("set_budget", nbytes)

    def sleep(self) -> str | None:
        return self._first_refusal("sleep")

    def restore(self) -> str | None:
        return self._first_refusal("restore")

    def resume(self) -> str | None:
        return self._first_refusal("resume")

    def heartbeat(self) -> int:
        return self._own.heartbeat() + self._leader.heartbeat()

    def _first_refusal(self, method: str, *arguments: int) -> str | None:
        replies = self._leader.call(method, *arguments)
        refusals = [getattr(self._own, method)(*arguments), *(reply.result() for reply in replies)]
        return next(filter(None, refusals), None)

    def _fail(self, cause: str) -> NoReturn:
        raise EngineError(self._leader.fail_step(f"A step of the ranks has failed: {cause}.")) from None


@dataclass(frozen=True)
class _CompletionOnAllRanks:
    """No token is committed before every rank has replied, since any rank's CPU threads may have failed."""

    own: Completion
    replies: Sequence[Future[Any]]
    leader: Leader

    def is_done(self) -> bool:
        return all(reply.done() for reply in self.replies) and self.own.is_done()

    def wait(self) -> None:
        for reply in self.replies:
            reply.result()
        self.own.wait()
        if self.leader.failure:  # an aborted collective ends like a successful one
            raise EngineError(self.leader.failure)
