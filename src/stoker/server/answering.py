"""Starts the answers to a chat request, whichever API it came through."""

import asyncio
import time

from stoker.chat.answer import Answer, engine_sampling
from stoker.chat.format import PreparedTurn
from stoker.chat.parsing.events import CallBroken
from stoker.errors import EngineError
from stoker.sampling import Sampling
from stoker.server import bridge
from stoker.server.asking import Ask
from stoker.server.grammar import with_grammar
from stoker.server.limits import cost
from stoker.server.served import Served


async def start(served: Served, ask: Ask, streams: bool) -> tuple[bridge.Generation, list[Answer]]:
    """Each piece that the generation gives has been added to its answer."""
    arrived = time.perf_counter()
    context = served.llm.max_model_len

    def prepare() -> tuple[PreparedTurn, Sampling]:
        turn = served.format.prepare(ask.conversation, ask.constraints, context)
        return turn, engine_sampling(turn, ask.sampling)

    turn, sampling = await asyncio.to_thread(prepare)
    answers = [Answer(turn, ask.sampling, streams=streams) for _ in range(ask.n)]
    sampling = cost.admitted([turn.prompt], sampling, ask.n, context, streams)
    sampling = await with_grammar(served, sampling, turn.grammar_spec)
    generation = await bridge.start(served, [turn.prompt], sampling, ask.n, arrived)
    generation.answers = answers
    return generation, answers


def failure_of(event: CallBroken) -> EngineError:
    """A stream that has sent a part of the call cannot take it back, so it fails, and clients ask again."""
    return EngineError(
        f"The model's call of {event.name[:80]!r} is unfinished or can be read in more than one way, so it is not "
        "completed. Send the request again."
    )
