"""A custom tool takes plain text. The model calls it as a function, with that text as its one argument, `input`."""

import json
import re

from stoker.chat.conversation import Call

_START = '{"input": "'
_CHARACTERS = re.compile(r'(?:[^"\\]+|\\.)*+')


class CustomInput:
    """Extracts a custom tool's text from the JSON of its arguments as that streams in."""

    def __init__(self) -> None:
        self._start = ""
        self._has_ended = False

    def add(self, piece: str) -> str:
        missing = len(_START) - len(self._start)
        self._start, piece = self._start + piece[:missing], piece[missing:]
        if self._has_ended or self._start != _START or not (characters := _CHARACTERS.match(piece)):
            return ""
        self._has_ended = characters.end() < len(piece)
        return json.loads(f'"{characters[0]}"')


def input_of(call: Call) -> str:
    """Returns a finished call's text, even if the model has given the one argument another name.

    Any other arguments go to the tool as JSON, for it to refuse.
    """
    values = call.values
    text = values.get("input", next(iter(values.values())) if len(values) == 1 else None)
    return text if isinstance(text, str) else call.arguments
