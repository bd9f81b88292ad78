"""Counts requests, tokens and latencies under vLLM's metric names. Only the event loop writes these counts."""

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from stoker.errors import EngineError
from stoker.output import Output

_GAP_BUCKETS = (0.002, 0.004, 0.006, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10, 60)
_REQUEST_BUCKETS = (0.02, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2.5, 5, 10, 20, 40, 60, 120, 240, 480, 1920)
_LENGTH_BUCKETS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_REASONS = {"stop": "stop", "length": "length", "cancelled": "abort", "failed": "error"}  # to vLLM's names


class RequestMetrics:
    def __init__(self, model_name: str) -> None:
        self.registry = registry = CollectorRegistry()
        self.labels = labels = {"model_name": model_name, "engine": "0"}

        def counter(name: str, help_text: str) -> Counter:
            return Counter(name, help_text, labels, registry=registry).labels(**labels)

        def histogram(name: str, help_text: str, bounds: Sequence[float]) -> Histogram:
            return Histogram(name, help_text, labels, registry=registry, buckets=bounds).labels(**labels)

        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens read, cached ones included.")
        self.answer_tokens = counter("vllm:generation_tokens", "Tokens of answers.")
        self.prefix_queries = counter("vllm:prefix_cache_queries", "Prompt tokens sought in the prefix cache.")
        self.prefix_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.first_token = histogram(
            "vllm:time_to_first_token_seconds", "From arrival to a first token.", _REQUEST_BUCKETS
        )
        self.next_token = histogram("vllm:inter_token_latency_seconds", "From one token to the next.", _GAP_BUCKETS)
        self.mean_token = histogram("vllm:request_time_per_output_token_seconds", "An answer's mean gap.", _GAP_BUCKETS)
        self.end_to_end = histogram(
            "vllm:e2e_request_latency_seconds", "From arrival to an answer's end.", _REQUEST_BUCKETS
        )
        self.prompt_length = histogram("vllm:request_prompt_tokens", "A finished answer's prompt.", _LENGTH_BUCKETS)
        self.answer_length = histogram("vllm:request_generation_tokens", "A finished answer's tokens.", _LENGTH_BUCKETS)
        ends = Counter("vllm:request_success", "Answers that ended.", [*labels, "finished_reason"], registry=registry)
        self.ended = {
            reason: ends.labels(**labels, finished_reason=vllm_reason) for reason, vllm_reason in _REASONS.items()
        }

        # For the limits on the queue:
        self.open_requests = 0
        self.extra_choices = 0  # choices of the open requests, beyond the first of each

        # For the page:
        self.tokens = 0
        self.last_first_token_s: float | None = None
        self.last_tok_s: float | None = None


class ChoiceMetrics:
    """Records the metrics of one choice as its pieces come. `arrived` is a time from `time.perf_counter`."""

    def __init__(self, metrics: RequestMetrics, arrived: float) -> None:
        self._metrics = metrics
        self._arrived = arrived
        self._first = self._latest = arrived  # the times of its first and latest tokens
        self._tokens = 0
        self._prompt_tokens: int | None = None  # those counted so far, once the engine has begun
        self._has_ended = False

    def add_progress(self, total: int, cached: int, done: int) -> None:
        """Counts a prompt as it is computed, so that a long one does not look like a hang."""
        if self._prompt_tokens is None:
            self._prompt_tokens = 0
            self._metrics.prefix_queries.inc(total)
            self._metrics.prefix_hits.inc(cached)
        if done > self._prompt_tokens:  # what a preemption repeats is not counted again
            self._metrics.prompt_tokens.inc(done - self._prompt_tokens)
            self._prompt_tokens = done

    def add(self, piece: Output | EngineError) -> None:
        if self._has_ended:
            return
        self._has_ended = isinstance(piece, EngineError) or piece.finish_reason is not None
        if isinstance(piece, EngineError):
            self._metrics.ended["failed"].inc()
        elif piece.finish_reason == "cancelled":
            self._metrics.ended["cancelled"].inc()
        else:
            self._add_token(piece)
            if piece.finish_reason:
                self._metrics.ended[piece.finish_reason].inc()
                self._finish(piece)

    def stop(self, piece: Output) -> None:
        """Records the end at a stop string that the server found, so that the cancellation after it is no abort."""
        if not self._has_ended:
            self._has_ended = True
            self._metrics.ended["stop"].inc()
            self._finish(piece)

    def _add_token(self, piece: Output) -> None:
        metrics, now = self._metrics, time.perf_counter()
        if self._tokens:
            metrics.next_token.observe(now - self._latest)
        else:
            self._first, metrics.last_first_token_s = now, now - self._arrived
            metrics.first_token.observe(now - self._arrived)
        self._latest = now
        self._tokens += len(piece.token_ids)
        metrics.tokens += len(piece.token_ids)
        metrics.answer_tokens.inc(len(piece.token_ids))

    def _finish(self, piece: Output) -> None:
        metrics = self._metrics
        metrics.end_to_end.observe(self._latest - self._arrived)
        metrics.prompt_length.observe(piece.prompt_tokens)
        metrics.answer_length.observe(self._tokens)
        if self._latest > self._first:
            gap = (self._latest - self._first) / (self._tokens - 1)
            metrics.mean_token.observe(gap)
            metrics.last_tok_s = 1 / gap
