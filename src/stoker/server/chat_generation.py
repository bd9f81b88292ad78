"""Starts the answers to a chat request, whichever API it came through."""

import asyncio
import time

from stoker.chat.answer import Answer, engine_sampling
from stoker.chat.format import PreparedTurn
from stoker.chat.parsing.events import CallBroken
from stoker.errors import EngineError
from stoker.sampling import Sampling
from stoker.server.chat_request import ChatRequest
from stoker.server.generation import Generation, start_generation
from stoker.server.grammar import with_grammar
from stoker.server.limits import cost
from stoker.server.served_model import ServedModel


async def start_chat(served: ServedModel, chat_request: ChatRequest, streams: bool) -> tuple[Generation, list[Answer]]:
    """Renders and tokenizes the prompt, compiles any grammar, and submits the request to the engine.

    It returns one `Answer` for each choice. The generation feeds each piece to its `Answer` before yielding it.
    """
    arrived = time.perf_counter()
    context = served.llm.max_model_len

    def prepare() -> tuple[PreparedTurn, Sampling]:
        turn = served.chat_format.prepare(chat_request.conversation, chat_request.constraints, context)
        return turn, engine_sampling(turn, chat_request.sampling)

    turn, sampling = await asyncio.to_thread(prepare)
    answers = [Answer(turn, chat_request.sampling, streams=streams) for _ in range(chat_request.n)]
    sampling = cost.admit([turn.prompt], sampling, chat_request.n, context, streams)
    sampling = await with_grammar(served, sampling, turn.grammar_spec)
    generation = await start_generation(served, [turn.prompt], sampling, chat_request.n, arrived)
    generation.answers = answers
    try:  # only now, so that the engine works meanwhile
        generation.turn = await asyncio.to_thread(
            served.prefixes.add, chat_request.conversation, turn.prompt, sampling.cache_salt
        )
    except BaseException:
        generation.cancel()
        raise
    generation.record.prefix_remark = generation.turn.remark
    return generation, answers


def broken_call_error(event: CallBroken) -> EngineError:
    """Returns the error that ends a stream whose tool call proves invalid after a part of it has been sent.

    The stream cannot take that part back, and clients retry a failed request.
    """
    return EngineError(
        f"The model's call of {event.name[:80]!r} is unfinished or can be read in more than one way, so it is not "
        "completed. Send the request again."
    )
