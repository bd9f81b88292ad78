"""Rearranges a conversation's messages so that a chat template neither refuses nor drops any of them.

A message that the template cannot show becomes a user's text and is not moved, so that the prompt's prefix is kept.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf

from stoker.chat.conversation import Message


@dataclass(frozen=True)
class TemplateLimits:
    """What a chat template can show, and what it needs of the order of messages."""

    shows_system: bool  # it shows a system message at the start
    shows_late_system: bool  # it shows a later system message where that stands, and does not move it to the top
    shows_calls: bool  # it shows tool calls, the text that comes with them, and their results
    needs_alternation: bool  # user and assistant messages must alternate, starting with the user's
    needs_results_in_order: bool  # results must come directly after their calls, in the same order

    def arranged(self, messages: Iterable[Message]) -> list[Message]:
        arranged = list(_with_distinct_call_ids(messages))
        if self.needs_results_in_order:
            arranged = _with_results_in_order(arranged)
        arranged = self._with_system_placed(self._with_calls_placed(arranged))
        return _alternating(arranged) if self.needs_alternation else arranged

    def _with_calls_placed(self, messages: Iterable[Message]) -> Iterator[Message]:
        """Turns into text the calls that the template would not show, and the results that answer no call."""
        asked: set[str] = set()
        for message in messages:
            if message.calls and not self.shows_calls:
                calls = (f"A call of the tool {call.name}: {call.arguments}" for call in message.calls)
                message = replace(message, text=_joined(message.text, *calls), calls=())
            if message.role == "assistant":
                asked = {call.id for call in message.calls}
            elif message.role == "tool" and message.call_id not in asked:
                message = Message("user", f"The result of an earlier tool call:\n{message.text}")
            yield message

    def _with_system_placed(self, messages: Iterable[Message]) -> list[Message]:
        """Joins each system message that the template would not show to the message before it, where possible.

        As a user's message of its own, it would make some templates drop the reasoning that led to the last calls.
        """
        runs: list[list[Message]] = []
        for message in messages:
            if message.role == "system" and not (self.shows_late_system if runs else self.shows_system):
                if not runs or runs[-1][0].role == "assistant":
                    runs.append([Message("user")])
                is_in_system = runs[-1][0].role == "system"
                runs[-1].append(message if is_in_system else Message("user", f"<system>\n{message.text}\n</system>"))
            else:
                runs.append([message])
        return [_merged(run, run[0]) for run in runs]


def _merged(run: Sequence[Message], kept: Message) -> Message:
    """Returns `kept` with the texts of the whole run. They are joined once, as a run may have thousands of messages."""
    return kept if len(run) == 1 else replace(kept, text=_joined(*(message.text for message in run)))


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _with_distinct_call_ids(messages: Iterable[Message]) -> Iterator[Message]:
    """Makes ids distinct, since some clients give all calls one id or none. Results then answer the calls in order."""
    unanswered: dict[str, deque[str]] = {}  # our ids, by the client's
    for message in messages:
        if message.role == "assistant":
            unanswered = {}
            if len({call.id for call in message.calls}) < len(message.calls):
                calls = [replace(call, id=f"{call.id}_{number}") for number, call in enumerate(message.calls)]
                for theirs, ours in zip(message.calls, calls, strict=True):
                    unanswered.setdefault(theirs.id, deque()).append(ours.id)
                message = replace(message, calls=calls)
        elif message.role == "tool" and (ids := unanswered.get(message.call_id)):
            message = replace(message, call_id=ids.popleft())
        yield message


def _with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Moves the results to directly after the assistant's message that asked for them, in the order of its calls."""
    sort_keys: list[tuple[int, float]] = []
    answer, asked = -1, {}
    for at, message in enumerate(messages):
        if message.role == "assistant":
            answer, asked = at, {call.id: number for number, call in enumerate(message.calls)}
            sort_keys.append((answer, -1))
        else:
            sort_keys.append((answer, asked.get(message.call_id, inf) if message.role == "tool" else inf))
    return [messages[at] for at in sorted(range(len(messages)), key=sort_keys.__getitem__)]


def _alternating(messages: Iterable[Message]) -> list[Message]:
    """Merges neighbouring messages of one role, and adds an empty user message if the assistant's would come first."""
    runs: list[list[Message]] = []
    for message in messages:
        last_role = runs[-1][-1].role if runs else "system"
        if message.role == last_role and message.role in ("user", "assistant") and not runs[-1][-1].calls:
            runs[-1].append(message)
            continue
        if message.role == "assistant" and last_role == "system":
            runs.append([Message("user")])
        runs.append([message])
    return [_merged(run, run[-1]) for run in runs]
