import pytest

from tests.support.models.chat_models import EVERY_MODEL


@pytest.fixture(params=EVERY_MODEL)
def dialect(request):
    """Runs a test once for each dialect's name."""
    return request.param
