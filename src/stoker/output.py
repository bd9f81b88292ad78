"""The results of a request."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Logprob:
    """One token's log-probability, and those of the likeliest tokens at its position."""

    token_id: int
    logprob: float
    top: dict[int, float]  # token id to log-probability, the likeliest first


@dataclass(kw_only=True)
class Output:
    """A whole answer or, in a stream, one piece with what is new since the piece before it."""

    text: str = ""  # without the stop string or stop token
    token_ids: list[int] = field(default_factory=list)  # including the tokens of the stop string, or the stop token
    logprobs: list[Logprob] = field(default_factory=list)  # one per token, if asked for
    # from the second prompt token on; only in the first piece
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # set in the last piece
    stop_text: str | None = None  # the stop string that ended the answer, if any
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache or from saved context
    # Drafts that the model has verified, and those of them that it accepted. They depend on timing, unlike the answer.
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)


def join(pieces: Iterable[Output]) -> Output:
    """Joins the pieces of a finished stream into the whole answer."""
    pieces = list(pieces)
    return Output(
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=[logprob for piece in pieces for logprob in piece.logprobs],
        prompt_logprobs=pieces[0].prompt_logprobs,
        finish_reason=pieces[-1].finish_reason,
        stop_text=pieces[-1].stop_text,
        prompt_tokens=pieces[-1].prompt_tokens,
        cached_tokens=pieces[-1].cached_tokens,
        drafted_tokens=sum(piece.drafted_tokens for piece in pieces),
        accepted_tokens=sum(piece.accepted_tokens for piece in pieces),
    )
