"""The lookup drafter against a search of the whole context."""

import random
from types import SimpleNamespace

import pytest

from stoker.engine.speculation.lookup import LookupDrafter


def request(tokens, pending_drafts=None):
    return SimpleNamespace(
        tokens=tokens, has_pending_token=pending_drafts is not None, pending_drafts=pending_drafts or 0
    )


def drafts_after(tokens, depth=3, **pending):
    proposal = LookupDrafter(1 << 16).propose(request(tokens, **pending), depth)
    return proposal and proposal.tokens


PADDING = list(range(1000, 1012))  # the first few positions are not indexed


def test_the_longest_match_wins_and_then_the_latest():
    short, long = [4, 5, 6], [1, 2, 3, 4, 5, 6]
    assert drafts_after([*PADDING, *long, 70, 71, 72, *short, 80, 81, 82, *long]) == [6, 70, 71, 72]
    assert drafts_after([*PADDING, *long, 70, 71, 72, *short, 80, 81, 82, *short]) == [6, 80, 81, 82]


def test_two_matching_tokens_or_a_short_context_give_nothing():
    assert drafts_after([*PADDING, 1, 2, 3, 9, 2, 3]) is None
    assert drafts_after([1]) is None


def test_a_repeating_text_is_continued_past_its_end():
    assert drafts_after([*PADDING, *[7, 8] * 4], depth=5) == [8, 7, 8, 7, 8, 7]


def test_predictions_also_cover_the_tokens_that_are_still_on_the_device():
    tokens = [*PADDING, *range(20), 0, 1, 2, 3]
    assert drafts_after(tokens, depth=2, pending_drafts=0) == [4, 5, 6]
    assert drafts_after(tokens, depth=2, pending_drafts=3) == [4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("seed", range(5))
def test_tokens_that_come_in_pieces_are_found_whenever_a_search_finds_them(seed):
    rng, tokens, drafter = random.Random(seed), list(PADDING), LookupDrafter(1 << 16)
    for _ in range(100):
        tokens += rng.choices(range(6), k=rng.randint(1, 8))
        following = {tokens[end] for end in range(12, len(tokens)) if tokens[end - 3 : end] == tokens[-3:]}
        proposal = drafter.propose(request(tokens), 1)
        assert proposal.tokens[1] in following if following else proposal is None


def test_it_learns_what_a_match_is_worth_without_drafting():
    rng, chances = random.Random(0), []
    for next_token in (lambda tokens: rng.randrange(5), lambda tokens: tokens[-40]):
        tokens, drafter = rng.choices(range(5), k=400), LookupDrafter(1 << 16)
        for _ in range(300):
            tokens.append(next_token(tokens))
            proposal = drafter.propose(request(tokens), 1)
        chances.append(proposal.accepted[0])
    assert chances[0] < 0.45 and chances[1] > 0.95
