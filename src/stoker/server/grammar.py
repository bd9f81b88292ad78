"""Compiles a request's grammar before its answer begins, without holding a thread that other requests need."""

import asyncio
from dataclasses import replace
from typing import Any

from starlette.requests import ClientDisconnect

from stoker.chat.grammar.compiler import GrammarError
from stoker.chat.grammar.spec import GrammarSpec
from stoker.sampling import Sampling
from stoker.server.errors import RequestError
from stoker.server.limits.admission import current_reservation
from stoker.server.served_model import ServedModel


async def with_grammar(served: ServedModel, sampling: Sampling, grammar_spec: GrammarSpec | None) -> Sampling:
    """Returns `sampling` with the compiled grammar, which all choices share. Compiling stops if the client leaves."""
    if grammar_spec is None:
        return sampling
    compiled = asyncio.wrap_future(served.chat_format.tokenizer.grammars.compile(grammar_spec))
    left = asyncio.ensure_future(current_reservation().receive())  # after the body, the only message is the disconnect
    try:
        either: list[asyncio.Future[Any]] = [compiled, left]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not compiled.done():
            raise ClientDisconnect
        return replace(sampling, grammar=compiled.result())
    except GrammarError as error:
        raise RequestError(str(error), param=error.field) from None
    finally:
        compiled.cancel()
        left.cancel()
