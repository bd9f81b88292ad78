"""A chat answer as its reader sees it: reasoning, text and calls. The server and the terminal both read it here."""

from dataclasses import replace

from stoker.chat.conversation import Call
from stoker.chat.format import PreparedTurn
from stoker.chat.parsing.events import Event, Reasoning, Text
from stoker.chat.stop_strings import StopStrings
from stoker.output import Output
from stoker.sampling import Sampling

_MANY_HELD_TOKENS = 256


def engine_sampling(turn: PreparedTurn, sampling: Sampling) -> Sampling:
    """What the engine runs for this turn. Stop strings are left to `Answer`, since they apply to the text alone."""
    stop_ids = (*sampling.stop_token_ids, *(() if sampling.ignore_eos else turn.stop_ids))
    return replace(sampling, stop=(), stop_token_ids=stop_ids, keep_special=turn.dialect.markers)


class Answer:
    def __init__(self, turn: PreparedTurn, sampling: Sampling, *, streams: bool) -> None:
        """`sampling` is the request's own. If it `streams`, a call is reported while it is written."""
        self.calls = 0  # that are complete
        self.reasoning_tokens = 0
        self._parser = turn.parser(streams)
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        self._min_tokens = sampling.min_tokens
        self._tokens = self._reported_tokens = 0
        self._events: list[Event] = []

    @property
    def may_parse_slowly(self) -> bool:
        """Whether the next `add` may take long enough that it should not run on an event loop.

        A parser that has long reported nothing may read all that text again, and a schema is checked in the sandbox.
        """
        return self._tokens - self._reported_tokens > _MANY_HELD_TOKENS or self._parser.may_check_schema

    def add(self, piece: Output) -> Output:
        """Parses the piece and returns it. At a stop string it comes back as the last, and the caller must cancel."""
        self._tokens += len(piece.token_ids)
        events = self._parser.feed(piece.text)
        if piece.finish_reason:
            events += self._parser.finish(is_cut=piece.finish_reason != "stop")
        for event in events:
            self._count(event)
            if isinstance(event, Text):
                self._add_text(self._stops.add(event.text, may_stop=self._tokens > self._min_tokens))
                if self._stops.found is not None:
                    return replace(piece, finish_reason="stop", stop_text=self._stops.found)
            else:
                self._add_text(self._stops.flush())
                self._events.append(event)
        if piece.finish_reason:
            self._add_text(self._stops.flush())
        return piece

    def take_events(self) -> list[Event]:
        """Those since the last call."""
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
