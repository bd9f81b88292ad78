"""The errors that users see. Anything else that escapes is a bug in Stoker."""


class StokerError(Exception):
    """A mistake that the user can fix. The message names the cause and a way out."""


class ContextLengthError(StokerError):
    """The prompt leaves no room in the context for an answer."""

    def __init__(self, tokens: int, limit: int, *, at_least: bool = False) -> None:
        super().__init__(
            "This model's maximum context length is exceeded. "  # clients such as Roo Code compact on these words
            f"The prompt has {'at least ' if at_least else ''}{tokens} tokens, but the context holds {limit}, "
            "answer included. Shorten the prompt, or raise --max-model-len and --num-tokens if the model allows."
        )
        self.tokens = tokens
        self.limit = limit


class ImageError(StokerError):
    """An image cannot be read. The message has no full stop, and quotes nothing that a client sent."""


class EngineError(RuntimeError):
    """The engine could not finish a request. An engine that has failed or was closed accepts no further requests."""
