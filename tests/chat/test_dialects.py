"""A model's dialect is detected from its chat template, or named by the user."""

import pytest

from stoker import StokerError
from stoker.chat.dialects import DIALECTS, dialect_for
from tests.support.models.chat_models import published


def test_template_picks_the_dialect_unless_one_is_named(formats, dialect):
    assert formats(dialect).dialect is DIALECTS[dialect] is dialect_for(f" {dialect.upper()}", "<|channel|>")
    with pytest.raises(StokerError, match="qwen-xml"):
        dialect_for("qwen", "")


@pytest.mark.parametrize(
    ("name", "templates"),
    [
        ("deepseek-v3", ["deepseekv3", "deepseekv3_v3", "deepseekv3_v4"]),
        ("gemma4", ["gemma4_v6", "gemma4_v9"]),
        ("qwen-xml", ["qwen3_8"]),
    ],
)
def test_other_revisions_of_a_template_pick_the_same_dialect(name, templates):
    assert {dialect_for("auto", published(template)) for template in templates} == {DIALECTS[name]}
