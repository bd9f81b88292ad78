"""Turns the engine's output for a chat turn into reasoning, text and calls, for both the server and the terminal."""

from dataclasses import replace

from stoker.chat.conversation import Call
from stoker.chat.format import PreparedTurn
from stoker.chat.parsing.events import Event, Reasoning, Text
from stoker.chat.stop_strings import StopStrings
from stoker.output import Output
from stoker.sampling import Sampling

_MANY_HELD_TOKENS = 256


def engine_sampling(turn: PreparedTurn, sampling: Sampling) -> Sampling:
    """Returns the sampling for the engine. Stop strings are left to `Answer`, since they apply to the text alone."""
    stop_ids = (*sampling.stop_token_ids, *(() if sampling.ignore_eos else turn.stop_ids))
    markers = turn.dialect.markers
    return replace(sampling, stop=(), stop_token_ids=stop_ids, keep_special=markers, reasoning_budget=turn.budget)


class Answer:
    """Parses one choice of a chat request, applies its stop strings, and counts its calls and reasoning tokens."""

    def __init__(self, turn: PreparedTurn, sampling: Sampling, *, streams: bool) -> None:
        """`sampling` is the request's own, not the engine's. With `streams`, a call is reported while it is written."""
        self.calls = 0  # the number of complete calls
        self.reasoning_tokens = 0
        self._parser = turn.parser(streams)
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        self._min_tokens, self._budget = sampling.min_tokens, turn.budget
        self._tokens = self._reported_tokens = 0
        self._events: list[Event] = []

    @property
    def may_parse_slowly(self) -> bool:
        """Whether the next `add` may take long enough that it should not run on an event loop.

        A parser that has long reported nothing may read all that text again, and a schema is checked in the sandbox.
        """
        return self._tokens - self._reported_tokens > _MANY_HELD_TOKENS or self._parser.may_check_schema

    def add(self, output: Output) -> Output:
        """Parses the engine's next output and returns it.

        At a stop string, the returned output is marked as finished, and the caller must cancel the request.
        """
        self._tokens += len(output.token_ids)
        if self._budget and self._tokens > self._budget.tokens:
            self._parser.expect_closer()
        events = self._parser.feed(output.text)
        if output.finish_reason:
            events += self._parser.finish(is_cut=output.finish_reason != "stop")
        for event in events:
            self._count(event)
            if isinstance(event, Text):
                self._add_text(self._stops.add(event.text, may_stop=self._tokens > self._min_tokens))
                if self._stops.found is not None:
                    return replace(output, finish_reason="stop", stop_text=self._stops.found)
            else:
                self._add_text(self._stops.flush())
                self._events.append(event)
        if output.finish_reason:
            self._add_text(self._stops.flush())
        return output

    def take_events(self) -> list[Event]:
        """Returns the events that have not been taken yet."""
        events, self._events = self._events, []
        return events

    def _add_text(self, text: str) -> None:
        if text:
            self._events.append(Text(text))

    def _count(self, event: Event) -> None:
        self.calls += isinstance(event, Call)
        if isinstance(event, Reasoning):
            self.reasoning_tokens += self._tokens - self._reported_tokens
        self._reported_tokens = self._tokens
