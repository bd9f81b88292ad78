"""Drafts by finding the request's latest tokens earlier in its own context, and offering what followed them there."""

from bisect import bisect_right
from itertools import accumulate
from operator import mul

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stoker.engine.request import Request
from stoker.engine.speculation.drafter import Proposal

_NGRAM_SIZES = (12, 6, 3)  # there is a hash table for each, which holds the latest occurrence
_LONGEST = max(_NGRAM_SIZES)
_MOST_TABLE_BITS = 19
# Matches fall into classes by their length. For each class: its shortest match, and how often such a match predicts
# the next token until the request has shown otherwise.
_MATCH_LENGTHS, _PRIOR_HIT_RATES = (3, 6, 12, 24), (0.45, 0.7, 0.85, 0.95)
_PRIOR_TRIALS = 4
_DECAY = 0.98  # of a class's counts, at each trial

# An n-gram's hash is a weighted sum of its tokens, so one product hashes every position for all the tables.
_WEIGHTS = np.random.default_rng(0).integers(1 << 64, size=(_LONGEST, len(_NGRAM_SIZES)), dtype=np.uint64) | 1
_WEIGHTS *= np.arange(_LONGEST, 0, -1)[:, None] <= _NGRAM_SIZES
_TABLES = np.arange(len(_NGRAM_SIZES))


class LookupDrafter:
    """Indexes the prompt once. After that, a step's work depends only on how many tokens it has added.

    It scores its prediction of every token, drafted or not. So it learns what a match is worth at no cost, and its
    proposals follow from the request's tokens alone.
    """

    def __init__(self, max_len: int) -> None:
        self._bits = min(_MOST_TABLE_BITS, (4 * max_len).bit_length())
        self._ends = np.zeros((len(_NGRAM_SIZES), 1 << self._bits), np.int32)  # the position after an n-gram, or 0
        self._indexed = _LONGEST - 1  # the n-grams that end at or before this position are in the tables
        self._followed = 0  # how many of the request's tokens it has seen
        self._source = self._matched = 0  # tokens[_source] is the prediction, and follows a match of this length
        self._hits, self._trials = [0.0] * len(_MATCH_LENGTHS), [0.0] * len(_MATCH_LENGTHS)

    def propose(self, request: Request, depth: int) -> Proposal | None:
        tokens = request.tokens
        self._follow(tokens)
        if not self._matched:
            return None
        pending = request.has_pending_token + request.pending_drafts  # these have to match as well
        count = pending + depth
        period = tokens[self._source : self._source + count]  # if it reaches the end, the text is repeating itself
        predicted = (period * -(-count // len(period)))[:count]
        chances = list(accumulate((self._hit_rate(self._matched + ahead) for ahead in range(count)), mul, initial=1.0))
        first_token = [] if request.has_pending_token else tokens[-1:]
        return Proposal(chances[pending + 1 :], [chances[pending]] * depth, first_token + predicted)

    def observe(self, depth: int, used: int, accepted: int) -> None:
        """The tokens themselves tell more."""

    def _hit_rate(self, matched: int) -> float:
        kind = bisect_right(_MATCH_LENGTHS, matched) - 1
        return (self._hits[kind] + _PRIOR_TRIALS * _PRIOR_HIT_RATES[kind]) / (self._trials[kind] + _PRIOR_TRIALS)

    def _follow(self, tokens: list[int]) -> None:
        for position in range(self._followed, len(tokens)):
            if not self._matched:
                break
            kind, is_hit = bisect_right(_MATCH_LENGTHS, self._matched) - 1, tokens[position] == tokens[self._source]
            self._hits[kind] = _DECAY * self._hits[kind] + is_hit
            self._trials[kind] = _DECAY * self._trials[kind] + 1
            self._source, self._matched = self._source + 1, self._matched + 1 if is_hit else 0
        self._followed = len(tokens)
        if len(tokens) > self._indexed:
            candidates = self._index(tokens)
            if self._matched < _MATCH_LENGTHS[-1]:
                self._take_longest(tokens, candidates)

    def _index(self, tokens: list[int]) -> list[int]:
        """Adds the new n-grams to the tables. Returns where those that end the text may have occurred before."""
        first = self._indexed + 1
        windows = sliding_window_view(np.array(tokens[first - _LONGEST :], np.uint64), _LONGEST)
        hashes = (windows @ _WEIGHTS >> np.uint64(64 - self._bits)).astype(np.intp)
        self._ends[_TABLES, hashes[:-1]] = np.arange(first, len(tokens))[:, None]
        candidates = self._ends[_TABLES, hashes[-1]].tolist()
        self._ends[_TABLES, hashes[-1]] = self._indexed = len(tokens)
        return candidates

    def _take_longest(self, tokens: list[int], candidates: list[int]) -> None:
        for source in candidates:  # comparing the tokens also weeds out hash collisions
            matched, most = 0, min(source, _MATCH_LENGTHS[-1])
            while matched < most and tokens[source - 1 - matched] == tokens[-1 - matched]:
                matched += 1
            if matched > self._matched and matched >= _MATCH_LENGTHS[0]:
                self._source, self._matched = source, matched
