import functools

import pytest

from stoker.chat.format import ChatFormat
from stoker.chat.tokenizer import Tokenizer
from tests.support.models.chat_models import EVERY_MODEL


@pytest.fixture(scope="session")
def formats(chat_models):
    """Returns the `ChatFormat` of a dialect's tiny model, given the dialect's name."""
    return functools.cache(lambda dialect: ChatFormat(Tokenizer(chat_models(dialect), 49200, set(), False)))


@pytest.fixture(params=EVERY_MODEL)
def dialect(request):
    """Runs a test once for each dialect's name."""
    return request.param
