"""Forces drafts on an engine, so that a test decides which of them are accepted."""

import random

from stoker.engine.core import Engine
from stoker.engine.speculation.controller import Controller
from stoker.engine.speculation.drafter import Proposal


def run_ahead(monkeypatch):
    """Makes the engine launch each step before it commits the one before, as it does on a GPU."""
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, _: not self.model_runner.ngrams)


def draft_from(monkeypatch, prompts, outputs, seed=0, error_rate=0.2):
    """Drafts each prompt's known answer at random depths, with random tokens made wrong, and claims to be certain."""
    answers, rng = {}, random.Random(seed)
    for prompt, output in zip(prompts, outputs, strict=True):
        answers[tuple(prompt)] = [*prompt, *output.token_ids, *[1] * 16]

    def proposals(self, request, depth):
        if not depth or rng.random() < 0.1:
            return []
        depth, start = rng.randint(1, depth), request.length - 1
        tokens = answers[tuple(request.prompt)][start : start + request.pending_drafts + 1 + depth]
        tokens = [token ^ (at > 0 and rng.random() < error_rate) for at, token in enumerate(tokens)]
        return [Proposal([1.0] * depth, [1.0] * depth, tokens)]

    monkeypatch.setattr(Controller, "_proposals", proposals)
