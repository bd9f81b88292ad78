"""What the requests that one caller has asked for together have in common.

The engine runs one `Request` for each choice of each prompt. A `Group` stands for the call that they came from.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Set

from stoker.engine.prompt_images import PromptImages
from stoker.output import Logprob

MAX_UNREAD_TOKENS = 512


class Group:
    """The scheduler shares rows equally between groups, and does not run one that is paused.

    A stream counts its outputs here. It is paused when its reader is far behind, until the reader has caught up.
    """

    def __init__(self, wake_engine: Callable[[], None] = lambda: None) -> None:
        self.is_paused = False
        self.wake_engine = wake_engine  # the engine sleeps while all of its requests are paused
        self.indices = itertools.count()  # numbers its requests, in the order in which they are made
        # The engine's thread calls this when a request is first admitted, and after each chunk of its prompt but the
        # last. It gets the request's index, its cached tokens, and the tokens done so far, cached ones included.
        self.on_progress: Callable[[int, int, int], None] = lambda index, cached, done: None
        self._unread = 0
        self._lock = threading.Lock()

    def output_delivered(self) -> None:
        """Only the engine's thread calls this, so a group is never paused while a step is being scheduled."""
        with self._lock:
            self._unread += 1
            self.is_paused |= self._unread >= MAX_UNREAD_TOKENS

    def output_read(self) -> None:
        with self._lock:
            self._unread -= 1
            if self.is_paused and not self._unread:
                self.is_paused = False
                self.wake_engine()


class SharedPrompt(list[int]):
    """A prompt's checked token ids, with what is worked out once for all of its choices.

    The choices' settings may differ only in their seeds.
    """

    def __init__(
        self, token_ids: Iterable[int], group: Group, stop_ids: Set[int], images: PromptImages | None = None
    ) -> None:
        super().__init__(token_ids)
        self.group = group
        self.stop_ids = stop_ids
        self.images = images
        self.page_keys: list[bytes] = []
        self.logprobs: list[Logprob] = []  # of the prompt's tokens, if they were asked for
